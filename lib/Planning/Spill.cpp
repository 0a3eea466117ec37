//===- Spill.cpp - Choosing the tensors that lie on the host --------------===//
//
//   too large:   x -> a        x -> host -> a       each reader takes its
//   slices
//                `--> b                `--> b
//
//   idle:        x -> a        x -> a
//                `--> ... b    `--> host ... device -> b
//
// A move is only an offer. Within one sweep it hands its operand's tile on, and
// nothing crosses the link; the search decides which moves are stored.
//
//===----------------------------------------------------------------------===//

#include "autochunk/Planning/Search.h"
#include "autochunk/Planning/Transport.h"

#include "llvm/ADT/DenseSet.h"

using namespace autochunk;
using llvm::ArrayRef;
using llvm::SmallVector;
using Goal = Transport::Goal;

/// The distinct readers of each node, in order.
static std::vector<SmallVector<NodeId, 2>> findReaders(const Dataflow &flow) {
  std::vector<SmallVector<NodeId, 2>> readers(flow.size());
  for (NodeId id = 0; id < flow.size(); ++id)
    for (NodeId operand : flow[id].operands)
      if (readers[operand].empty() || readers[operand].back() != id)
        readers[operand].push_back(id);
  return readers;
}

namespace {
/// Copies a dataflow node by node, with moves in between.
struct Rewriter {
  explicit Rewriter(const Dataflow &from)
      : from(from), to{{}, {}, from.transport, from.heldBytes},
        latest(from.size()) {}

  NodeId add(Node node) {
    to.nodes.push_back(std::move(node));
    return to.size() - 1;
  }
  NodeId move(NodeId tensor, Goal goal) {
    return add({to.transport->getMove(*to[tensor].producer, goal), {tensor}});
  }
  void copy(NodeId id) {
    Node node = from[id];
    for (NodeId &operand : node.operands)
      operand = latest[operand];
    latest[id] = add(std::move(node));
  }
  Dataflow finish() {
    for (NodeId result : from.results)
      to.results.push_back(latest[result]);
    return std::move(to);
  }

  const Dataflow &from;
  Dataflow to;
  /// What the next reader of each node is to read.
  std::vector<NodeId> latest;
};

/// A stretch in which nothing touches a tensor, which `reader` ends.
struct Gap {
  NodeId tensor, begin, reader;
};
} // namespace

Dataflow autochunk::holdInputs(const Dataflow &dataflow) {
  std::vector<SmallVector<NodeId, 2>> readers = findReaders(dataflow);
  Rewriter rewriter(dataflow);
  for (NodeId id = 0; id < dataflow.size(); ++id) {
    for (NodeId operand : dataflow[id].operands)
      if (dataflow[operand]->kind == Producer::Kind::Input &&
          dataflow[operand]->isOnHost && readers[operand].size() > 1 &&
          rewriter.latest[operand] == operand)
        rewriter.latest[operand] = rewriter.move(operand, Goal::Device);
    rewriter.copy(id);
  }
  return rewriter.finish();
}

/// Belady's rule: wherever more than `mostIdle` bytes lie idle, the tensor that
/// is needed last goes. The small ones stay while that can be helped. In a loop
/// that was unrolled, this picks the same tensors in each trip.
static std::vector<Gap> chooseGaps(const Dataflow &dataflow,
                                   std::vector<Gap> gaps, int64_t mostIdle) {
  constexpr int64_t kSmallShare = 32;
  auto getBytes = [&](Gap gap) { return dataflow[gap.tensor]->getBytes(); };
  auto getRank = [&](Gap gap) {
    return std::pair(getBytes(gap) * kSmallShare > mostIdle, gap.reader);
  };
  std::ranges::stable_sort(gaps, {}, &Gap::begin);
  std::vector<Gap> open, chosen;
  for (Gap next : gaps) {
    llvm::erase_if(open, [&](Gap gap) { return gap.reader <= next.begin; });
    open.push_back(next);
    for (int64_t idle = llvm::sum_of(llvm::map_range(open, getBytes));
         idle > mostIdle; idle -= getBytes(chosen.back())) {
      auto last = std::ranges::max_element(open, {}, getRank);
      chosen.push_back(*last);
      open.erase(last);
    }
  }
  return chosen;
}

std::optional<Dataflow> autochunk::spillAbove(const Dataflow &dataflow,
                                              SpillLevels levels) {
  auto [level, mostIdle, maySpill] = levels;
  constexpr NodeId kLeastGap = 6;
  constexpr int64_t kTinyShare = 1024;
  std::vector<SmallVector<NodeId, 2>> readers = findReaders(dataflow);
  auto isMoveTo = [&](NodeId id, bool host) {
    return dataflow[id]->isMove() && dataflow[id]->isOnHost == host;
  };
  auto isOutput = [&](NodeId id) {
    return llvm::any_of(readers[id],
                        [&](NodeId reader) { return isMoveTo(reader, true); });
  };

  std::vector<bool> isLarge(dataflow.size()), leaves(dataflow.size());
  std::vector<Gap> gaps;
  for (NodeId id = dataflow.getFirstStep(); id < dataflow.size(); ++id) {
    int64_t bytes = dataflow[id].getCountedBytes();
    if (dataflow[id].isResult || bytes <= level / kTinyShare ||
        !(maySpill || isMoveTo(id, false) || isOutput(id)))
      continue;
    leaves[id] = isLarge[id] = bytes > level;
    NodeId previous = id;
    for (NodeId reader : readers[id]) {
      if (!isLarge[id] && reader - previous >= kLeastGap)
        gaps.push_back({id, previous + 1, reader});
      previous = reader;
    }
  }
  llvm::DenseSet<std::pair<NodeId, NodeId>> returns;
  for (Gap gap : chooseGaps(dataflow, std::move(gaps), mostIdle)) {
    leaves[gap.tensor] = true;
    returns.insert({gap.tensor, gap.reader});
  }
  if (!llvm::is_contained(leaves, true))
    return std::nullopt;

  Rewriter rewriter(dataflow);
  std::vector<std::optional<NodeId>> onHost(dataflow.size());
  auto noteOnHost = [&](NodeId tensor, NodeId copy) {
    onHost[tensor] = copy;
    if (isLarge[tensor])
      rewriter.latest[tensor] = copy;
  };
  for (NodeId id = 0; id < dataflow.size(); ++id) {
    ArrayRef<NodeId> operands = dataflow[id].operands;
    for (NodeId operand : operands)
      if (returns.erase({operand, id}) && onHost[operand])
        rewriter.latest[operand] =
            rewriter.move(*onHost[operand], Goal::Device);
    if (!isLarge[id] || !isMoveTo(id, false))
      rewriter.copy(id);

    if (isMoveTo(id, false))
      noteOnHost(id, rewriter.latest[operands.front()]);
    else if (isMoveTo(id, true))
      noteOnHost(operands.front(), rewriter.latest[id]);
    else if (leaves[id] && !isOutput(id))
      noteOnHost(id, rewriter.move(rewriter.latest[id], Goal::Spill));
  }
  return rewriter.finish();
}
