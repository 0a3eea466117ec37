//===- Matmul.h - A batch of products of matrices -------------------------===//

#ifndef AUTOCHUNK_RUNTIME_LIBRARY_MATMUL_H
#define AUTOCHUNK_RUNTIME_LIBRARY_MATMUL_H

#include "autochunk/Runtime/Library/Common.h"

namespace autochunk::rt {

struct MatmulOperands {
  const void *lhs, *rhs, *bias, *residual;
  void *output;
  static constexpr size_t kResults = 1;
};

/// How the matrices of a batch lie in a larger tensor.
struct Spacing {
  /// The elements from one row to the next, and the rows between two matrices.
  int64_t pitch, gap;

  AUTOCHUNK_FIELDS(pitch, gap)
};

/// output = activation(lhs * rhs + bias + residual), on floats, for each index
/// of up to four batch dimensions.
///
/// An operand's strides are those of [batch..., row, column], with zero for a
/// broadcast batch dimension. One of a matrix's two strides is 1 and the other
/// at least the length of that unit-stride dimension. The bias is a packed row.
/// The output and the residual are packed [batch..., m, n] of `outputType`, and
/// may be one buffer.
struct MatmulProblem {
  DType type;
  /// Equal to `type`, or F32 for half operands without bias or activation.
  DType outputType;
  int32_t batchRank;
  int64_t batch[4];
  int64_t m, n, k;
  int64_t lhsStrides[6], rhsStrides[6];
  bool hasBias, hasResidual;
  Activation activation;
  bool allowTF32;
  std::optional<double> slope;
  /// Of an output that is not packed. Then there is no residual, and no gate.
  std::optional<Spacing> spacing;

  constexpr Activator getActivator() const {
    return {activation, slope.value_or(0)};
  }
  constexpr Spacing getSpacing() const {
    return spacing.value_or(Spacing{n, 0});
  }

  AUTOCHUNK_FIELDS(type, outputType, batchRank, batch, m, n, k, lhsStrides,
                   rhsStrides, hasBias, hasResidual, activation, allowTF32,
                   slope, spacing)
  static constexpr std::string_view kName = "matmul";
  using Operands = MatmulOperands;
};

constexpr Arithmetic getArithmetic(const MatmulProblem &p) {
  return {1,          product(p.batch, p.batchRank) * p.m, p.n, p.k, p.type,
          p.allowTF32};
}

namespace cuda {

/// Whether a product is large, and its output's rows too ragged for tensor
/// cores, so that it pays to compute aligned tiles in the workspace.
constexpr bool isWorthStaging(const MatmulProblem &p) {
  return p.type != DType::F64 && p.m >= 256 && p.n >= 1024 && p.k >= 128 &&
         p.n * byteWidth(p.outputType) % kVectorBytes != 0;
}

constexpr int64_t workspaceBytes(const MatmulProblem &p) {
  int64_t output = p.m * p.n * byteWidth(p.outputType);
  if (isWorthStaging(p))
    return std::clamp(roundUp(output / 8, 256), kMiB, 16 * kMiB);
  for (int i = 0; i < p.batchRank; ++i)
    output *= p.batch[i];
  return engineBytes(output + p.m * p.k * byteWidth(p.type));
}

} // namespace cuda

constexpr int64_t workspaceBytes(const MatmulProblem &p, Device device) {
  return device == Device::Cuda ? cuda::workspaceBytes(p) : 0;
}

struct GatedMatmulOperands {
  const void *lhs, *rhs, *bias, *residual, *gate;
  void *output;
  static constexpr size_t kResults = 1;

  MatmulOperands getUngated() const {
    return {lhs, rhs, bias, residual, output};
  }
};

/// A packed matrix that multiplies a product's result, element by element.
struct Gate {
  /// That of the result, or F32 beside a half type.
  DType type;
  /// How many neighbouring rows of the result share each of its own.
  int64_t repeats;

  AUTOCHUNK_FIELDS(type, repeats)
};

/// output = activation(lhs * rhs + bias) * gate + residual, where the output is
/// a buffer of its own.
struct GatedMatmulProblem {
  MatmulProblem product;
  Gate gate;

  AUTOCHUNK_FIELDS(product, gate)
  static constexpr std::string_view kName = "gatedMatmul";
  using Operands = GatedMatmulOperands;
};

constexpr Arithmetic getArithmetic(const GatedMatmulProblem &p) {
  return getArithmetic(p.product);
}

constexpr int64_t workspaceBytes(const GatedMatmulProblem &p, Device device) {
  return workspaceBytes(p.product, device);
}

} // namespace autochunk::rt

#endif // AUTOCHUNK_RUNTIME_LIBRARY_MATMUL_H
