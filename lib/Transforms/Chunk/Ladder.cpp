#include "Ladder.h"

#include "../Allocate.h"
#include "Concatenations.h"

#include <cmath>

using namespace mlir;
using namespace autochunk;

constexpr Sliding kSlidings[] = {Sliding::None, Sliding::ByHalo,
                                 Sliding::ByChunk};

Buffers autochunk::layOutPlan(Block &body, const Target &target) {
  FailureOr<Buffers> buffers = layOut(body, target);
  if (failed(buffers))
    llvm::reportFatalInternalError("a plan could not be laid out in memory");
  return std::move(*buffers);
}

static void describe(const MemoryEstimate &estimate,
                     const Allocation &allocation, Report &report) {
  report.peakBytes = allocation.getChargedBytes();
  report.arenaBytes = allocation.getArenaBytes();
  report.outputBytes = estimate.getOutputBytes();
  report.keptBytes = estimate.getKeptBytes();
  report.gradientBytes = estimate.getWeightGradientBytes();
  report.liveBytes = allocation.getLiveBytes();
}

void autochunk::measure(const MemoryEstimate &estimate, int64_t limit,
                        int64_t hostLimit, Report &report) {
  Allocation allocation(estimate);
  allocation.overlap(limit);
  describe(estimate, allocation, report);
  const std::optional<Traffic> &traffic = allocation.getTraffic();
  if (!traffic)
    return;
  auto [spilled, staging] = allocation.getHostMemory(hostLimit);
  report.hostBytes = spilled + staging;
  report.uploadBytes = traffic->total.uploadBytes;
  report.downloadBytes = traffic->total.downloadBytes;
  report.linkSeconds = traffic->getLinkSeconds();
  report.stallSeconds = report.seconds = traffic->itinerary.play().seconds;
  for (const Leg &leg : traffic->itinerary.legs)
    report.stallSeconds -= leg.isLinkBound ? 0 : leg.seconds;
  report.stallSeconds = std::max(report.stallSeconds, 0.0);
}

Ladder::Ladder(Block &body, const Target &target, bool keepsWeights,
               int64_t hostLimit)
    : program(body, target, keepsWeights), target(target),
      search(program.getDataflow()), keepsWeights(keepsWeights),
      mayJoin(hasConcatenations(body)), hostLimit(hostLimit),
      top(search.getUnchunked().cost.bytes) {
  for (graph::WeightOp weight : body.getOps<graph::WeightOp>())
    if (keepsWeights && weight.getHome() == graph::Home::Host)
      keptBytes += Target::getKeptBytes(graph::bytesOf(weight));
}

void Ladder::setHostLimit(int64_t bytes) {
  hostLimit = bytes;
  plans.clear();
  charges.clear();
  latest.reset();
}

int64_t Ladder::getBudget(int depth) const {
  constexpr double kRatio = 0.985;
  return keptBytes + static_cast<int64_t>(static_cast<double>(top) *
                                          std::pow(kRatio, depth));
}

const std::optional<Plan> &Ladder::getPlan(Rung rung) {
  auto [entry, isNew] = plans.try_emplace({rung.depth, rung.sliding});
  if (!isNew)
    return entry->second;
  int64_t bytes = getBudget(rung.depth) - keptBytes;
  if (rung.depth == 0 || bytes > 0)
    entry->second = search.solve({bytes, INFINITY, rung.sliding, hostLimit});
  return entry->second;
}

Planned Ladder::build(Rung rung) {
  Block &original = program.getBody();
  Planned planned{original.getParentOp()->cloneWithoutRegions(), {}};
  Block &body = planned.function.get()->getRegion(0).emplaceBlock();
  for (BlockArgument input : original.getArguments())
    body.addArgument(input.getType(), input.getLoc());
  buildLoops(program, *getPlan(rung), body);
  for (graph::WeightOp weight : body.getOps<graph::WeightOp>())
    if (keepsWeights && weight.getHome() == graph::Home::Host)
      weight.setHome(graph::Home::Kept);
  return planned;
}

Ladder::Charge &Ladder::getCharge(Rung rung) {
  SweepCost cost = getPlan(rung)->cost;
  return charges[{cost.bytes, cost.seconds, rung.joins}];
}

