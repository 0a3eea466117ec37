#include "autochunk/Planning/Search.h"

#include "Checkpoints.h"
#include "Segment.h"

#include "llvm/ADT/Sequence.h"

#include <bit>
#include <cmath>

using namespace autochunk;
using llvm::ArrayRef;
using llvm::SmallVector;

/// What is known of each kind of stretch and of sweep, wherever it occurs.
struct Search::Cache {
  Segment &getSegment(Excerpt stretch) {
    return segments.get(stretch.getSignature(), std::move(stretch.dataflow),
                        tilings);
  }

  Shared<Tilings> tilings;
  Shared<Segment> segments;
};

class Search::Variant {
public:
  Variant(Dataflow steps, Cache &cache);

  const Dataflow &getDataflow() const { return dataflow; }
  double getLeastSeconds() const { return secondsBefore.back(); }
  int64_t getUnchunkedBytes() const { return *llvm::max_element(bytesAtSteps); }

  std::optional<Plan> solve(Budget budget);

private:
  /// The steps from `begin` up to some cut.
  struct Stretch {
    NodeId begin;
    Segment *segment = nullptr;
  };
  /// The best way found to reach a cut, and the last leg of it.
  struct Route {
    SweepCost cost{0, INFINITY};
    const Stretch *stretch = nullptr;
    Segment::Choice choice = {};
  };

  /// What is alive at a cut, on either side of the link.
  int64_t getWidth(NodeId cut) const {
    return bytesAtCuts[cut] + spilledAtCuts[cut];
  }
  std::vector<NodeId> findCuts() const;
  void findStretches();
  Excerpt getExcerpt(NodeId begin, NodeId end) const;
  Plan trace(ArrayRef<Route> routes) const;

  Dataflow dataflow;
  Cache &cache;
  std::vector<NodeId> lastUses;
  std::vector<int64_t> bytesAtCuts, bytesAtSteps, spilledAtCuts;
  /// The time of each step that runs whole, and the least of all before it.
  std::vector<double> stepSeconds, secondsBefore = {0};
  /// By the cut at which they end, the shortest first.
  std::vector<SmallVector<Stretch>> stretches;
};

Search::Variant::Variant(Dataflow steps, Cache &cache)
    : dataflow(std::move(steps)), cache(cache),
      lastUses(dataflow.getLastUses()), bytesAtCuts(dataflow.getBytesAtCuts()),
      bytesAtSteps(dataflow.getBytesAtSteps()),
      spilledAtCuts(dataflow.getSpilledBytesAtCuts()) {
  bytesAtSteps.push_back(bytesAtCuts.back());
  for (auto [id, node] : llvm::enumerate(dataflow.nodes)) {
    stepSeconds.push_back(dataflow.getSeconds(id));
    secondsBefore.push_back(secondsBefore.back() + node->wholeCost.seconds);
  }
  findStretches();
}

/// Of the cuts around a run of tiny steps, one is as good as another. Before a
/// tensor leaves for the host, none is as good as that after. None parts a
/// norm's statistics from their reader.
std::vector<NodeId> Search::Variant::findCuts() const {
  constexpr int64_t kTinyShare = 256;
  NodeId first = dataflow.getFirstStep(), turn = dataflow.getTurn();
  std::vector<NodeId> cuts = {first};
  for (NodeId id = first; id < dataflow.size(); ++id) {
    if (dataflow[id]->runsInReader && lastUses[id] == id + 1 && id + 1 != turn)
      continue;
    int64_t touched = dataflow[id]->getBytes() + dataflow.getUploadBytes(id);
    for (NodeId operand : dataflow[id].operands)
      touched += dataflow[operand].getCountedBytes();
    bool leaves = dataflow[id]->isSpill && lastUses[id - 1] == id;
    if ((touched * kTinyShare > getWidth(id) && !leaves) || cuts.size() == 1 ||
        cuts.back() == turn)
      cuts.push_back(id + 1);
    else if (getWidth(id + 1) <= getWidth(cuts.back()) || leaves ||
             id + 1 == turn || id + 1 == dataflow.size())
      cuts.back() = id + 1;
  }
  return cuts;
}

