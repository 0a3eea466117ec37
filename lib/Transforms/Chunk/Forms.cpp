#include "Forms.h"

#include "../Allocate.h"

#include "Graph/Builder.h"
#include "Graph/Phase.h"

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
    if (skipViews(use.get()).hasOneUse() &&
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

Forms::Forms(ModuleOp module, const Target &target, int64_t hostLimit)
    : module(module), target(target), hostLimit(hostLimit),
      first(*getMainBody(module), target, hostLimit) {}

Residency *Forms::getRestated(const Form &form, int64_t bytes) {
  if (form.isCheap)
    bytes = first.getUnchunkedBytes() / 2;
  size_t count = form.findOps(*getMainBody(module), bytes).size();
  if (count == 0)
    return nullptr;
  auto &[copy, residency] = restated[{&form, count}];
  if (!copy) {
    copy = module.clone();
    Block &body = *getMainBody(*copy);
    form.restate(body, form.findOps(body, bytes));
    llvm::cantFail(prepare(body, target));
    residency = std::make_unique<Residency>(body, target, hostLimit);
  }
  return residency.get();
}

/// Another form does more work, even where the cost model cannot see it.
double Forms::getLeastRestatedSeconds() {
  constexpr double kLeastSlowdown = 1.05;
  return kLeastSlowdown * first.getUnchunkedSeconds();
}

/// A report measures every plan against the first form.
Planned Forms::adopt(Planned other) {
  Report &report = other.report;
  report.seconds = std::max(report.seconds, getLeastRestatedSeconds());
  report.unchunkedBytes = first.getUnchunkedBytes();
  report.unchunkedSeconds = first.getUnchunkedSeconds();
  return other;
}

std::optional<Planned> Forms::plan(int64_t limit) {
  std::optional<Planned> best = first.plan(limit);
  int64_t bytes = best ? limit : first.getMinimum();
  for (const Form &form : getForms()) {
    double seconds = best ? best->report.seconds : INFINITY;
    Residency *residency = seconds > getLeastRestatedSeconds()
                               ? getRestated(form, bytes)
                               : nullptr;
    if (!residency || residency->getUnchunkedSeconds() >= seconds)
      continue;
    std::optional<Planned> other = residency->plan(limit);
    if (other && other->report.seconds < seconds)
      best = adopt(std::move(*other));
  }
  return best;
}

Planned Forms::planSmallest(double slowdown) {
  Planned best = first.planSmallest(slowdown);
  double allowed = slowdown * first.getStreamedSeconds();
  if (allowed < getLeastRestatedSeconds())
    return best;
  int64_t bytes = best.report.peakBytes;
  for (const Form &form : getForms()) {
    Residency *residency = getRestated(form, bytes);
    if (!residency || residency->getStreamedSeconds() > allowed)
      continue;
    Planned other =
        residency->planSmallest(allowed / residency->getStreamedSeconds());
    if (other.report.peakBytes < best.report.peakBytes)
      best = adopt(std::move(other));
  }
  return best;
}

Residency::Shortfall Forms::explainShortfall(int64_t limit,
                                             bool mayRaiseHostLimit) {
  Residency *leanest = &first;
  for (const Form &form : getForms())
    if (Residency *other = getRestated(form, first.getMinimum());
        other && other->getMinimum() < leanest->getMinimum())
      leanest = other;
  return leanest->explainShortfall(limit, mayRaiseHostLimit);
}

Survey Forms::survey(const Planned &chosen) {
  return first.survey(chosen, [&](int64_t limit) { return plan(limit); });
}
