//===- Chain.h - A training step as a chain of stages ---------------------===//
//
// The forward pass is cut where little crosses, and whatever crosses a cut,
// such as a skip connection, is part of that stage's output. Each step of the
// backward pass joins the stage whose tensors it reads. An empty stage, for the
// caller's loss, ends the chain.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_PLANNING_CHAIN_H
#define AUTOCHUNK_PLANNING_CHAIN_H

#include "autochunk/Planning/Dataflow.h"
#include "autochunk/Planning/Rotor.h"

namespace autochunk {

class Chain {
public:
  /// Cuts `joint` into at most `mostStages`, where at most `widestCut` bytes
  /// cross.
  Chain(const Dataflow &joint, size_t mostStages, int64_t widestCut);

  size_t size() const { return stages.size(); }
  std::vector<ChainStage> measure() const;

  /// The schedule that runs each stage once.
  ChainSchedule keepEverything() const;
  /// The steps that `schedule` runs, less those whose results nothing reads. If
  /// it `keepsDearest`, the tensors that take longest for their size run once.
  Dataflow apply(const ChainSchedule &schedule,
                 bool keepsDearest = false) const;

private:
  struct Stage {
    std::vector<NodeId> forward, backward;
  };

  Dataflow extractForward() const;
  void placeBackward();
  bool isStatistic(NodeId id) const;
  std::vector<bool> findDearest() const;

  const Dataflow &joint;
  /// Whether each node is given, or needed for a result that is no gradient.
  std::vector<bool> isForward;
  std::vector<Stage> stages;
};

} // namespace autochunk

#endif // AUTOCHUNK_PLANNING_CHAIN_H
