#include "Ladder.h"

#include "../Allocate.h"

#include "autochunk/Analysis/Memory.h"

#include <cmath>

using namespace mlir;
using namespace autochunk;

constexpr Sliding kSlidings[] = {Sliding::None, Sliding::ByHalo,
                                 Sliding::ByChunk};

FailureOr<std::string> autochunk::measure(Block &body, const Target &target,
                                          Report &report) {
  FailureOr<Buffers> buffers = insertCopies(body, target);
  if (failed(buffers))
    return failure();
  MemoryEstimate estimate(*buffers, target);
  Allocation allocation(estimate);
  report.peakBytes = allocation.getChargedBytes();
  report.arenaBytes = allocation.getArenaBytes();
  report.outputBytes = estimate.getOutputBytes();
  report.gradientBytes = estimate.getWeightGradientBytes();
  report.liveBytes = allocation.getLiveBytes();
  std::string peak;
  llvm::raw_string_ostream os(peak);
  estimate.printPeak(os);
  return peak;
}

Ladder::Ladder(Block &body, const Target &target)
    : program(body, target), target(target), search(program.getDataflow()),
      top(search.getUnchunked().cost.bytes) {}

int64_t Ladder::getBudget(int depth) const {
  constexpr double kRatio = 0.985;
  return static_cast<int64_t>(static_cast<double>(top) *
                              std::pow(kRatio, depth));
}

const std::optional<Plan> &Ladder::getPlan(Rung rung) {
  auto [entry, isNew] = plans.try_emplace(rung);
  if (isNew && (rung.depth == 0 || getBudget(rung.depth) > 0))
    entry->second =
        search.solve({getBudget(rung.depth), INFINITY, rung.sliding});
  return entry->second;
}

Ladder::Trial Ladder::build(Rung rung) {
  Block &original = program.getBody();
  Trial trial{original.getParentOp()->cloneWithoutRegions(), {}, {}};
  Block &body = trial.function.get()->getRegion(0).emplaceBlock();
  for (BlockArgument input : original.getArguments())
    body.addArgument(input.getType(), input.getLoc());
  buildLoops(program, *getPlan(rung), body);
  FailureOr<std::string> peak = measure(body, target, trial.report);
  if (failed(peak))
    llvm::reportFatalInternalError("a plan could not be laid out in memory");
  trial.peak = *peak;
  return trial;
}

int64_t Ladder::getNeed(Rung rung) {
  SweepCost cost = getPlan(rung)->cost;
  auto [entry, isNew] = chargedBytes.try_emplace({cost.bytes, cost.seconds});
  if (isNew)
    entry->second = build(rung).report.peakBytes;
  if (rung.depth == 0)
    return entry->second;
  return std::max({entry->second, cost.bytes, getBudget(rung.depth + 1) + 1});
}

std::optional<Ladder::Rung> Ladder::findFitting(int64_t limit) {
  if (getNeed({}) <= limit)
    return Rung();
  int first = 1;
  while (getBudget(first + 1) >= std::max<int64_t>(limit, 1))
    ++first;
  std::optional<Rung> best;
  for (Sliding sliding : kSlidings)
    for (Rung rung{first, sliding}; getPlan(rung); ++rung.depth) {
      SweepCost cost = getPlan(rung)->cost;
      if (best && cost.seconds >= getPlan(*best)->cost.seconds)
        break;
      if (cost.bytes <= limit && getNeed(rung) <= limit) {
        best = rung;
        break;
      }
    }
  return best;
}

int Ladder::findDeepest(Sliding sliding, double seconds) {
  constexpr int kStride = 64;
  auto isAllowed = [&](int depth) {
    const std::optional<Plan> &plan = getPlan({depth, sliding});
    return plan && plan->cost.seconds <= seconds;
  };
  int allowed = 0, refused = kStride;
  for (; isAllowed(refused); refused += kStride)
    allowed = refused;
  while (refused - allowed > 1) {
    int middle = (allowed + refused) / 2;
    (isAllowed(middle) ? allowed : refused) = middle;
  }
  return allowed;
}

Ladder::Rung Ladder::findSmallest(double slowdown) {
  double seconds =
      std::isinf(slowdown) ? slowdown : slowdown * getPlan({})->cost.seconds;
  Rung best;
  for (Sliding sliding : kSlidings)
    for (Rung rung{findDeepest(sliding, seconds), sliding};
         rung.depth > 0 && getBudget(rung.depth + 1) < getNeed(best);
         --rung.depth)
      if (getNeed(rung) < getNeed(best))
        best = rung;
  return best;
}

Timeline Ladder::getTimeline(Rung rung) {
  Trial trial = build(rung);
  Buffers buffers =
      Buffers::analyze(trial.function.get()->getRegion(0).front(), target)
          .value_or(Buffers());
  MemoryEstimate estimate(buffers, target);
  return Allocation(estimate).getTimeline();
}

Survey Ladder::survey(Rung chosen) {
  constexpr int kChoices = 16;
  constexpr double kMostSlowdown = 4;
  auto most = static_cast<double>(getNeed({}));
  auto least = static_cast<double>(
      std::min(getNeed(findSmallest(kMostSlowdown)), getNeed(chosen)));
  std::map<int64_t, double, std::greater<>> choices;
  auto add = [&](Rung rung) {
    choices[getNeed(rung)] = getPlan(rung)->cost.seconds;
  };
  add({});
  add(chosen);
  for (int i = 1; i < kChoices && least < most; ++i)
    if (std::optional<Rung> rung = findFitting(
            std::llround(most * std::pow(least / most, i / (kChoices - 1.0)))))
      add(*rung);

  Survey survey{getTimeline({}), getTimeline(chosen), {}};
  for (auto [bytes, seconds] : choices)
    survey.choices.push_back({bytes, seconds});
  return survey;
}

Report Ladder::commit(Rung rung) {
  Trial trial = build(rung);
  Report &report = trial.report;
  report.unchunkedBytes = getNeed({});
  report.seconds = getPlan(rung)->cost.seconds;
  report.unchunkedSeconds = getPlan({})->cost.seconds;
  for (const Node &node : program.getDataflow().nodes)
    report.flops += node->wholeCost.flops;
  explain(program, *getPlan(rung), report);
  program.getBody().getParent()->takeBody(trial.function.get()->getRegion(0));
  return report;
}
