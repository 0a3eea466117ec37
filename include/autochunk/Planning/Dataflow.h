//===- Dataflow.h - A fused program, as the planner sees it ---------------===//

#ifndef AUTOCHUNK_PLANNING_DATAFLOW_H
#define AUTOCHUNK_PLANNING_DATAFLOW_H

#include "autochunk/Planning/Rule.h"
#include "llvm/ADT/STLExtras.h"

#include <functional>
#include <vector>

namespace autochunk {

struct StepCost {
  /// It is smooth in the step's sizes, as the search needs.
  double seconds = 0;
  double flops = 0;
  int64_t workspaceBytes = 0;
  /// What that leaves out: how much longer or shorter its blocks take as whole
  /// waves, and what it would gain if all its tensors lay in the cache.
  double waveSeconds = 0, cacheSeconds = 0;

  bool operator==(const StepCost &) const = default;
};

/// What makes one tensor: a step, or an input or a weight of the program; or a
/// move, which is the same tensor on the other side of the link. Whatever reads
/// a tensor on the host first uploads the part that it needs.
struct Producer {
  enum class Kind : uint8_t { Input, Weight, Step, Move };
  struct Operand {
    /// The result may take this operand's place, element for element.
    bool canOverwrite = false;
    /// A slice of it that is not contiguous must be copied first.
    bool needsPacked = false;

    bool operator==(const Operand &) const = default;
  };

  Kind kind = Kind::Step;
  /// Producers of one class differ in nothing that the planner can see.
  unsigned classId = 0;
  Shape shape;
  /// Tensors of one element type share this number.
  unsigned elementId = 0;
  /// The bytes of an element, and of one of a partial result.
  int64_t width = 0, partialWidth = 0;
  /// Whether it depends on no input.
  bool isConstant = false;
  /// Whether it makes or brings a gradient, whose memory is the caller's.
  bool isGradient = false;
  /// Whether it can write its result into a slice that is not contiguous.
  bool writesStrided = false;
  /// Whether it is the statistics of rows, which its one reader can find in
  /// passing if the two run in one loop.
  bool runsInReader = false;
  /// Whether the tensor lies on the host, and if so whether in the host's
  /// arena.
  bool isOnHost = false, isSpill = false;

  /// The reads go through any views, to the operands' own producers.
  Rule rule;
  llvm::SmallVector<Operand, 4> operands;
  std::function<StepCost(llvm::ArrayRef<Interval> loops)> getCost;
  /// Its time includes sending the weights that it reads, once.
  StepCost wholeCost;

  int64_t getBytes() const { return llvm::product_of(shape) * width; }
  bool isMove() const { return kind == Kind::Move; }
  /// What it uploads, if it runs whole, of the `operand` of this `number`.
  int64_t getUploadBytes(size_t number, const Producer &operand) const;
};

using NodeId = unsigned;

/// One run of a producer. A tensor that is computed twice has two.
struct Node {
  const Producer *producer;
  llvm::SmallVector<NodeId, 4> operands;
  /// Whether it must outlast the last node.
  bool isResult = false;
  /// Whether it is there before the first step runs.
  bool isGiven = false;
  /// Whether it runs in a training step's backward pass.
  bool isBackward = false;

  const Producer *operator->() const { return producer; }
  /// What it counts for against the limit.
  int64_t getCountedBytes() const {
    return producer->kind >= Producer::Kind::Step && !producer->isGradient &&
                   !producer->isOnHost
               ? producer->getBytes()
               : 0;
  }
  /// What it counts for against the host's limit.
  int64_t getSpilledBytes() const {
    return producer->isSpill ? producer->getBytes() : 0;
  }
};

class Transport;

/// Nodes in the order in which they run. The given ones come first.
struct Dataflow {
  std::vector<Node> nodes;
  /// The node of each of the program's results, and then of each assertion.
  std::vector<NodeId> results;
  Transport *transport = nullptr;
  /// What counts from start to end, beside the nodes.
  int64_t heldBytes = 0;

  const Node &operator[](NodeId id) const { return nodes[id]; }
  NodeId size() const { return nodes.size(); }
  NodeId getFirstStep() const;
  /// The first node of the backward pass, or size() if there is none.
  NodeId getTurn() const;

  /// The last reader of each node: itself if it has none, and size() for a
  /// result.
  std::vector<NodeId> getLastUses() const;
  /// The bytes alive just before each node runs, and after the last.
  std::vector<int64_t> getBytesAtCuts() const;
  std::vector<int64_t> getSpilledBytesAtCuts() const;
  /// The bytes alive while each node runs unchunked.
  std::vector<int64_t> getBytesAtSteps() const;
  /// The bytes that a node uploads if it runs unchunked.
  int64_t getUploadBytes(NodeId id) const;
  /// The time of a node that runs unchunked, with all that crosses the link.
  double getSeconds(NodeId id) const;
  double getSeconds() const;

  /// The same program with only the nodes of `order`, in that order.
  Dataflow reordered(llvm::ArrayRef<NodeId> order) const;
};

/// Whether `node` may write its result over `operand`, were that dead.
bool canOverwrite(const Node &node, NodeId operand);

} // namespace autochunk

#endif // AUTOCHUNK_PLANNING_DATAFLOW_H
