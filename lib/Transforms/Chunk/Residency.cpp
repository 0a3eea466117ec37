#include "Residency.h"

#include <cmath>
#include <numeric>

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

Residency::Residency(Block &body, const Target &target, int64_t hostLimit)
    : target(target), hostLimit(hostLimit),
      resident(body, target, /*keepsWeights=*/true, hostLimit) {
  if (llvm::any_of(body.getOps<WeightOp>(), [](WeightOp weight) {
        return weight.getHome() == Home::Host;
      }))
    streaming.emplace(body, target, /*keepsWeights=*/false, hostLimit);
}

/// Spends what is left of the limit on overlapping the transfers.
Planned Residency::finish(Planned planned, int64_t limit) {
  Report &report = planned.report;
  report.unchunkedBytes = getUnchunkedBytes();
  report.unchunkedSeconds = getUnchunkedSeconds();
  Buffers buffers = layOutPlan(planned.getBody(), target);
  if (buffers.hasTransfers() || streaming) {
    measure(MemoryEstimate(buffers, target), limit, hostLimit, report);
    report.unchunkedSeconds = std::min(report.unchunkedSeconds, report.seconds);
  }
  return planned;
}

int64_t Residency::getMinimum() {
  return getLeanest().getNeed(getLeanest().findSmallest(INFINITY));
}

Planned Residency::takeResident(Ladder::Rung rung, int64_t limit) {
  Ladder::Rung cached = resident.findCached(rung, limit);
  Planned planned = resident.take(cached);
  if (cached != rung)
    planned.report.seconds +=
        resident.getCorrection(cached) - resident.getCorrection(rung);
  return planned;
}

Planned Residency::planUnlimited() {
  return finish(takeResident(resident.getTop(), getUnchunkedBytes()), 0);
}

/// The search only approximates how transfers overlap, so a plan may turn out
/// too slow, and is then sought again within less.
Planned Residency::planSmallest(double slowdown) {
  constexpr double kTightening = 0.8;
  constexpr int kMostTries = 8;
  Ladder &ladder = getLeanest();
  double allowed = slowdown * ladder.getSeconds({});
  for (int tries = 0; tries < kMostTries; ++tries) {
    Planned planned = finish(ladder.take(ladder.findSmallest(slowdown)), 0);
    if (planned.report.seconds <= allowed)
      return planned;
    slowdown = std::lerp(1, slowdown, kTightening);
  }
  return finish(ladder.take({}), 0);
}

/// Has the steps read each of the `chosen` weights in place of its uploads.
static void keep(const Traffic &traffic, ArrayRef<size_t> chosen) {
  for (size_t number : chosen)
    WeightOp(traffic.weights[number]).setHome(Home::Kept);
  for (auto [crossing, start] :
       llvm::zip(traffic.itinerary.crossings, traffic.starts)) {
    if (!crossing.weight || !llvm::binary_search(chosen, *crossing.weight))
      continue;
    traffic.ops[crossing.wait]->erase();
    start->getResult(0).replaceAllUsesWith(start->getOperand(0));
    start->erase();
  }
}

/// Chooses the weights to keep beside the plan of `rung`. That takes memory for
/// a fluid, so if the packed program falls short of the forecast, fewer are
/// kept.
Planned Residency::keepSome(Ladder::Rung rung, int64_t limit) {
  constexpr double kNearEnough = 1.005;
  std::optional<Planned> best;
  int64_t most = limit;
  for (int tries = 0; tries < 3 || !best; ++tries) {
    Planned planned = streaming->take(rung);
    Buffers buffers = layOutPlan(planned.getBody(), target);
    Traffic traffic = MemoryEstimate(buffers, target).getTraffic();
    int64_t need = planned.report.peakBytes;
    // What the allocator may add to the block of weights is not theirs.
    int64_t spare = std::max<int64_t>(
        2 * (limit - need) - target.getChargedBytes(limit - need), 0);
    Keeping keeping =
        chooseKept(traffic.itinerary, traffic.weightBytes, need, spare, most);
    keep(traffic, keeping.weights);
    planned.report.seconds = keeping.seconds;
    planned = finish(std::move(planned), limit);

    int64_t kept = planned.report.keptBytes;
    // Half as much again for early uploads, and a little more.
    most = std::max(kept / 8, kept - (spare - kept) / 2 - kept / 16);
    if (planned.report.peakBytes > limit)
      most = std::max<int64_t>(
          std::min(most, kept - 2 * (planned.report.peakBytes - limit)), 0);
    else if (!best || planned.report.seconds < best->report.seconds)
      best = std::move(planned);
    if (best &&
        (kept == 0 || best->report.seconds <= kNearEnough * keeping.seconds))
      break;
  }
  return std::move(*best);
}

