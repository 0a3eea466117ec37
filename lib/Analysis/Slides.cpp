//===- Slides.cpp - Loop results that may follow a dying input in memory --===//
//
// A loop that reads its input from front to back, and writes its result from
// front to back, needs only the unread part of one and the written part of the
// other. They can overlap if the input lies far enough ahead: by the halo, when
// both have one size. That distance is found by running the loops' addresses.
//
//===----------------------------------------------------------------------===//

#include "autochunk/Analysis/Buffers.h"

#include "mlir/Dialect/SCF/IR/SCF.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

namespace {
/// A loop with the events in it, or one access: the byte after the last that is
/// written, or the first that is read.
struct Event {
  Value loop;
  std::vector<Event> inner = {};
  bool isWrite = false;
  LoopOffset byte = {};
};

struct Simulation {
  void run(ArrayRef<Event> events);

  llvm::SmallDenseMap<Value, int64_t> trips;
  int64_t written = 0, lead = 0;
};
} // namespace

void Simulation::run(ArrayRef<Event> events) {
  for (const Event &event : events) {
    if (event.loop) {
      Interval range = getLoopRange(event.loop);
      for (int64_t trip = range.begin; trip < range.end; ++trip) {
        trips[event.loop] = trip;
        run(event.inner);
      }
      continue;
    }
    int64_t byte = event.byte.constant;
    for (auto [variable, factor] : event.byte.factors)
      byte += trips[variable] * factor;
    if (event.isWrite)
      written = std::max(written, byte);
    else
      lead = std::max(lead, written - byte);
  }
}

static Event getAccess(Value value, const View &view, bool isWrite) {
  LoopOffset element = view.offset;
  element.constant += isWrite;
  for (auto [size, stride] : llvm::zip(shapeOf(value), view.strides))
    if ((stride > 0) == isWrite)
      element.constant += (size - 1) * stride;
  Event event{{}, {}, isWrite};
  event.byte.add(element, byteWidth(elementOf(value)));
  return event;
}

/// A step's write comes before its reads, as they may happen in any order.
static void collectEvents(Operation &op, const Buffers &buffers,
                          unsigned result, unsigned input,
                          std::vector<Event> &events) {
  if (auto loop = dyn_cast<scf::ForOp>(op)) {
    Event event{loop.getInductionVar()};
    for (Operation &inner : *loop.getBody())
      collectEvents(inner, buffers, result, input, event.inner);
    events.push_back(std::move(event));
  }
  if (!isa<StepOpInterface>(op))
    return;
  auto touch = [&](Value value, unsigned buffer, bool isWrite) {
    if (!value.getType().isIndex() && buffers.getView(value).buffer == buffer)
      events.push_back(getAccess(value, buffers.getView(value), isWrite));
  };
  touch(op.getResult(0), result, /*isWrite=*/true);
  for (Value operand : op.getOperands())
    touch(operand, input, /*isWrite=*/false);
  // A write to the input endangers the result just as a read is endangered.
  touch(op.getResult(0), input, /*isWrite=*/false);
}

int64_t Buffers::getLead(unsigned result, unsigned input) const {
  std::vector<Event> events;
  for (Operation *op = buffers[result].origin.getDefiningOp();
       op && getPosition(op) <= buffers[input].last; op = op->getNextNode())
    collectEvents(*op, *this, result, input, events);
  Simulation simulation;
  simulation.run(events);
  return simulation.lead;
}

/// The last of the loops that hand `tensor` on, one to the next; or null.
static scf::ForOp findLastLoop(Value tensor) {
  scf::ForOp last;
  while (tensor.hasOneUse()) {
    auto loop = dyn_cast<scf::ForOp>(*tensor.user_begin());
    if (!loop)
      break;
    tensor = loop.getTiedLoopResult(&*tensor.use_begin());
    last = loop;
  }
  return last;
}

bool Buffers::canSlide(unsigned result, unsigned input) const {
  const Buffer &made = buffers[result], &dying = buffers[input];
  Operation *op = made.origin.getDefiningOp();
  if (!op || isa<StepOpInterface>(op) || op->getParentOfType<scf::ForOp>() ||
      made.isOnHost || dying.isOnHost || dying.settled > made.first ||
      dying.origin.getDefiningOp<ChannelOp>() || made.isExternal() ||
      dying.isExternal() || dying.first >= made.first ||
      dying.last <= made.first)
    return false;
  scf::ForOp loop = findLastLoop(made.origin);
  return loop && dying.last <= getPosition(loop.getBody()->getTerminator());
}
