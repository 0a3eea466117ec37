#include "Forms.h"

#include "../Allocate.h"
#include "../Simplify/Rewrites.h"

#include "Graph/Phase.h"
#include "autochunk/Transforms/Passes.h"
#include "mlir/Pass/PassManager.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

/// The caller may change or free a forward pass's results before the backward
/// pass, so nothing may read them. Fails if one depends on a gradient.
static LogicalResult separateForwardResults(Block &body) {
  DenseSet<Value> late;
  auto isLate = [&](Value value) {
    return isGradientArgument(value) || late.contains(value);
  };
  for (Operation &op : body)
    if (llvm::any_of(op.getOperands(), isLate))
      late.insert_range(op.getResults());

  for (OpOperand &use : body.getTerminator()->getOpOperands()) {
    if (getGradient(body, use.getOperandNumber()) != Gradient::None)
      continue;
    if (isLate(use.get()))
      return failure();
    if (Program::getStored(use.get()).hasOneUse() &&
        llvm::all_of(Program::getViews(use.get()),
                     [](Operation *view) { return view->hasOneUse(); }))
      continue;
    OpBuilder builder(use.get().getContext());
    builder.setInsertionPointAfterValue(use.get());
    use.set(GraphBuilder(builder, use.get().getLoc()).copy(use.get()));
  }
  return success();
}

llvm::Error Forms::prepare(Block &body, const Target &target) {
  if (failed(insertCopies(body, target)))
    return llvm::createStringError("the model cannot be laid out in memory");
  if (isTrainingStep(body) && failed(separateForwardResults(body)))
    return llvm::createStringError(
        "a result of the forward pass depends on a gradient");
  // An earlier plan without loops has left its choice.
  for (WeightOp weight : body.getOps<WeightOp>())
    if (weight.getHome() == Home::Kept)
      weight.setHome(Home::Host);
  return llvm::Error::success();
}

//===----------------------------------------------------------------------===//
// Restating
//===----------------------------------------------------------------------===//

/// The bytes that `op` keeps in one piece, and would not if it were restated.
static int64_t getWholeBytes(Operation *op) {
  auto perSample = [&](int64_t dim) {
    Value result = op->getResult(0);
    return bytesOf(result) / (dim > 0 ? shapeOf(result).front() : 1);
  };
  if (op->getNumResults() != 1 || sizeOf(op->getResult(0)) == 0)
    return 0;
  if (auto attention = dyn_cast<AttentionOp>(op)) {
    int64_t bytes = 0;
    for (Value operand : {attention.getKey(), attention.getValue()}) {
      Value stored = Program::getStored(operand);
      ArrayRef<int64_t> shape = shapeOf(operand).take_back(3);
      if (stored.getDefiningOp<StepOpInterface>() || originatesOnHost(stored))
        bytes += shape[0] * shape[2] * byteWidth(elementOf(operand));
    }
    return bytes;
  }
  if (auto gradient = dyn_cast<AttentionGradientOp>(op)) {
    Value bias = gradient.getBias();
    return bias && shapeOf(bias)[2] > 1 &&
                   Program::getStored(bias).getDefiningOp<StepOpInterface>()
               ? bytesOf(bias) / shapeOf(bias)[0] / shapeOf(bias)[1]
               : 0;
  }
  if (auto scan = dyn_cast<ScanOp>(op))
    return canScanInRuns(scan) ? 2 * perSample(scan.getDim()) : 0;
  std::optional<int64_t> dim = findWrappedDim(op);
  return dim ? 2 * perSample(*dim) : 0;
}

/// The ops for which that is a good part of `bytes`.
static SmallVector<Operation *> findBlockers(ModuleOp module, int64_t bytes) {
  constexpr int64_t kLeastShare = 6;
  SmallVector<Operation *> blockers;
  module.walk([&](RuleOpInterface op) {
    if (getWholeBytes(op) > bytes / kLeastShare)
      blockers.push_back(op);
  });
  return blockers;
}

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

static LogicalResult restate(ModuleOp module, int64_t bytes) {
  bool wraps = false;
  for (Operation *op : findBlockers(module, bytes)) {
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
  Block &body = *getMainBody(module);
  unfuse(body);
  rewrite(body, addLibraryRewrites);
  postponeMerges(body);
  if (wraps) {
    rewrite(body, {});
    computePastEnds(body);
    rewrite(body, {});
    rewrite(body, addWrapRewrites);
  }
  noteGatherWindows(body);
  setPhase(module, Phase::Simplified);
  auto manager = PassManager::on<ModuleOp>(module.getContext());
  manager.addPass(createFusePass());
  return manager.run(module);
}

Residency *Forms::getSecond(int64_t bytes) {
  size_t count = findBlockers(module, bytes).size();
  if (count == 0)
    return nullptr;
  auto &[copy, residency] = restated[count];
  if (!copy) {
    copy = module.clone();
    if (failed(restate(*copy, bytes)))
      llvm::reportFatalInternalError("a program could not be restated");
    Block &body = *getMainBody(*copy);
    llvm::cantFail(prepare(body, target));
    residency = std::make_unique<Residency>(body, target, hostLimit);
  }
  return residency.get();
}

//===----------------------------------------------------------------------===//
// Choosing
//===----------------------------------------------------------------------===//

Forms::Forms(ModuleOp module, const Target &target, int64_t hostLimit)
    : module(module), target(target), hostLimit(hostLimit),
      first(*getMainBody(module), target, hostLimit) {}

/// The second form does more work, even where the cost model cannot see it.
double Forms::getLeastSecondsOfSecond() {
  constexpr double kLeastSlowdown = 1.05;
  return kLeastSlowdown * first.getUnchunkedSeconds();
}

/// A report measures every plan against the first form.
Planned Forms::adopt(Planned second) {
  Report &report = second.report;
  report.seconds = std::max(report.seconds, getLeastSecondsOfSecond());
  report.unchunkedBytes = first.getUnchunkedBytes();
  report.unchunkedSeconds = first.getUnchunkedSeconds();
  return second;
}

std::optional<Planned> Forms::plan(int64_t limit) {
  std::optional<Planned> best = first.plan(limit);
  double seconds = best ? best->report.seconds : INFINITY;
  if (seconds <= getLeastSecondsOfSecond())
    return best;
  Residency *second = getSecond(best ? limit : first.getMinimum());
  if (!second || second->getUnchunkedSeconds() >= seconds)
    return best;
  std::optional<Planned> other = second->plan(limit);
  if (other && other->report.seconds < seconds)
    return adopt(std::move(*other));
  return best;
}

Planned Forms::planSmallest(double slowdown) {
  Planned best = first.planSmallest(slowdown);
  double allowed = slowdown * first.getStreamedSeconds();
  Residency *second = allowed >= getLeastSecondsOfSecond()
                          ? getSecond(best.report.peakBytes)
                          : nullptr;
  if (!second || second->getStreamedSeconds() > allowed)
    return best;
  Planned other = second->planSmallest(allowed / second->getStreamedSeconds());
  if (other.report.peakBytes < best.report.peakBytes)
    return adopt(std::move(other));
  return best;
}

Residency::Shortfall Forms::explainShortfall(int64_t limit,
                                             bool mayRaiseHostLimit) {
  int64_t minimum = first.getMinimum();
  Residency *second = getSecond(minimum);
  Residency &leanest =
      second && second->getMinimum() < minimum ? *second : first;
  return leanest.explainShortfall(limit, mayRaiseHostLimit);
}

Survey Forms::survey(const Planned &chosen) {
  return first.survey(chosen, [&](int64_t limit) { return plan(limit); });
}