/// A stretch that passes a cut no higher than its own ends could as well stop
/// there. Passing only a few such cuts keeps their number linear. None passes
/// from a forward pass into a backward one.
void Search::Variant::findStretches() {
  constexpr int kMostLowCuts = 4;
  constexpr NodeId kMostSteps = 1200;
  std::vector<NodeId> cuts = findCuts();
  NodeId turn = dataflow.getTurn();
  stretches.resize(dataflow.size() + 1);
  for (int64_t high = 0; high < std::ssize(cuts); ++high)
    for (int64_t direction : {-1, 1}) {
      int64_t level = getWidth(cuts[high]);
      level += level / 64;
      int lowCuts = 0;
      for (int64_t other = high + direction;
           other >= 0 && other < std::ssize(cuts) && lowCuts < kMostLowCuts;
           other += direction) {
        auto [begin, end] = std::minmax(cuts[high], cuts[other]);
        if (end - begin > kMostSteps || (begin < turn && turn < end))
          break;
        if (getWidth(cuts[other]) > level)
          continue;
        ++lowCuts;
        stretches[end].push_back({begin});
      }
    }
  for (SmallVector<Stretch> &ending : stretches) {
    llvm::sort(ending, [](Stretch a, Stretch b) { return a.begin > b.begin; });
    ending.erase(
        llvm::unique(ending,
                     [](Stretch a, Stretch b) { return a.begin == b.begin; }),
        ending.end());
  }
}

Excerpt Search::Variant::getExcerpt(NodeId begin, NodeId end) const {
  return {dataflow, llvm::to_vector(llvm::seq(begin, end)),
          [&](NodeId id) { return lastUses[id] >= end; }};
}

std::optional<Plan> Search::Variant::solve(Budget budget) {
  auto [bytes, seconds, sliding, hostBytes] = budget;
  NodeId first = dataflow.getFirstStep();
  std::vector<Route> routes(dataflow.size() + 1);
  routes[first].cost = {};
  // Chunking gains no time, so a stretch that fits runs as it is, unless its
  // steps would hand a tensor on through the host.
  std::optional<NodeId> lastTrouble;
  for (NodeId end = first + 1; end <= dataflow.size(); ++end) {
    Route &route = routes[end];
    NodeId step = end - 1;
    bool fits = bytesAtSteps[step] <= bytes && spilledAtCuts[end] <= hostBytes;
    if (fits)
      route.cost = {std::max(routes[step].cost.bytes, bytesAtSteps[step]),
                    routes[step].cost.seconds + stepSeconds[step]};
    if (!fits || dataflow[step]->isSpill)
      lastTrouble = step;
    if (bytesAtCuts[end] > bytes || spilledAtCuts[end] > hostBytes ||
        !lastTrouble)
      continue;

    double deadline = seconds - (getLeastSeconds() - secondsBefore[end]);
    for (Stretch &stretch : stretches[end]) {
      SweepCost before = routes[stretch.begin].cost;
      double spare = std::min(route.cost.seconds, deadline) - before.seconds;
      if (stretch.begin > *lastTrouble ||
          !(spare > secondsBefore[end] - secondsBefore[stretch.begin]))
        continue;
      if (!stretch.segment)
        stretch.segment = &cache.getSegment(getExcerpt(stretch.begin, end));
      int64_t base = bytesAtCuts[stretch.begin];
      if (auto choice = stretch.segment->choose(
              {bytes - base, spare, sliding,
               hostBytes - spilledAtCuts[stretch.begin]}))
        route = {{std::max(before.bytes, base + choice->cost.bytes),
                  before.seconds + choice->cost.seconds},
                 &stretch,
                 std::move(*choice)};
    }
  }
  if (!(routes.back().cost.seconds < seconds))
    return std::nullopt;
  return trace(routes);
}

Plan Search::Variant::trace(ArrayRef<Route> routes) const {
  Plan plan{&dataflow, {}, routes.back().cost};
  for (NodeId end = dataflow.size(), first = dataflow.getFirstStep();
       end > first;) {
    const Route &route = routes[end];
    if (!route.stretch) {
      --end;
      plan.sweeps.push_back({{end}, {{end}}, {}});
      continue;
    }
    Excerpt excerpt = getExcerpt(route.stretch->begin, end);
    std::vector<Sweep> sweeps = route.stretch->segment->build(route.choice);
    for (Sweep &sweep : llvm::reverse(sweeps))
      plan.sweeps.push_back(excerpt.lift(std::move(sweep)));
    end = route.stretch->begin;
  }
  std::reverse(plan.sweeps.begin(), plan.sweeps.end());
  return plan;
}

Search::Search(const Dataflow &dataflow) : cache(std::make_unique<Cache>()) {
  if (llvm::any_of(dataflow.nodes, [](const Node &node) {
        return node.isResult && node->isGradient;
      }))
    checkpoints = std::make_unique<Checkpoints>(dataflow);
  variants.push_back(std::make_unique<Variant>(
      checkpoints ? checkpoints->keepEverything()
                  : reorderForMemory(holdInputs(dataflow)),
      *cache));
}

