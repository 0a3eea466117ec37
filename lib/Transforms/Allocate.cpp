#include "Allocate.h"

#include "Graph/Builder.h"
#include "autochunk/Analysis/Memory.h"
#include "autochunk/Transforms/Passes.h"

namespace autochunk {
#define GEN_PASS_DEF_ALLOCATEPASS
#include "Transforms/Passes.h.inc"
} // namespace autochunk

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

FailureOr<Buffers> autochunk::insertCopies(Block &body, const Target &target) {
  // A copy moves its value, which can call for another further on, but a chain
  // of them is short: into a step, out of it, and into the carried tensor.
  constexpr int kMostRounds = 8;
  for (int round = 0; round < kMostRounds; ++round) {
    FailureOr<Buffers> buffers = Buffers::analyze(body, target);
    if (failed(buffers) || buffers->getMissingCopies().empty())
      return buffers;
    for (OpOperand *use : buffers->getMissingCopies()) {
      OpBuilder builder(use->getOwner());
      use->set(GraphBuilder(builder, use->get().getLoc()).copy(use->get()));
    }
  }
  return emitError(body.getParentOp()->getLoc(),
                   "a loop reads what it has already overwritten");
}

static LogicalResult allocate(ModuleOp module) {
  Block *body = getMainBody(module);
  if (!body)
    return failure();
  Target target = Target::of(module);
  FailureOr<Buffers> buffers = insertCopies(*body, target);
  if (failed(buffers))
    return failure();
  MemoryEstimate estimate(*buffers, target);
  Allocation allocation(estimate);
  auto limit = module->getAttrOfType<IntegerAttr>(kLimitAttr);
  if (limit && limit.getValue().slt(allocation.getChargedBytes()))
    return emitError(module.getLoc(), "the program needs ")
           << allocation.getChargedBytes() << " bytes, more than its limit of "
           << limit.getValue().getSExtValue();
  allocation.annotate(module);
  return verifyAllocation(module, *buffers);
}

namespace {
struct Allocate : autochunk::impl::AllocatePassBase<Allocate> {
  void runOnOperation() override {
    if (failed(allocate(getOperation())))
      signalPassFailure();
  }
};
} // namespace
