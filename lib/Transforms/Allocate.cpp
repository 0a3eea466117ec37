#include "Allocate.h"

#include "Graph/Builder.h"
#include "autochunk/Analysis/Memory.h"
#include "autochunk/Transforms/Passes.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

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

/// Undoes the overlap of an earlier allocation.
static void retractTransfers(Block &body) {
  for (WaitOp wait : llvm::to_vector(body.getOps<WaitOp>())) {
    auto transfer = wait.getPending().getDefiningOp<TransferOp>();
    if (transfer && !transfer.isUpload())
      wait->moveAfter(transfer);
    if (!transfer || !transfer.isUpload())
      continue;
    transfer->moveBefore(wait);
    if (auto slice =
            transfer.getSource().getDefiningOp<tensor::ExtractSliceOp>();
        slice && slice->hasOneUse())
      slice->moveBefore(transfer);
  }
  for (ChannelOp channel : llvm::to_vector(body.getOps<ChannelOp>()))
    channel->moveBefore(
        body.findAncestorOpInBlock(*getTransfers(channel).front()));
}

FailureOr<Buffers> autochunk::layOut(Block &body, const Target &target) {
  FailureOr<Buffers> buffers = insertCopies(body, target);
  if (failed(buffers) || !buffers->hasTransfers())
    return buffers;
  if (failed(verifyTransfers(*buffers)))
    return failure();
  retractTransfers(body);
  return insertCopies(body, target);
}

std::optional<int64_t> autochunk::getLimit(ModuleOp module, StringRef name) {
  auto limit = module->getAttrOfType<IntegerAttr>(name);
  return limit ? limit.getValue().trySExtValue() : std::nullopt;
}

static LogicalResult allocate(ModuleOp module) {
  Block *body = getMainBody(module);
  if (!body)
    return failure();
  Target target = Target::of(module);
  FailureOr<Buffers> buffers = layOut(*body, target);
  if (failed(buffers))
    return failure();
  MemoryEstimate estimate(*buffers, target);
  Allocation allocation(estimate);
  std::optional<int64_t> limit = getLimit(module, kLimitAttr);
  int64_t hostLimit = getLimit(module, kHostLimitAttr).value_or(INT64_MAX);
  allocation.overlap(limit.value_or(0));
  if (limit && *limit < allocation.getChargedBytes())
    return emitError(module.getLoc(), "the program needs ")
           << allocation.getChargedBytes() << " bytes, more than its limit of "
           << *limit;
  if (int64_t spilled = allocation.getHostMemory(hostLimit).arenaBytes;
      spilled > hostLimit)
    return emitError(module.getLoc(), "the program needs ")
           << spilled << " bytes of the host, more than its limit of "
           << hostLimit;
  allocation.annotate(module, hostLimit);
  if (allocation.getTraffic())
    buffers = Buffers::analyze(*body, target);
  return success(succeeded(buffers) &&
                 succeeded(verifyAllocation(module, *buffers)));
}

namespace {
struct Allocate : autochunk::impl::AllocatePassBase<Allocate> {
  void runOnOperation() override {
    if (failed(allocate(getOperation())))
      signalPassFailure();
  }
};
} // namespace
