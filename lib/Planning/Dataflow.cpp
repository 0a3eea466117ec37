#include "autochunk/Planning/Dataflow.h"

#include <numeric>

using namespace autochunk;

NodeId Dataflow::getFirstStep() const {
  return llvm::partition_point(nodes, std::mem_fn(&Node::isGiven)) -
         nodes.begin();
}

NodeId Dataflow::getTurn() const {
  return llvm::count_if(nodes,
                        [](const Node &node) { return !node.isBackward; });
}

std::vector<NodeId> Dataflow::getLastUses() const {
  std::vector<NodeId> lastUses(size());
  for (NodeId id = 0; id < size(); ++id) {
    lastUses[id] = nodes[id].isResult ? size() : id;
    for (NodeId operand : nodes[id].operands)
      lastUses[operand] = std::max(lastUses[operand], id);
  }
  return lastUses;
}

std::vector<int64_t> Dataflow::getBytesAtCuts() const {
  std::vector<int64_t> bytes(size() + 2, 0);
  bytes.front() = heldBytes;
  for (auto [id, node, lastUse] : llvm::enumerate(nodes, getLastUses())) {
    bytes[id + 1] += node.getCountedBytes();
    bytes[lastUse + 1] -= node.getCountedBytes();
  }
  std::partial_sum(bytes.begin(), bytes.end(), bytes.begin());
  bytes.pop_back();
  return bytes;
}

bool autochunk::canOverwrite(const Node &node, NodeId operand) {
  return llvm::all_of_zip(node.operands, node->operands,
                          [&](NodeId read, Producer::Operand traits) {
                            return read != operand || traits.canOverwrite;
                          });
}

std::vector<int64_t> Dataflow::getBytesAtSteps() const {
  std::vector<NodeId> lastUses = getLastUses();
  std::vector<int64_t> bytes = getBytesAtCuts();
  bytes.pop_back();
  for (NodeId id = getFirstStep(); id < size(); ++id) {
    const Node &node = nodes[id];
    bool isInPlace = llvm::any_of(node.operands, [&](NodeId operand) {
      return lastUses[operand] == id && canOverwrite(node, operand) &&
             nodes[operand].getCountedBytes() == node->getBytes();
    });
    bytes[id] += (isInPlace ? 0 : node.getCountedBytes()) +
                 node->wholeCost.workspaceBytes;
  }
  return bytes;
}

double Dataflow::getSeconds() const {
  double seconds = 0;
  for (const Node &node : nodes)
    seconds += node->wholeCost.seconds;
  return seconds;
}

Dataflow Dataflow::reordered(llvm::ArrayRef<NodeId> order) const {
  Dataflow result{{}, results, getCopySeconds, heldBytes};
  std::vector<NodeId> renamed(size());
  for (NodeId id : order) {
    renamed[id] = result.size();
    for (NodeId &operand : result.nodes.emplace_back(nodes[id]).operands)
      operand = renamed[operand];
  }
  for (NodeId &id : result.results)
    id = renamed[id];
  return result;
}
