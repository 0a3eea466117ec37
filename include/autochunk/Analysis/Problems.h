//===- Problems.h - Library steps in the runtime's terms ------------------===//

#ifndef AUTOCHUNK_ANALYSIS_PROBLEMS_H
#define AUTOCHUNK_ANALYSIS_PROBLEMS_H

#include "Graph/Graph.h"
#include "autochunk/Analysis/Target.h"

#include <variant>

namespace autochunk {

rt::DType getDType(mlir::Type element);

using Problem =
    std::variant<rt::ConvProblem, rt::FilterGradientProblem, rt::MatmulProblem,
                 rt::AttentionProblem, rt::ScanProblem, rt::ArgsortProblem,
                 rt::ScatterProblem>;

/// Describes the tile `loops` of a step that is not a kernel, without strides.
Problem getProblem(mlir::Operation *step, const Rule &rule,
                   llvm::ArrayRef<Interval> loops, const Target &target);

/// Fills in the strides of `problem`, given those of each operand of `step`.
void setStrides(Problem &problem, mlir::Operation *step,
                llvm::ArrayRef<Shape> strides);

/// How many partial results of each of `outputs` reductions of `length`
/// elements a kernel may keep, so as to spread them over the device.
int64_t getReductionSplits(int64_t outputs, int64_t length);

} // namespace autochunk

#endif // AUTOCHUNK_ANALYSIS_PROBLEMS_H
