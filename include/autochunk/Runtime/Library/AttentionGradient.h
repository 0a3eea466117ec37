//===- AttentionGradient.h - The backward pass of attention ---------------===//

#ifndef AUTOCHUNK_RUNTIME_LIBRARY_ATTENTIONGRADIENT_H
#define AUTOCHUNK_RUNTIME_LIBRARY_ATTENTIONGRADIENT_H

#include "autochunk/Runtime/Library/Attention.h"

namespace autochunk::rt {

struct AttentionGradientOperands {
  const void *query, *key, *value, *result, *gradient, *bias;
  void *output;
  static constexpr size_t kResults = 1;
};

/// The gradients of an attention's query, key and value, from its result and
/// the gradient of that, which are packed.
///
/// The output is packed [batch, row, key head, feature]. Its rows are the
/// queries of each query head that a key head serves, then the keys, and then
/// the values. A row whose scores are all -inf has no effect.
struct AttentionGradientProblem {
  static constexpr int64_t kMaxHead = 128;

  /// In a half type, or on the CPU in f32, with values as wide as keys, a
  /// positive scale, one bias at most, and all the causal queries.
  AttentionProblem attention;

  constexpr int64_t countRows() const {
    const AttentionProblem &p = attention;
    return p.heads / p.keyHeads * p.queries + 2 * p.keys;
  }

  AUTOCHUNK_FIELDS(attention)
  static constexpr std::string_view kName = "attentionGradient";
  using Operands = AttentionGradientOperands;
};

/// Both of two passes compute the scores and their gradient.
constexpr Arithmetic getArithmetic(const AttentionGradientProblem &p) {
  Arithmetic arithmetic = getArithmetic(p.attention);
  arithmetic.columns = 7 * p.attention.headSize;
  arithmetic.softmaxPasses *= 3;
  return arithmetic;
}

/// The first pass leaves the second three floats for each query, in tiles.
constexpr int64_t kQueriesOfStatistics = 128;

constexpr int64_t workspaceBytes(const AttentionGradientProblem &problem,
                                 Device) {
  const AttentionProblem &p = problem.attention;
  return p.batch * p.heads * roundUp(p.queries, kQueriesOfStatistics) * 3 *
         byteWidth(DType::F32);
}

} // namespace autochunk::rt

#endif // AUTOCHUNK_RUNTIME_LIBRARY_ATTENTIONGRADIENT_H
