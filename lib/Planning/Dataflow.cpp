#include "autochunk/Planning/Dataflow.h"

#include "autochunk/Planning/Transport.h"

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

static std::vector<int64_t> sumAtCuts(const Dataflow &dataflow, int64_t base,
                                      int64_t (Node::*getBytes)() const) {
  std::vector<int64_t> bytes(dataflow.size() + 2, 0);
  bytes.front() = base;
  for (auto [id, node, lastUse] :
       llvm::enumerate(dataflow.nodes, dataflow.getLastUses())) {
    bytes[id + 1] += (node.*getBytes)();
    bytes[lastUse + 1] -= (node.*getBytes)();
  }
  std::partial_sum(bytes.begin(), bytes.end(), bytes.begin());
  bytes.pop_back();
  return bytes;
}

std::vector<int64_t> Dataflow::getBytesAtCuts() const {
  return sumAtCuts(*this, heldBytes, &Node::getCountedBytes);
}

std::vector<int64_t> Dataflow::getSpilledBytesAtCuts() const {
  return sumAtCuts(*this, 0, &Node::getSpilledBytes);
}

int64_t Producer::getUploadBytes(size_t number, const Producer &operand) const {
  if (!operand.isOnHost || operand.getBytes() == 0)
    return 0;
  return volume(rule.needed(number, rule.wholeLoops())) * operand.width;
}

int64_t Dataflow::getUploadBytes(NodeId id) const {
  int64_t bytes = 0;
  for (auto [number, operand] : llvm::enumerate(nodes[id].operands))
    bytes += nodes[id]->getUploadBytes(number, *nodes[operand].producer);
  return bytes;
}

double Dataflow::getSeconds(NodeId id) const {
  const Node &node = nodes[id];
  double seconds = node->wholeCost.seconds;
  for (auto [number, operand] : llvm::enumerate(node.operands))
    if (int64_t bytes = node->getUploadBytes(number, *nodes[operand].producer);
        bytes > 0 && nodes[operand]->kind != Producer::Kind::Weight)
      seconds += transport->link.upload(bytes).uploadSeconds;
  if (node->isMove() && node->isOnHost)
    seconds += transport->link.download(node->getBytes()).downloadSeconds;
  return seconds;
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
                 node->wholeCost.workspaceBytes +
                 (node->isMove() ? 0 : getUploadBytes(id));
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
  Dataflow result{{}, results, transport, heldBytes};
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
