#include "Ladder.h"

#include "../Allocate.h"

#include <cmath>

using namespace mlir;
using namespace autochunk;

constexpr Sliding kSlidings[] = {Sliding::None, Sliding::ByHalo,
                                 Sliding::ByChunk};

Report autochunk::measure(const MemoryEstimate &estimate) {
  Allocation allocation(estimate);
  Report report;
  report.peakBytes = allocation.getChargedBytes();
  report.arenaBytes = allocation.getArenaBytes();
  report.outputBytes = estimate.getOutputBytes();
  report.gradientBytes = estimate.getWeightGradientBytes();
  report.liveBytes = allocation.getLiveBytes();
  return report;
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
  OwningOpRef<Operation *> function =
      original.getParentOp()->cloneWithoutRegions();
  Block &body = function.get()->getRegion(0).emplaceBlock();
  for (BlockArgument input : original.getArguments())
    body.addArgument(input.getType(), input.getLoc());
  buildLoops(program, *getPlan(rung), body);
  FailureOr<Buffers> buffers = insertCopies(body, target);
  if (failed(buffers))
    llvm::reportFatalInternalError("a plan could not be laid out in memory");
  return {std::move(function), std::move(*buffers)};
}

Ladder::Charge &Ladder::getCharge(Rung rung) {
  SweepCost cost = getPlan(rung)->cost;
  return charges[{cost.bytes, cost.seconds}];
}

int64_t Ladder::getNeed(Rung rung, int64_t ceiling) {
  Charge &charge = getCharge(rung);
  if (!charge.isPacked && charge.bytes <= ceiling) {
    Trial trial = build(rung);
    MemoryEstimate estimate(trial.buffers, target);
    charge = {estimate.getLeastChargedBytes()};
    if (charge.bytes <= ceiling) {
      Report report = measure(estimate);
      charge = {report.peakBytes, /*isPacked=*/true};
      if (charge.bytes <= ceiling)
        latest = {rung, std::move(trial.function), std::move(report)};
    }
  }
  if (rung.depth == 0)
    return charge.bytes;
  return std::max(
      {charge.bytes, getPlan(rung)->cost.bytes, getBudget(rung.depth + 1) + 1});
}

std::string Ladder::describePeak(Rung rung) {
  return MemoryEstimate(build(rung).buffers, target).describePeak();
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
      if (cost.bytes <= limit && getNeed(rung, limit) <= limit) {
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
      if (int64_t least = getNeed(best); getNeed(rung, least - 1) < least)
        best = rung;
  return best;
}

Timeline Ladder::getTimeline(Rung rung) {
  Trial trial = build(rung);
  MemoryEstimate estimate(trial.buffers, target);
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
  int64_t unchunkedBytes = getNeed({});
  if (!latest || &getCharge(latest->rung) != &getCharge(rung)) {
    getCharge(rung) = {};
    getNeed(rung);
  }
  auto [built, function, report] = std::move(*latest);
  report.unchunkedBytes = unchunkedBytes;
  report.seconds = getPlan(built)->cost.seconds;
  report.unchunkedSeconds = getPlan({})->cost.seconds;
  for (const Node &node : program.getDataflow().nodes)
    report.flops += node->wholeCost.flops;
  explain(program, *getPlan(built), report);
  program.getBody().getParent()->takeBody(function.get()->getRegion(0));
  return report;
}
