#include "Chain.h"

#include "llvm/ADT/Sequence.h"

#include <queue>

using namespace autochunk;
using llvm::ArrayRef;
using llvm::SmallVector;

//===----------------------------------------------------------------------===//
// Cutting
//===----------------------------------------------------------------------===//

/// Whether each node is given, or one of `roots` depends on it.
static std::vector<bool>
findNeeded(const Dataflow &dataflow,
           llvm::function_ref<bool(const Node &)> isRoot) {
  std::vector<bool> isNeeded(dataflow.size());
  for (NodeId id = dataflow.size(); id-- > 0;) {
    isNeeded[id] = isNeeded[id] || dataflow[id].isGiven || isRoot(dataflow[id]);
    for (NodeId operand : dataflow[id].operands)
      isNeeded[operand] = isNeeded[operand] || isNeeded[id];
  }
  return isNeeded;
}

static std::vector<NodeId> listNodes(const std::vector<bool> &isListed) {
  std::vector<NodeId> ids;
  for (NodeId id = 0; id < isListed.size(); ++id)
    if (isListed[id])
      ids.push_back(id);
  return ids;
}

/// Again and again splits the stretch that makes the most bytes: at its
/// narrowest cut, which lies in the middle half of those bytes if any does.
static std::vector<NodeId> findCuts(const Dataflow &forward, size_t mostStages,
                                    int64_t widestCut) {
  std::vector<int64_t> widths = forward.getBytesAtCuts(), made = {0};
  for (const Node &node : forward.nodes)
    made.push_back(made.back() + node.getCountedBytes());

  std::vector<NodeId> cuts = {forward.getFirstStep(), forward.size()};
  std::priority_queue<std::tuple<int64_t, NodeId, NodeId>> stretches;
  stretches.emplace(made.back(), cuts.front(), cuts.back());
  while (!stretches.empty() && cuts.size() <= mostStages) {
    auto [bytes, begin, end] = stretches.top();
    stretches.pop();
    std::optional<std::tuple<bool, int64_t, int64_t, NodeId>> best;
    for (NodeId cut = begin + 1; cut < end; ++cut) {
      // A stage of only tiny steps is no use.
      constexpr int64_t kLeastShare = 64;
      int64_t lesser = std::min(made[cut] - made[begin], made[end] - made[cut]);
      std::tuple rank(4 * lesser < bytes, widths[cut], -lesser, cut);
      if (widths[cut] <= widestCut && lesser * kLeastShare > bytes &&
          (!best || rank < *best))
        best = rank;
    }
    if (!best)
      continue;
    NodeId cut = cuts.emplace_back(std::get<NodeId>(*best));
    stretches.emplace(made[cut] - made[begin], begin, cut);
    stretches.emplace(made[end] - made[cut], cut, end);
  }
  llvm::sort(cuts);
  return cuts;
}

/// The forward pass as it would run for inference, with nothing kept for later.
Dataflow Chain::extractForward() const {
  Dataflow forward = joint.reordered(listNodes(isForward));
  forward.heldBytes = 0;
  for (Node &node : forward.nodes)
    node.isResult = false;
  return forward;
}

Chain::Chain(const Dataflow &joint, size_t mostStages, int64_t widestCut)
    : joint(joint), isForward(findNeeded(joint, [](const Node &node) {
        return node.isResult && !node->isGradient;
      })) {
  std::vector<NodeId> ids = listNodes(isForward);
  std::vector<NodeId> cuts = findCuts(extractForward(), mostStages, widestCut);
  for (auto [begin, end] : llvm::zip(cuts, llvm::drop_begin(cuts)))
    stages.push_back({{ids.begin() + begin, ids.begin() + end}, {}});
  stages.emplace_back();
  placeBackward();
}

/// Stages run backward from the last, so an earlier run has a higher number.
void Chain::placeBackward() {
  // A forward tensor is at hand from the stage that makes it to the last that
  // reads it.
  std::vector<size_t> lowest(joint.size(), 0),
      stageOf(joint.size(), size() - 1);
  for (auto [number, stage] : llvm::enumerate(stages))
    for (NodeId id : stage.forward) {
      lowest[id] = stageOf[id] = number;
      for (NodeId operand : joint[id].operands)
        if (!joint[operand].isGiven)
          stageOf[operand] = number;
    }

  std::vector<NodeId> backward;
  std::vector<SmallVector<NodeId, 2>> readers(joint.size());
  std::vector<bool> readsGradient(joint.size());
  for (NodeId id = 0; id < joint.size(); ++id) {
    readsGradient[id] = joint[id]->isGradient;
    if (isForward[id])
      continue;
    backward.push_back(id);
    for (NodeId operand : joint[id].operands) {
      readers[operand].push_back(id);
      readsGradient[id] = readsGradient[id] || readsGradient[operand];
      stageOf[id] = std::min(stageOf[id], stageOf[operand]);
      if (isForward[operand])
        lowest[id] = std::max(lowest[id], lowest[operand]);
    }
  }

  // Each step now runs as early as it can. It waits for its first reader if it
  // makes more than waiting keeps alive.
  for (NodeId id : llvm::reverse(backward)) {
    size_t needed = readers[id].empty() ? stageOf[id] : lowest[id];
    for (NodeId reader : readers[id])
      needed = std::max(needed, stageOf[reader]);
    int64_t prolonged = 0;
    for (NodeId operand : joint[id].operands)
      if (!isForward[operand] &&
          llvm::none_of(readers[operand], [&](NodeId reader) {
            return stageOf[reader] <= needed;
          }))
        prolonged += joint[operand].getCountedBytes();
    if (!readsGradient[id] || joint[id].getCountedBytes() > prolonged)
      stageOf[id] = std::min(stageOf[id], needed);
  }
  for (NodeId id : backward)
    stages[stageOf[id]].backward.push_back(id);
}

