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
using llvm::MutableArrayRef;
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

/// Takes the longest gaps first, as Belady would, until at most `mostIdle`
/// bytes lie idle anywhere.
static std::vector<Gap> chooseGaps(const Dataflow &dataflow,
                                   std::vector<Gap> gaps, int64_t mostIdle) {
  std::vector<int64_t> idle(dataflow.size());
  auto during = [&](Gap gap) {
    return MutableArrayRef(idle).slice(gap.begin, gap.reader - gap.begin);
  };
  auto count = [&](Gap gap, int64_t sign) {
    int64_t bytes = dataflow[gap.tensor]->getBytes();
    for (int64_t &total : during(gap))
      total += sign * bytes;
  };
  for (Gap gap : gaps)
    count(gap, 1);
  std::ranges::stable_sort(gaps, std::greater(),
                           [](Gap gap) { return gap.reader - gap.begin; });
  std::vector<Gap> chosen;
  for (Gap gap : gaps)
    if (*llvm::max_element(during(gap)) > mostIdle)
      count(chosen.emplace_back(gap), -1);
  return chosen;
}

std::optional<Dataflow> autochunk::spillAbove(const Dataflow &dataflow,
                                              int64_t level, bool maySpill) {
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
  for (Gap gap : chooseGaps(dataflow, std::move(gaps), level / 2)) {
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
