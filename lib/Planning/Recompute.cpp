//===- Recompute.cpp - Dropping a long-lived tensor, such as a skip -------===//

#include "autochunk/Planning/Search.h"
#include "autochunk/Planning/Transport.h"

#include "llvm/ADT/DenseMap.h"
#include "llvm/ADT/Sequence.h"
#include "llvm/ADT/SetVector.h"

#include <cmath>

using namespace autochunk;
using llvm::ArrayRef;
using llvm::SmallVector;

namespace {
/// Runs `steps` again just before the node `at`, to make the last of them anew.
struct Recomputation {
  SmallVector<NodeId> steps;
  NodeId at = 0;
  double score = 0;
};
} // namespace

/// The steps that make `tensor` from what is alive at `at` in any case, or is
/// small enough to keep until then. Empty if there are too many.
static SmallVector<NodeId> findSteps(const Dataflow &dataflow,
                                     ArrayRef<NodeId> lastUses, NodeId tensor,
                                     NodeId at) {
  constexpr size_t kMostSteps = 40;
  constexpr int64_t kKeptShare = 32;
  llvm::SmallSetVector<NodeId, 16> steps;
  steps.insert(tensor);
  for (size_t i = 0; i < steps.size(); ++i) {
    for (NodeId operand : dataflow[steps[i]].operands)
      if (lastUses[operand] < at &&
          dataflow[operand].getCountedBytes() * kKeptShare >
              dataflow[tensor]->getBytes())
        steps.insert(operand);
    if (steps.size() > kMostSteps)
      return {};
  }
  SmallVector<NodeId> sorted(steps.getArrayRef());
  llvm::sort(sorted);
  return sorted;
}

static Dataflow apply(Dataflow dataflow, const Recomputation &recomputation) {
  NodeId size = dataflow.size();
  llvm::DenseMap<NodeId, NodeId> twins;
  for (NodeId step : recomputation.steps) {
    Node twin{dataflow[step].producer, dataflow[step].operands};
    for (NodeId &operand : twin.operands)
      operand = twins.lookup_or(operand, operand);
    twins[step] = dataflow.size();
    dataflow.nodes.push_back(twin);
  }
  NodeId tensor = recomputation.steps.back();
  for (NodeId id = recomputation.at; id < size; ++id)
    llvm::replace(dataflow.nodes[id].operands, tensor, twins[tensor]);

  std::vector<NodeId> order;
  llvm::append_range(order, llvm::seq(recomputation.at));
  llvm::append_range(order, llvm::seq(size, dataflow.size()));
  llvm::append_range(order, llvm::seq(recomputation.at, size));
  return dataflow.reordered(order);
}

/// Drops the tensor that is cheapest to compute again, for the memory that it
/// holds between two distant uses.
static std::optional<Dataflow>
recomputeOneTensor(const Dataflow &dataflow,
                   std::optional<int64_t> spillsAbove) {
  constexpr NodeId kLeastGap = 6;
  constexpr int64_t kLeastShareOfPeak = 64;
  std::vector<NodeId> lastUses = dataflow.getLastUses();
  std::vector<int64_t> live = dataflow.getBytesAtCuts();
  int64_t peak = std::max<int64_t>(*llvm::max_element(live), 1);
  // A gap is worth most where memory is high.
  std::vector<double> pressureBefore = {0};
  for (int64_t bytes : live)
    pressureBefore.push_back(pressureBefore.back() +
                             static_cast<double>(bytes) /
                                 static_cast<double>(peak));

  Recomputation best;
  // Zero until a tensor has a reader, as no step is the first node and reads.
  std::vector<NodeId> previousUses(dataflow.size(), 0);
  for (NodeId id = dataflow.getFirstStep(); id < dataflow.size(); ++id)
    for (NodeId tensor : dataflow[id].operands) {
      NodeId previous = std::exchange(previousUses[tensor], id);
      int64_t bytes = dataflow[tensor].getCountedBytes();
      if (previous == 0 || id - previous < kLeastGap ||
          dataflow[tensor].isResult ||
          bytes <= spillsAbove.value_or((peak - 1) / kLeastShareOfPeak))
        continue;
      Recomputation candidate{findSteps(dataflow, lastUses, tensor, id), id};
      double seconds = 0;
      for (NodeId step : candidate.steps)
        seconds += dataflow.getSeconds(step);
      // Half of a spill's way there and back hides behind other work.
      if (candidate.steps.empty() ||
          (spillsAbove &&
           seconds > dataflow.transport->link.upload(bytes).uploadSeconds))
        continue;
      double pressure = pressureBefore[id] - pressureBefore[previous + 1];
      candidate.score =
          static_cast<double>(bytes) * pressure / std::sqrt(seconds);
      if (candidate.score > best.score)
        best = std::move(candidate);
    }
  if (best.steps.empty())
    return std::nullopt;
  return apply(dataflow, best);
}

std::optional<Dataflow>
autochunk::recomputeMore(const Dataflow &dataflow, int64_t tensors,
                         std::optional<int64_t> spillsAbove) {
  std::optional<Dataflow> result;
  for (int64_t i = 0; i < tensors; ++i) {
    std::optional<Dataflow> next =
        recomputeOneTensor(result ? *result : dataflow, spillsAbove);
    if (!next)
      break;
    result = std::move(next);
  }
  return result;
}