Search::~Search() = default;

Plan Search::getUnchunked() {
  Variant &variant = *variants.front();
  return variant.solve({variant.getUnchunkedBytes(), INFINITY, Sliding::None})
      .value_or(Plan());
}

std::optional<Plan> Search::solve(Budget budget) {
  if (checkpoints)
    return solveTraining(budget);
  // The host's memory, and the time to pin it, are worth only a clear gain.
  constexpr double kLeastGain = 1.25;
  std::optional<Plan> plan = solveInference(budget);
  if (plan)
    budget.seconds = plan->cost.seconds / kLeastGain;
  std::optional<Plan> better = solveWithHost(budget);
  return better ? better : plan;
}

/// Sends more and more to the host, for as long as that helps.
std::optional<Plan> Search::solveWithHost(Budget budget) {
  constexpr int64_t kMostRecomputed = 32, kRecomputedShare = 8;
  const Variant &original = *variants.front();
  if (original.getLeastSeconds() >= budget.seconds ||
      original.getUnchunkedBytes() <= budget.bytes)
    return std::nullopt;
  // Budgets that are close share their variants.
  auto top = static_cast<int64_t>(std::bit_floor<uint64_t>(budget.bytes));
  int64_t near = budget.bytes - budget.bytes % std::max<int64_t>(top / 4, 1);
  std::optional<Plan> best;
  NodeId lastSize = 0;
  for (auto [tensorBytes, idleBytes] : {std::pair(top, near / 4 * 3),
                                        {top, near / 2},
                                        {top / 2, top / 4},
                                        {top / 4, top / 16}}) {
    SpillLevels levels{tensorBytes, idleBytes, budget.hostBytes > 0};
    auto [entry, isNew] = hostVariants.try_emplace(levels);
    std::unique_ptr<Variant> &variant = entry->second;
    if (isNew) {
      const Dataflow &steps = original.getDataflow();
      std::optional<Dataflow> shorter =
          recomputeMore(steps, kMostRecomputed, tensorBytes / kRecomputedShare);
      if (auto spilled = spillAbove(shorter.value_or(steps), levels))
        variant = std::make_unique<Variant>(std::move(*spilled), *cache);
    }
    if (!variant || std::exchange(lastSize, variant->getDataflow().size()) ==
                        variant->getDataflow().size())
      continue;
    std::optional<Plan> plan = variant->solve(budget);
    if (!plan && best)
      break;
    if (plan) {
      budget.seconds = plan->cost.seconds;
      best = std::move(plan);
    }
  }
  return best;
}

std::optional<Plan> Search::solveTraining(Budget budget) {
  if (budget.bytes >= variants.front()->getUnchunkedBytes())
    return variants.front()->solve(budget);
  ArrayRef<Checkpoints::Option> options = checkpoints->getOptions();
  variants.resize(1 + options.size());
  std::optional<Plan> best;
  for (auto [option, variant] :
       llvm::zip(options, llvm::drop_begin(variants))) {
    if (option.seconds >= budget.seconds || option.leastBytes > budget.bytes)
      continue;
    if (!variant)
      variant = std::make_unique<Variant>(option.apply(), *cache);
    if (std::optional<Plan> plan = variant->solve(budget)) {
      budget.seconds = plan->cost.seconds;
      best = std::move(plan);
    }
  }
  return best;
}

std::optional<Plan> Search::solveInference(Budget budget) {
  constexpr size_t kMostVariants = 9;
  // A longer model has more skips, and its peak falls only once all have gone.
  constexpr int64_t kStepsPerTensor = 640, kMostTensors = 32;
  const Dataflow &original = variants.front()->getDataflow();
  int64_t tensors = std::min(1 + (original.size() - original.getFirstStep()) /
                                     kStepsPerTensor,
                             kMostTensors);
  std::optional<Plan> best;
  for (size_t number = 0; number < kMostVariants; ++number) {
    if (number == variants.size()) {
      std::optional<Dataflow> next =
          hasAllVariants
              ? std::nullopt
              : recomputeMore(variants.back()->getDataflow(), tensors);
      hasAllVariants = !next;
      if (!next)
        break;
      variants.push_back(std::make_unique<Variant>(std::move(*next), *cache));
    }
    // Each variant does more work than the one before.
    if (variants[number]->getLeastSeconds() >= budget.seconds)
      break;
    if (std::optional<Plan> plan = variants[number]->solve(budget)) {
      budget.seconds = plan->cost.seconds;
      best = std::move(plan);
    }
  }
  return best;
}