std::optional<Planned> Residency::planStreaming(int64_t limit) {
  constexpr double kShrinkage = 0.85, kLeastGain = 1.002, kHopeless = 1.05,
                   kHidden = 0.01;
  constexpr int kMostRungs = 5;
  std::optional<Planned> best;
  int64_t share = limit;
  for (int tried = 0; tried < kMostRungs; ++tried) {
    std::optional<Ladder::Rung> rung = streaming->findFitting(share);
    if (!rung)
      break;
    share = std::llround(kShrinkage *
                         static_cast<double>(streaming->getNeed(*rung)));
    Planned planned = keepSome(*rung, limit);
    double seconds = planned.report.seconds;
    if (!best || seconds * kLeastGain < best->report.seconds)
      best = std::move(planned);
    if (seconds > kHopeless * best->report.seconds ||
        best->report.stallSeconds < kHidden * best->report.seconds)
      break;
  }
  return best;
}

std::optional<Planned> Residency::plan(int64_t limit) {
  constexpr double kNearlyUnchunked = 1.02;
  constexpr int64_t kSmallShare = 8;
  std::optional<Planned> best;
  if (std::optional<Ladder::Rung> rung = resident.findFitting(limit)) {
    best = finish(takeResident(*rung, limit), limit);
    // Then streaming has little to gain.
    if (best->report.keptBytes * kSmallShare <= limit ||
        resident.getSeconds(*rung) <= kNearlyUnchunked * getUnchunkedSeconds())
      return best;
  }
  if (std::optional<Planned> other =
          streaming ? planStreaming(limit) : std::nullopt)
    if (!best || other->report.seconds < best->report.seconds)
      best = std::move(other);
  if (best)
    return best;
  // The variants that spill depend on the budget, so a ladder can have gaps.
  Ladder::Rung smallest = getLeanest().findSmallest(INFINITY);
  if (getLeanest().getNeed(smallest) > limit)
    return std::nullopt;
  return finish(getLeanest().take(smallest), limit);
}

/// Bisects, to within an eighth, between the host's limit and one that works.
std::optional<int64_t> Residency::findHostBytes(int64_t limit) {
  constexpr int64_t kPrecision = 8, kUnlimited = INT64_MAX / 4;
  Ladder &ladder = getLeanest();
  auto works = [&](int64_t hostBytes) {
    ladder.setHostLimit(hostBytes);
    return ladder.findFitting(limit);
  };
  std::optional<Ladder::Rung> rung = works(kUnlimited);
  if (!rung)
    return std::nullopt;
  int64_t tooFew = hostLimit;
  int64_t enough = std::max(ladder.getSpilledBytes(*rung), tooFew + 1);
  for (; !works(enough); enough += enough / kPrecision + 1)
    tooFew = enough;
  while (enough - tooFew > enough / kPrecision + 1) {
    int64_t middle = std::midpoint(tooFew, enough);
    (works(middle) ? enough : tooFew) = middle;
  }
  return enough;
}

Residency::Shortfall Residency::explainShortfall(int64_t limit,
                                                 bool mayRaiseHostLimit) {
  Ladder &ladder = getLeanest();
  Ladder::Rung smallest = ladder.findSmallest(INFINITY);
  Shortfall shortfall{ladder.getNeed(smallest), ladder.describePeak(smallest),
                      std::nullopt};
  if (mayRaiseHostLimit)
    shortfall.hostBytes = findHostBytes(limit);
  return shortfall;
}

Timeline Residency::getTimeline(const Planned &planned) const {
  Buffers buffers = layOutPlan(planned.getBody(), target);
  MemoryEstimate estimate(buffers, target);
  Allocation allocation(estimate);
  allocation.overlap(planned.report.limitBytes.value_or(0));
  return allocation.getTimeline();
}

Survey Residency::survey(const Planned &chosen,
                         function_ref<std::optional<Planned>(int64_t)> plan) {
  constexpr int kChoices = 16;
  constexpr double kMostSlowdown = 4;
  std::map<int64_t, double, std::greater<>> choices;
  auto add = [&](const Planned &planned) {
    choices[std::max(planned.leastLimit, planned.report.peakBytes)] =
        planned.report.seconds;
  };
  Planned unchunked = finish(resident.take(resident.getTop()), 0);
  add(unchunked);
  auto most = static_cast<double>(unchunked.leastLimit);
  auto least = static_cast<double>(
      std::min(getLeanest().getNeed(getLeanest().findSmallest(kMostSlowdown)),
               chosen.leastLimit));
  for (int i = 1; i < kChoices && least < most; ++i)
    if (std::optional<Planned> planned = plan(
            std::llround(most * std::pow(least / most, i / (kChoices - 1.0)))))
      add(*planned);
  add(chosen);

  Survey survey{getTimeline(unchunked), getTimeline(chosen), {}};
  for (auto [bytes, seconds] : choices)
    survey.choices.push_back({bytes, seconds});
  return survey;
}
