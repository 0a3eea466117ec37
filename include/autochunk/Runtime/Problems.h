//===- Problems.h - The library calls of a compiled program ---------------===//
//
// Plain descriptions of the work that generated code hands to a backend. They
// are part of the binary interface of compiled models: see Program.h.
//
// Sizes and strides count elements. No size is zero. A pointer is aligned to
// its element and perhaps no further; a workspace is aligned to 256 bytes.
// Half types accumulate in f32.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_RUNTIME_PROBLEMS_H
#define AUTOCHUNK_RUNTIME_PROBLEMS_H

#include "autochunk/Runtime/Types.h"

namespace autochunk::rt {

enum class Activation : int32_t { None, Relu, GeluTanh };

/// Scratch memory that one library call may use as it likes.
struct Workspace {
  void *data;
  int64_t bytes;
};

/// output = activation(convolve(input, filter) + bias + residual), on floats.
///
/// The input is packed [batch, spatial..., inChannels]; the output and the
/// residual are packed [batch, spatial..., outChannels] and may be one buffer.
/// Only the first `rank` entries of each spatial array count. Padding is at
/// least zero and less than the dilated window.
struct ConvProblem {
  DType type;
  int32_t rank;
  int64_t batch, inChannels, outChannels, groups;
  int64_t input[3], output[3], window[3];
  int64_t strides[3], dilations[3], padLow[3], padHigh[3];
  /// The strides of [outChannels, window..., inChannels / groups]. Always
  /// packed on CUDA.
  int64_t filterStrides[5];
  bool hasBias, hasResidual;
  /// None or Relu.
  Activation activation;
  bool allowTF32;
};

struct ConvOperands {
  const void *input, *filter, *bias, *residual;
  void *output;
};

/// output = accumulator + the gradient of a convolution's filter, given its
/// input and the gradient of its output.
///
/// The output and the accumulator are packed
/// [outChannels, window..., inChannels / groups] of `outputType`, and may be
/// one buffer.
struct FilterGradientProblem {
  /// It has no epilogue, and its filter's strides mean nothing.
  ConvProblem conv;
  /// The convolution's type, or F32 for a half type.
  DType outputType;
  bool hasAccumulator;
};

struct FilterGradientOperands {
  const void *input, *gradient, *accumulator;
  void *output;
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
};

struct MatmulOperands {
  const void *lhs, *rhs, *bias, *residual;
  void *output;
};

/// output = softmax(scale * query * key' + biases) * value, on floats.
///
/// Query, key and value are [batch, token, head, feature] with adjacent
/// features. The output is packed [batch, queries, heads, valueSize]. Each key
/// head serves `heads / keyHeads` consecutive query heads. A bias is
/// [batch, head, query, key] of `type`, with stride zero where it is broadcast.
struct AttentionProblem {
  DType type;
  int64_t batch, heads, keyHeads, queries, keys, headSize, valueSize;
  int64_t queryStrides[3], keyStrides[3], valueStrides[3];
  int32_t numBiases;
  int64_t biasStrides[2][4];
  double scale;
  /// Query i sees keys 0 to i.
  bool causal;
  /// A row whose scores are all -inf gives zeros, and not NaN.
  bool zeroMaskedRows;
  bool allowTF32;
};

struct AttentionOperands {
  const void *query, *key, *value, *biases[2];
  void *output;
};

enum class Combiner : int32_t { Replace, Sum, Product, Max, Min };

/// An inclusive scan along the middle of a packed [outer, length, inner].
struct ScanProblem {
  DType type;
  int64_t outer, length, inner;
  Combiner combiner;
};

/// The I64 positions that stably sort the middle of a packed
/// [outer, length, inner]. NaN is the largest value.
struct ArgsortProblem {
  DType type;
  int64_t outer, length, inner;
  bool descending;
};

/// output = input, then output[o, indices[o, u, i], i] is combined with
/// updates[o, u, i]. Input and output are packed [outer, length, inner]; the
/// I64 indices and the updates are packed [outer, updates, inner]. A negative
/// index counts from the end, and one out of range is skipped.
struct ScatterProblem {
  DType type;
  int64_t outer, length, updates, inner;
  Combiner combiner;
};

struct ScatterOperands {
  const void *input, *indices, *updates;
  void *output;
};

} // namespace autochunk::rt

#endif // AUTOCHUNK_RUNTIME_PROBLEMS_H
