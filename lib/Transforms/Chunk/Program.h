//===- Program.h - A fused function and its dataflow ----------------------===//

#ifndef AUTOCHUNK_TRANSFORMS_CHUNK_PROGRAM_H
#define AUTOCHUNK_TRANSFORMS_CHUNK_PROGRAM_H

#include "Graph/Graph.h"
#include "autochunk/Analysis/Target.h"
#include "autochunk/Planning/Search.h"

#include <deque>

namespace autochunk {

/// Describes the body of a fused function without loops to the planner, and
/// leads back from the planner's nodes to the IR.
class Program {
public:
  /// The views between a use and the buffer behind it, the use's own first.
  using Views = llvm::SmallVector<mlir::Operation *, 2>;

  /// If it `keepsWeights`, those that could be kept count as on the device.
  Program(mlir::Block &body, const Target &target, bool keepsWeights);
  Program(const Program &) = delete;

  mlir::Block &getBody() const { return body; }
  const Dataflow &getDataflow() const { return dataflow; }
  /// For a move, the value that it moves.
  mlir::Value getValue(const Dataflow &flow, NodeId id) const {
    return flow[id]->isMove() ? getValue(flow, flow[id].operands.front())
                              : values.at(flow[id].producer);
  }
  /// The rule of a step or a view, in terms of its own operands.
  const Rule &getRule(mlir::Operation *op) const { return rules.at(op); }

  static Views getViews(mlir::Value use);

private:
  NodeId getSource(mlir::Value use) const {
    return nodes.at(graph::skipViews(use));
  }
  void add(mlir::Value value, Producer producer,
           llvm::ArrayRef<NodeId> operands);
  void addStep(graph::StepOpInterface step);
  bool needsPacked(mlir::OpOperand &use) const;

  mlir::Block &body;
  Target target;
  Transport transport;
  Dataflow dataflow;
  std::deque<Producer> producers;
  llvm::DenseMap<const Producer *, mlir::Value> values;
  llvm::DenseMap<mlir::Value, NodeId> nodes;
  llvm::DenseMap<mlir::Operation *, Rule> rules;
  /// The stored values that are returned on the device as gradients.
  llvm::DenseSet<mlir::Value> gradients;
  /// Those that are returned on the host, and then the nodes of their moves.
  llvm::DenseMap<mlir::Value, Transport::Goal> goals;
  llvm::DenseMap<mlir::Value, NodeId> sent;
  /// The nodes that depend on a gradient.
  llvm::DenseSet<NodeId> late;
  /// One producer of each class, by the type of its tensor.
  llvm::DenseMap<mlir::Type, llvm::SmallVector<const Producer *>> classes;
};

/// Fills the empty `body` with the program as `plan` runs it.
void buildLoops(const Program &program, const Plan &plan, mlir::Block &body);

struct Report;
/// Adds the plan's regions and recomputations to `report`.
void explain(const Program &program, const Plan &plan, Report &report);
/// Names what takes the most at the plan's peak, and says why it is not split.
std::string explainObstacle(const Program &program, const Plan &plan);

} // namespace autochunk

#endif // AUTOCHUNK_TRANSFORMS_CHUNK_PROGRAM_H
