//===- CostModel.h - What a step, or a tile of it, costs ------------------===//

#ifndef AUTOCHUNK_ANALYSIS_COSTMODEL_H
#define AUTOCHUNK_ANALYSIS_COSTMODEL_H

#include "Graph/Graph.h"
#include "autochunk/Analysis/Target.h"
#include "autochunk/Planning/Dataflow.h"

namespace autochunk {

/// Prices any tile of one step without building it. Time is a roofline on the
/// target's machine, plus the launch and a partly filled last wave.
class CostModel {
public:
  CostModel(mlir::Operation *step, const Target &target);

  StepCost getCost(llvm::ArrayRef<Interval> loops) const;
  /// The cost of the op as it stands.
  StepCost getCost() const { return getCost(rule.wholeLoops()); }

  /// The workspace of a step as it stands, found with less work than its cost.
  static int64_t getWorkspaceBytes(mlir::Operation *step, const Target &target);
  static double getCopySeconds(int64_t bytes, const Target &target);

private:
  mlir::Operation *step;
  Target target;
  Rule rule;
  double effort = 0;
};

/// How many partial results of each of `outputs` reductions of `length`
/// elements a kernel may keep, so as to spread them over the device.
int64_t getReductionSplits(int64_t outputs, int64_t length);

} // namespace autochunk

#endif // AUTOCHUNK_ANALYSIS_COSTMODEL_H
