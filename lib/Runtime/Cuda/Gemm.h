//===- Gemm.h - One call of cuBLASLt --------------------------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CUDA_GEMM_H
#define AUTOCHUNK_LIB_RUNTIME_CUDA_GEMM_H

#include "Solver.h"

#include <cublasLt.h>

namespace autochunk::rt::cuda {

void check(cublasStatus_t status, std::string_view action);

/// A MatmulProblem with one batch dimension, and any pitch for its output.
struct Gemm {
  struct Layout {
    /// The elements from one row to the next, or one column if `columnMajor`.
    int64_t pitch;
    int64_t batchStride = 0;
    bool columnMajor = false;

    int64_t rowStride() const { return columnMajor ? 1 : pitch; }
    int64_t columnStride() const { return columnMajor ? pitch : 1; }
  };

  DType type, outputType;
  int64_t batch, m, n, k;
  /// The output is row-major, and so is the residual.
  Layout lhs, rhs, output;
  Activator activator;
  bool allowTF32;
  /// Unless it is 0, there is no bias, and each operand is an array on the
  /// device that points to its matrices. They are aligned to this many bytes.
  int64_t listedAlignment = 0;
  /// Unless it is 0, the residual differs from the output in this.
  int64_t residualPitch = 0;

  Layout getResidual() const {
    return {residualPitch ? residualPitch : output.pitch, output.batchStride};
  }
};

/// The bias and the residual count unless they are null.
void gemm(Solver &, const Gemm &, const MatmulOperands &, Workspace);

/// For a packed output. `unfused` is a plan that always
/// works.
void gatedGemm(Solver &, const Gemm &, Gate, const GatedMatmulOperands &,
               Workspace, const Plan<GatedMatmulOperands> &unfused);

} // namespace autochunk::rt::cuda

#endif // AUTOCHUNK_LIB_RUNTIME_CUDA_GEMM_H
