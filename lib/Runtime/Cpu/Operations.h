//===- Operations.h - The library calls on the CPU ------------------------===//
//
// Problems.h says what each computes.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CPU_OPERATIONS_H
#define AUTOCHUNK_LIB_RUNTIME_CPU_OPERATIONS_H

#include "Runtime/Backend/ConvParts.h"
#include "autochunk/Runtime/Problems.h"

#include <memory>

namespace autochunk::rt::cpu {

/// A convolution by one of oneDNN's direct kernels. Threads may share one.
class DirectConv {
public:
  /// Null if no fast kernel solves `problem`.
  static std::unique_ptr<DirectConv> create(const ConvProblem &problem);
  virtual ~DirectConv() = default;
  virtual void run(const ConvOperands &operands) const = 0;
};

/// Any convolution, as products of the filter with gathered patches.
void convByPatches(const ConvProblem &problem, const ConvOperands &operands);

/// A convolution with as many groups as input and output channels.
void convDepthwise(const ConvProblem &problem, const ConvOperands &operands);

void normalize(const Strip &strip);
/// Those of the output, which has been written.
void findMoments(const NormedConvProblem &problem,
                 const NormedConvOperands &operands);

void filterGradient(const FilterGradientProblem &problem,
                    const FilterGradientOperands &operands);
void matmul(const MatmulProblem &problem, const MatmulOperands &operands);
void matmul(const GatedMatmulProblem &problem,
            const GatedMatmulOperands &operands);
void attention(const AttentionProblem &problem,
               const AttentionOperands &operands);
void routedMatmul(const RoutedProblem &problem, const RoutedOperands &operands,
                  Workspace workspace);
void decode(const DecodeProblem &problem, const DecodeOperands &operands);
void attentionGradient(const AttentionGradientProblem &problem,
                       const AttentionGradientOperands &operands,
                       Workspace workspace);
void scan(const ScanProblem &problem, const void *input, void *output);
void argsort(const ArgsortProblem &problem, const void *input, void *output,
             Workspace workspace);
void fft(const FftProblem &problem, const LineOperands &operands,
         Workspace workspace);
void scatter(const ScatterProblem &problem, const ScatterOperands &operands);

} // namespace autochunk::rt::cpu

#endif // AUTOCHUNK_LIB_RUNTIME_CPU_OPERATIONS_H