//===----------------------------------------------------------------------===//
// Schedules
//===----------------------------------------------------------------------===//

/// The figures come from the timelines of two schedules: that which keeps
/// everything, and inference.
std::vector<ChainStage> Chain::measure() const {
  struct Timeline {
    explicit Timeline(const Dataflow &dataflow)
        : atCuts(dataflow.getBytesAtCuts()),
          atSteps(dataflow.getBytesAtSteps()) {}
    int64_t getPeak(size_t begin, size_t end) const {
      int64_t peak = std::max(atCuts[begin], atCuts[end]);
      for (int64_t bytes : ArrayRef(atSteps).slice(begin, end - begin))
        peak = std::max(peak, bytes);
      return peak;
    }
    std::vector<int64_t> atCuts, atSteps;
  };
  std::vector<NodeId> order = listNodes(isForward);
  for (const Stage &stage : llvm::reverse(stages))
    llvm::append_range(order, stage.backward);
  Timeline dropping(extractForward()), keeping(joint.reordered(order));

  std::vector<ChainStage> chain;
  size_t begin = joint.getFirstStep(), backwardEnd = order.size();
  for (const Stage &stage : stages) {
    size_t end = begin + stage.forward.size();
    size_t backwardBegin = backwardEnd - stage.backward.size();
    auto above = [&](int64_t bytes, size_t cut) {
      return std::max<int64_t>(bytes - keeping.atCuts[cut], 0);
    };
    ChainStage &figures = chain.emplace_back();
    for (NodeId id : stage.forward)
      figures.seconds += isStatistic(id) ? 0 : joint[id]->wholeCost.seconds;
    figures.outputBytes = dropping.atCuts[end];
    figures.tapeBytes = above(keeping.atCuts[end], begin);
    figures.gradientBytes = above(keeping.atCuts[backwardBegin], end);
    figures.droppingPeak =
        dropping.getPeak(begin, end) - dropping.atCuts[begin];
    figures.keepingPeak = above(keeping.getPeak(begin, end), begin);
    figures.backwardPeak =
        above(keeping.getPeak(backwardBegin, backwardEnd), begin);
    figures.roundTripPeak = std::max(
        figures.gradientBytes + figures.keepingPeak, figures.backwardPeak);
    begin = end;
    backwardEnd = backwardBegin;
  }
  return chain;
}

/// A norm's statistics cost a pass over a tensor and next to no memory, so they
/// are always kept.
bool Chain::isStatistic(NodeId id) const {
  constexpr int64_t kLeastShrinkage = 32;
  const Node &node = joint[id];
  return node->rule.loops.size() > node->rule.resultRank &&
         llvm::any_of(node.operands, [&](NodeId operand) {
           return !joint[operand]->isConstant &&
                  joint[operand]->getBytes() >=
                      kLeastShrinkage * node->getBytes();
         });
}

/// In a long sequence those are attention's results. A small tensor says
/// little, as its time is that of a launch.
std::vector<bool> Chain::findDearest() const {
  constexpr int64_t kLeastShare = 256;
  constexpr double kNearly = 0.7;
  int64_t largest = 0;
  for (NodeId id : listNodes(isForward))
    largest = std::max(largest, joint[id].getCountedBytes());
  std::vector<double> prices(joint.size());
  for (NodeId id : listNodes(isForward))
    if (int64_t bytes = joint[id].getCountedBytes();
        bytes * kLeastShare > largest)
      prices[id] = joint[id]->wholeCost.seconds / static_cast<double>(bytes);
  double highest = *llvm::max_element(prices);
  std::vector<bool> isDearest(joint.size());
  for (auto [id, price] : llvm::enumerate(prices))
    isDearest[id] = price > kNearly * highest;
  return isDearest;
}

ChainSchedule Chain::keepEverything() const {
  ChainSchedule schedule;
  for (unsigned stage = 0; stage < size(); ++stage)
    schedule.push_back({ChainAction::Kind::Keep, stage});
  for (unsigned stage = size(); stage-- > 0;)
    schedule.push_back({ChainAction::Kind::Backward, stage});
  return schedule;
}

/// Each step reads the latest run of its operands. Liveness then does what the
/// kinds of forward run ask for, or better.
Dataflow Chain::apply(const ChainSchedule &schedule, bool keepsDearest) const {
  std::vector<bool> isKept =
      keepsDearest ? findDearest() : std::vector<bool>(joint.size());
  Dataflow dataflow{{}, {}, joint.transport, joint.heldBytes};
  std::vector<NodeId> latest(joint.size());
  bool isBackward = false;
  auto run = [&](NodeId id) {
    Node node = joint[id];
    for (NodeId &operand : node.operands)
      operand = latest[operand];
    node.isBackward = isBackward;
    latest[id] = dataflow.size();
    dataflow.nodes.push_back(std::move(node));
  };
  llvm::for_each(llvm::seq(joint.getFirstStep()), run);
  for (auto [kind, stage] : schedule) {
    if (kind == ChainAction::Kind::Backward) {
      isBackward = true;
      llvm::for_each(stages[stage].backward, run);
      continue;
    }
    for (NodeId id : stages[stage].forward)
      if (!isBackward || !(joint[id].isResult || isKept[id] || isStatistic(id)))
        run(id);
  }
  for (NodeId result : joint.results)
    dataflow.results.push_back(latest[result]);
  return dataflow.reordered(listNodes(
      findNeeded(dataflow, [](const Node &node) { return node.isResult; })));
}
