//===- Reorder.cpp - An order of steps with a low peak --------------------===//
//
// Finding the best order is NP-hard. This tries the model's own order and a
// depth-first one, moves single steps where that frees memory sooner, and keeps
// the order with the lower peak.
//
//===----------------------------------------------------------------------===//

#include "autochunk/Planning/Search.h"

#include "llvm/ADT/Sequence.h"
#include "llvm/ADT/SetVector.h"

using namespace autochunk;
using llvm::SmallVector;

/// Computes the hungriest operand first, as Sethi and Ullman do for registers.
static Dataflow orderDepthFirst(const Dataflow &dataflow) {
  std::vector<int64_t> hunger(dataflow.size(), 0);
  std::vector<SmallVector<NodeId, 4>> pending(dataflow.size());
  for (NodeId id = dataflow.getFirstStep(); id < dataflow.size(); ++id) {
    pending[id] = dataflow[id].operands;
    llvm::stable_sort(pending[id], [&](NodeId a, NodeId b) {
      return hunger[a] - dataflow[a].getCountedBytes() <
             hunger[b] - dataflow[b].getCountedBytes();
    });
    int64_t held = 0;
    for (NodeId operand : llvm::reverse(pending[id])) {
      hunger[id] = std::max(hunger[id], held + hunger[operand]);
      held += dataflow[operand].getCountedBytes();
    }
    hunger[id] = std::max(hunger[id], held + dataflow[id].getCountedBytes());
  }

  llvm::SetVector<NodeId> order;
  order.insert_range(llvm::seq(dataflow.getFirstStep()));
  std::vector<NodeId> stack(dataflow.results.rbegin(), dataflow.results.rend());
  while (!stack.empty()) {
    if (pending[stack.back()].empty()) {
      order.insert(stack.back());
      stack.pop_back();
    } else {
      stack.push_back(pending[stack.back()].pop_back_val());
    }
  }
  return dataflow.reordered(order.getArrayRef());
}

namespace {
class Mover {
public:
  explicit Mover(const Dataflow &dataflow);

  Dataflow run();

private:
  /// The bytes of the operands of `id` that nothing else reads at `position` or
  /// after it.
  int64_t getBytesFreed(NodeId id, NodeId position) const;
  void move(NodeId id, NodeId position);

  const Dataflow &dataflow;
  std::vector<SmallVector<NodeId, 2>> readers;
  std::vector<NodeId> order, positions;
};
} // namespace

Mover::Mover(const Dataflow &dataflow)
    : dataflow(dataflow), readers(dataflow.size()) {
  for (NodeId id = 0; id < dataflow.size(); ++id) {
    order.push_back(id);
    for (NodeId operand : dataflow[id].operands)
      readers[operand].push_back(id);
  }
  positions = order;
}

int64_t Mover::getBytesFreed(NodeId id, NodeId position) const {
  int64_t bytes = 0;
  for (NodeId operand :
       llvm::SmallSetVector<NodeId, 4>(llvm::from_range, dataflow[id].operands))
    if (!dataflow[operand].isResult &&
        llvm::all_of(readers[operand], [&](NodeId reader) {
          return reader == id || positions[reader] < position;
        }))
      bytes += dataflow[operand].getCountedBytes();
  return bytes;
}

void Mover::move(NodeId id, NodeId position) {
  for (NodeId at = positions[id]; at != position;) {
    NodeId next = at < position ? at + 1 : at - 1;
    positions[order[at] = order[next]] = at;
    at = next;
  }
  positions[order[position] = id] = position;
}

Dataflow Mover::run() {
  // Statistics go beside their tensor's producer, to be taken in the same loop.
  constexpr int64_t kSummaryShare = 8;
  NodeId first = dataflow.getFirstStep();
  for (NodeId id = first; id < dataflow.size(); ++id) {
    NodeId ready = first;
    int64_t largest = 0;
    for (NodeId operand : dataflow[id].operands) {
      ready = std::max(ready, positions[operand] + 1);
      largest = std::max(largest, dataflow[operand].getCountedBytes());
    }
    int64_t bytes = dataflow[id].getCountedBytes();
    if (bytes * kSummaryShare <= largest || bytes < getBytesFreed(id, ready))
      move(id, ready);
  }

  // A step that frees no more than it makes waits until it is needed.
  for (NodeId id = dataflow.size(); id-- > first;) {
    NodeId needed = dataflow.size();
    for (NodeId reader : readers[id])
      needed = std::min(needed, positions[reader]);
    int64_t largest = 0;
    for (NodeId operand : dataflow[id].operands)
      largest = std::max(largest, dataflow[operand].getCountedBytes());
    int64_t bytes = dataflow[id].getCountedBytes();
    if (bytes * kSummaryShare > largest && bytes >= getBytesFreed(id, needed))
      move(id, needed - 1);
  }

  for (NodeId id = first; id < dataflow.size(); ++id)
    if (dataflow[id]->runsInReader && readers[id].size() == 1)
      move(id, positions[readers[id].front()] - 1);
  return dataflow.reordered(order);
}

Dataflow autochunk::reorderForMemory(const Dataflow &dataflow) {
  Dataflow own = Mover(dataflow).run();
  Dataflow depthFirst = orderDepthFirst(dataflow);
  depthFirst = Mover(depthFirst).run();
  auto peak = [](const Dataflow &candidate) {
    std::vector<int64_t> bytes = candidate.getBytesAtSteps();
    return bytes.empty() ? 0 : *llvm::max_element(bytes);
  };
  // The model's own order keeps its modules together, so it wins a near tie.
  return peak(depthFirst) < peak(own) - peak(own) / 32 ? depthFirst : own;
}
