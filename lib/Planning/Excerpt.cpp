#include "Excerpt.h"

#include "llvm/ADT/DenseMap.h"

using namespace autochunk;
using llvm::ArrayRef;

Excerpt::Excerpt(const Dataflow &whole, ArrayRef<NodeId> steps,
                 llvm::function_ref<bool(NodeId)> outlasts)
    : dataflow{{}, {}, whole.transport} {
  llvm::SmallDenseMap<NodeId, NodeId, 64> given;
  for (NodeId step : steps)
    for (NodeId operand : whole[step].operands)
      if (!findSorted(steps, operand) &&
          given.try_emplace(operand, given.size()).second)
        origins.push_back(operand);

  dataflow.nodes.reserve(origins.size() + steps.size());
  for (NodeId id : origins)
    dataflow.nodes.push_back(
        {whole[id].producer, {}, outlasts(id), /*isGiven=*/true});
  for (NodeId step : steps) {
    Node &node = dataflow.nodes.emplace_back(whole[step]);
    node.isResult = outlasts(step);
    for (NodeId &operand : node.operands) {
      std::optional<size_t> position = findSorted(steps, operand);
      operand = position ? given.size() + *position : given.at(operand);
    }
  }
  llvm::append_range(origins, steps);
}

Signature Excerpt::getSignature() const {
  Signature signature = {static_cast<int32_t>(dataflow.size())};
  for (const Node &node : dataflow.nodes) {
    signature.push_back(static_cast<int32_t>(
        node->classId << 2 | node.isResult << 1 | node.isGiven));
    llvm::append_range(signature, node.operands);
  }
  return signature;
}

Sweep Excerpt::lift(Sweep sweep) const {
  for (NodeId &member : sweep.members)
    member = origins[member];
  for (SweepTarget &target : sweep.targets) {
    target.node = origins[target.node];
    if (target.overwrites)
      target.overwrites = origins[*target.overwrites];
  }
  return sweep;
}