int64_t Ladder::getNeed(Rung rung, int64_t ceiling) {
  Charge &charge = getCharge(rung);
  if (!charge.isPacked && charge.bytes <= ceiling) {
    Planned planned = build(rung);
    double saved = rung.joins ? joinInPlace(planned.getBody(), target) : 0;
    Buffers buffers = layOutPlan(planned.getBody(), target);
    MemoryEstimate estimate(buffers, target);
    charge = {estimate.getLeastChargedBytes()};
    if (charge.bytes <= ceiling) {
      Allocation allocation(estimate);
      describe(estimate, allocation, planned.report);
      charge = {planned.report.peakBytes, /*isPacked=*/true,
                allocation.getHostMemory(hostLimit).arenaBytes, saved};
      if (charge.bytes <= ceiling)
        latest = {rung, std::move(planned)};
    }
    if (saved == 0)
      getCharge({rung.depth, rung.sliding}) = charge;
  }
  if (charge.hostBytes > hostLimit)
    return INT64_MAX;
  if (rung.depth == 0)
    return charge.bytes;
  return std::max({charge.bytes, keptBytes + getPlan(rung)->cost.bytes,
                   getBudget(rung.depth + 1) + 1});
}

double Ladder::getTopSeconds() {
  if (mayJoin)
    getNeed(getTop());
  return getSeconds(getTop());
}

std::string Ladder::describePeak(Rung rung) {
  std::string obstacle = explainObstacle(program, *getPlan(rung));
  return obstacle + (obstacle.empty() ? "" : "\n") +
         MemoryEstimate(layOutPlan(build(rung).getBody(), target), target)
             .describePeak();
}

std::optional<Ladder::Rung> Ladder::findFitting(int64_t limit) {
  if (limit < keptBytes)
    return std::nullopt;
  std::optional<Rung> joined =
      mayJoin ? findFitting(limit, true) : std::nullopt;
  if (joined == getTop())
    return joined;
  std::optional<Rung> plain = findFitting(limit, false);
  return !plain || (joined && getSeconds(*joined) <= getSeconds(*plain))
             ? joined
             : plain;
}

std::optional<Ladder::Rung> Ladder::findFitting(int64_t limit, bool joins) {
  if (Rung whole{0, Sliding::None, joins}; getNeed(whole, limit) <= limit)
    return whole;
  int first = 1;
  while (getBudget(first + 1) >= std::max(limit, keptBytes + 1))
    ++first;
  std::optional<Rung> best;
  for (Sliding sliding : kSlidings)
    for (Rung rung{first, sliding, joins}; getPlan(rung); ++rung.depth) {
      SweepCost cost = getPlan(rung)->cost;
      if (best && cost.seconds >= getPlan(*best)->cost.seconds)
        break;
      if (keptBytes + cost.bytes <= limit && getNeed(rung, limit) <= limit) {
        best = rung;
        break;
      }
    }
  return best;
}

double Ladder::getCorrection(Rung rung) {
  const Plan &plan = *getPlan(rung);
  double seconds = 0;
  for (const Sweep &sweep : plan.sweeps)
    seconds += autochunk::getCorrection(*plan.dataflow, sweep);
  return seconds;
}

/// The search takes chunking for a loss. But it forms long loops for a small
/// budget, and their chunks then settle at what suits the cache.
Ladder::Rung Ladder::findCached(Rung rung, int64_t limit) {
  constexpr double kLeastPromise = 0.3, kLeastGain = 1.1;
  constexpr int kHalving = 46, kDeepest = 4 * kHalving;
  double promise = 0;
  for (const Node &node : program.getDataflow().nodes)
    promise += node->wholeCost.cacheSeconds;
  if (promise < kLeastPromise * getSeconds({}))
    return rung;
  double least = (getSeconds(rung) + getCorrection(rung)) / kLeastGain;
  for (Rung other{(rung.depth / kHalving + 1) * kHalving, Sliding::None,
                  rung.joins};
       other.depth <= kDeepest && getPlan(other); other.depth += kHalving) {
    if (getNeed(other, limit) > limit || getSpilledBytes(other) > 0)
      continue;
    if (double seconds = getSeconds(other) + getCorrection(other);
        seconds < least) {
      least = seconds;
      rung = other;
    }
  }
  return rung;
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

Planned Ladder::take(Rung rung) {
  if (!latest || &getCharge(latest->first) != &getCharge(rung)) {
    getCharge(rung) = {};
    getNeed(rung);
  }
  auto [built, planned] = std::move(*latest);
  latest.reset();
  planned.leastLimit = getNeed(rung);
  planned.report.seconds = getSeconds(built);
  for (const Node &node : program.getDataflow().nodes)
    planned.report.flops += node->wholeCost.flops;
  explain(program, *getPlan(built), planned.report);
  return std::move(planned);
}
