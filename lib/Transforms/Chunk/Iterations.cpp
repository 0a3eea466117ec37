#include "Iterations.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;
using namespace autochunk;

bool autochunk::accumulates(const Dataflow &dataflow, const SweepTarget &target,
                            ArrayRef<int64_t> iteration) {
  return llvm::any_of(llvm::zip(target.axes, iteration), [&](auto pair) {
    auto [axis, trip] = pair;
    return trip > 0 && dataflow[target.node]->rule.reduces(axis.loop);
  });
}

Geometry::Geometry(const Program &program, const Dataflow &dataflow,
                   const Sweep &sweep, ArrayRef<int64_t> iteration) {
  Tiles tiles(dataflow, sweep, iteration);
  for (Upload &upload : findUploads(dataflow, sweep, tiles))
    boxes.push_back(std::move(upload.box));
  for (auto [position, member] : llvm::enumerate(sweep.members)) {
    const Box &loops = tiles.getLoops(position);
    boxes.push_back(loops);
    if (const SweepTarget *target = sweep.findTarget(member)) {
      boxes.push_back(tiles.getOwned(*target));
      traits.push_back(accumulates(dataflow, *target, iteration));
    }
    if (dataflow[member]->isMove())
      continue;
    Operation *step = program.getValue(dataflow, member).getDefiningOp();
    const Rule &rule = program.getRule(step);
    for (OpOperand &use : step->getOpOperands()) {
      boxes.push_back(rule.needed(use.getOperandNumber(), loops));
      for (Operation *view : Program::getViews(use.get())) {
        boxes.push_back(program.getRule(view).cover(boxes.back()));
        boxes.push_back(program.getRule(view).needed(0, boxes.back()));
      }
    }
    for (const Read &read : rule.reads)
      for (const Access &access : read.dims)
        if (!access.maps.empty() &&
            access.maps[0].border == IndexMap::Border::Pad) {
          Interval padding = access.maps[0].padding(loops[access.loop]);
          traits.insert(traits.end(), {padding.begin, padding.end});
        }
  }
}

namespace {
/// One trip of a loop, flattened. Within a run, `fixed` stays the same and each
/// of `moving` changes by its own constant.
struct Trip {
  std::vector<int64_t> fixed, moving;
  std::vector<Run> inner;
};

struct RunFinder {
  /// Describes the whole of the loop inside those that `outer` gives trips of.
  Trip describe(Shape outer) const;

  const Program &program;
  const Dataflow &dataflow;
  const Sweep &sweep;
};
} // namespace

static std::vector<int64_t> subtract(std::vector<int64_t> a,
                                     ArrayRef<int64_t> b) {
  for (auto [x, y] : llvm::zip(a, b))
    x -= y;
  return a;
}

Trip RunFinder::describe(Shape outer) const {
  Trip whole;
  if (outer.size() == sweep.trips.size()) {
    Geometry geometry(program, dataflow, sweep, outer);
    whole.fixed = std::move(geometry.traits);
    for (const Box &box : geometry.boxes)
      for (Interval interval : box) {
        whole.fixed.push_back(interval.size());
        whole.moving.push_back(interval.begin);
      }
    return whole;
  }

  int64_t trips = sweep.trips[outer.size()];
  outer.push_back(0);
  Trip previous;
  std::vector<int64_t> steps;
  for (int64_t &index = outer.back(); index < trips; ++index) {
    Trip trip = describe(outer);
    Run *run = index > 0 && trip.fixed == previous.fixed ? &whole.inner.back()
                                                         : nullptr;
    if (run && run->trips.size() == 1) {
      steps = subtract(trip.moving, previous.moving);
      llvm::append_range(whole.fixed, steps);
    }
    if (run && subtract(trip.moving, previous.moving) == steps) {
      ++run->trips.end;
    } else {
      whole.inner.push_back({{index, index + 1}, trip.inner});
      whole.fixed.push_back(index);
      llvm::append_range(whole.fixed, trip.fixed);
      llvm::append_range(whole.moving, trip.moving);
    }
    previous = std::move(trip);
  }
  return whole;
}

std::vector<Run> autochunk::findRuns(const Program &program,
                                     const Dataflow &dataflow,
                                     const Sweep &sweep) {
  return RunFinder{program, dataflow, sweep}.describe({}).inner;
}

bool autochunk::canOverwriteThroughout(const Dataflow &dataflow,
                                       const Sweep &sweep,
                                       const SweepTarget &target) {
  SmallVector<int64_t> strides = computeStrides(sweep.trips);
  for (int64_t number = llvm::product_of(sweep.trips); number-- > 0;)
    if (!target.overwrites ||
        !Tiles(dataflow, sweep, delinearize(number, strides))
             .readsOnlyOwned(target, *target.overwrites))
      return false;
  return true;
}
