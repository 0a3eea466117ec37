#include "Restate.h"

#include "../Simplify/Rewrites.h"
#include "Program.h"

#include "Graph/Phase.h"
#include "autochunk/Transforms/Passes.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Pass/PassManager.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

//===----------------------------------------------------------------------===//
// What each form spares
//===----------------------------------------------------------------------===//

/// Those of one head's keys and values that count against the limit.
static int64_t getBytesOfKeyHead(AttentionOp op) {
  int64_t bytes = 0;
  for (Value operand : {op.getKey(), op.getValue()}) {
    Value stored = skipViews(operand);
    ArrayRef<int64_t> shape = shapeOf(operand).take_back(3);
    if (stored.getDefiningOp<StepOpInterface>() || originatesOnHost(stored))
      bytes += shape[0] * shape[2] * byteWidth(elementOf(operand));
  }
  return bytes;
}

/// The bytes that `op` keeps in one piece, and would not if it were restated.
static int64_t getWholeBytes(Operation *op) {
  auto perSample = [&](int64_t dim) {
    Value result = op->getResult(0);
    return bytesOf(result) / (dim > 0 ? shapeOf(result).front() : 1);
  };
  if (!isa<RuleOpInterface>(op) || op->getNumResults() != 1 ||
      sizeOf(op->getResult(0)) == 0)
    return 0;
  if (auto attention = dyn_cast<AttentionOp>(op))
    return getBytesOfKeyHead(attention);
  if (auto gradient = dyn_cast<AttentionGradientOp>(op)) {
    Value bias = gradient.getBias();
    return bias && shapeOf(bias)[2] > 1 &&
                   skipViews(bias).getDefiningOp<StepOpInterface>()
               ? bytesOf(bias) / shapeOf(bias)[0] / shapeOf(bias)[1]
               : 0;
  }
  if (auto scan = dyn_cast<ScanOp>(op))
    return canScanInRuns(scan) ? 2 * perSample(scan.getDim()) : 0;
  std::optional<int64_t> dim = findWrappedDim(op);
  return dim ? 2 * perSample(*dim) : 0;
}

/// Those that attention by halves would not keep. A training step keeps them
/// for its backward pass in any case.
static int64_t getBytesOfHalf(Operation *op) {
  auto attention = dyn_cast<AttentionOp>(op);
  if (!attention || isTrainingStep(*op->getBlock()))
    return 0;
  return shapeOf(attention.getKey()).take_back(2)[0] / 2 *
         getBytesOfKeyHead(attention);
}

/// For the terminator: those that the other samples of a small batch take of
/// the largest tensor. The samples are written out, as loops cannot hold
/// others.
static int64_t getBytesOfOtherSamples(Operation *op) {
  constexpr int64_t kMostSamples = 4, kMostOps = 1 << 15;
  Block &body = *op->getBlock();
  auto getBatch = [](Value x) { return rankOf(x) ? shapeOf(x).front() : 0; };
  if (!isa<func::ReturnOp>(op) || op->getNumOperands() == 0 ||
      isTrainingStep(body) ||
      !llvm::all_equal(llvm::map_range(op->getOperands(), getBatch)))
    return 0;
  int64_t batch = getBatch(op->getOperand(0)), largest = 0;
  if (batch < 2 || batch > kMostSamples ||
      batch * std::ssize(body.getOperations()) > kMostOps)
    return 0;
  for (StepOpInterface step : body.getOps<StepOpInterface>())
    largest = std::max(largest, bytesOf(step->getResult(0)));
  return largest - largest / batch;
}

SmallVector<Operation *> Form::findOps(Block &body, int64_t bytes) const {
  constexpr int64_t kLeastShare = 6;
  SmallVector<Operation *> ops;
  body.walk([&](Operation *op) {
    if (getSparedBytes(op) > bytes / kLeastShare)
      ops.push_back(op);
  });
  return ops;
}

//===----------------------------------------------------------------------===//
// Restating
//===----------------------------------------------------------------------===//

/// Leaves the ops of each kernel as they were before they were fused.
static void unfuse(Block &body) {
  IRRewriter rewriter(body.getParentOp()->getContext());
  for (KernelOp kernel : llvm::to_vector(body.getOps<KernelOp>())) {
    Operation *yield = kernel.getBody()->getTerminator();
    rewriter.inlineBlockBefore(kernel.getBody(), kernel, kernel.getInputs());
    rewriter.replaceOp(kernel, yield->getOperands());
    rewriter.eraseOp(yield);
  }
  for (GatherOp gather : body.getOps<GatherOp>())
    gather.removeWindowsAttr();
  rewrite(body, {});
}

static void fuseAgain(Block &body) {
  auto module = body.getParentOp()->getParentOfType<ModuleOp>();
  noteGatherWindows(body);
  setPhase(module, Phase::Simplified);
  auto manager = PassManager::on<ModuleOp>(module.getContext());
  manager.addPass(createFusePass());
  if (failed(manager.run(module)))
    llvm::reportFatalInternalError("a program could not be restated");
}

static void unblock(Block &body, ArrayRef<Operation *> blockers) {
  bool wraps = false;
  for (Operation *op : blockers) {
    OpBuilder builder(op);
    GraphBuilder b(builder, op->getLoc());
    if (auto attention = dyn_cast<AttentionOp>(op))
      attention.replaceAllUsesWith(writeOutAttention(attention, b));
    else if (auto gradient = dyn_cast<AttentionGradientOp>(op))
      gradient.replaceAllUsesWith(writeOutAttention(gradient, b));
    else if (auto scan = dyn_cast<ScanOp>(op))
      scan.replaceAllUsesWith(scanInRuns(scan, b));
    else
      wraps = true;
  }
  unfuse(body);
  rewrite(body, addLibraryRewrites);
  postponeMerges(body);
  if (wraps) {
    rewrite(body, {});
    computePastEnds(body);
    rewrite(body, {});
    rewrite(body, addWrapRewrites);
  }
  fuseAgain(body);
}

static Operation *getEarliest(ArrayRef<Operation *> ops) {
  return *llvm::min_element(
      ops, [](Operation *a, Operation *b) { return a->isBeforeInBlock(b); });
}

/// Keeps little across each attention. A product that widens waits until it is
/// needed. A kernel that is read on both sides, as the norm before the halves
/// is, runs again if its inputs are still there.
static void postponePastAttention(Block &body) {
  constexpr int64_t kSmallShare = 16;
  for (auto attention : llvm::to_vector(body.getOps<AttentionOp>())) {
    auto isLate = [&](Operation *op) { return attention->isBeforeInBlock(op); };
    for (Operation *op = attention->getPrevNode(), *next;
         op && !isa<AttentionOp>(op); op = next) {
      next = op->getPrevNode();
      auto late = llvm::filter_to_vector(op->getUsers(), isLate);
      bool isOnlyLate = llvm::all_of(op->getUsers(), isLate);
      int64_t bytes = late.empty() ? 0 : bytesOf(op->getResult(0));
      if (bytes * kSmallShare < bytesOf(attention.getKey()))
        continue;
      if (auto product = dyn_cast<MatmulOp>(op);
          product && isOnlyLate && bytes > bytesOf(product.getLhs()))
        product->moveBefore(getEarliest(late));
      if (!isa<KernelOp>(op) ||
          !llvm::all_of(op->getOperands(), [&](Value input) {
            return bytesOf(input) * kSmallShare <= bytes ||
                   llvm::any_of(input.getUsers(), isLate);
          }))
        continue;
      op->replaceUsesWithIf(
          OpBuilder(getEarliest(late)).clone(*op),
          [&](OpOperand &use) { return isLate(use.getOwner()); });
      if (op->use_empty())
        op->erase();
    }
  }
}

static void fuseParts(Block &body) {
  rewrite(body, addGateRewrites);
  fuseAgain(body);
  postponePastAttention(body);
}

static void halve(Block &body, ArrayRef<Operation *> attentions) {
  for (Operation *op : attentions) {
    OpBuilder builder(op);
    GraphBuilder b(builder, op->getLoc());
    op->getResult(0).replaceAllUsesWith(
        attendByHalves(cast<AttentionOp>(op), b));
  }
  unfuse(body);
  rewrite(body, addPartRewrites);
  fuseParts(body);
}

static void separateSamples(Block &body, ArrayRef<Operation *>) {
  unfuse(body);
  computeEachSample(body);
  fuseParts(body);
}

ArrayRef<Form> autochunk::getForms() {
  static constexpr Form kForms[] = {
      {getBytesOfOtherSamples, separateSamples, /*isCheap=*/true},
      {getBytesOfHalf, halve, /*isCheap=*/true},
      {getWholeBytes, unblock, /*isCheap=*/false}};
  return kForms;
}
