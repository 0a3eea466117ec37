//===- Attention.h - Scaled dot-product attention -------------------------===//

#ifndef AUTOCHUNK_RUNTIME_LIBRARY_ATTENTION_H
#define AUTOCHUNK_RUNTIME_LIBRARY_ATTENTION_H

#include "autochunk/Runtime/Library/Common.h"

namespace autochunk::rt {

struct AttentionOperands {
  const void *query, *key, *value, *biases[2];
  void *output;
  static constexpr size_t kResults = 1;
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
  /// Set for a tile of causal queries: the first sees this many keys, and
  /// not 1.
  std::optional<int64_t> seeing = {};

  /// The last key that the first causal query sees.
  constexpr int64_t getDiagonal() const { return seeing.value_or(1) - 1; }

  AUTOCHUNK_FIELDS(type, batch, heads, keyHeads, queries, keys, headSize,
                   valueSize, queryStrides, keyStrides, valueStrides, numBiases,
                   biasStrides, scale, causal, zeroMaskedRows, allowTF32,
                   seeing)
  static constexpr std::string_view kName = "attention";
  using Operands = AttentionOperands;
};

constexpr Arithmetic getArithmetic(const AttentionProblem &p) {
  int64_t visible = p.getDiagonal() + (p.queries + 1) / 2;
  return {p.batch * p.heads,
          p.queries,
          p.headSize + p.valueSize,
          p.causal ? std::min(visible, p.keys) : p.keys,
          p.type,
          p.allowTF32,
          1 + p.numBiases};
}

namespace cuda {

/// Whether the streaming attention kernel, which needs no scratch, applies.
constexpr bool canStream(const AttentionProblem &p) {
  return p.type != DType::F64 && std::max(p.queries, p.keys) < (1 << 30) &&
         std::max(p.headSize, p.valueSize) * byteWidth(p.type) <= 256;
}

/// The block of scores that any other attention computes at a time, and where
/// its tensors lie in the workspace, after the bookkeeping of its products.
struct AttentionBlock {
  static constexpr int64_t kMaxQueries = 4096, kMaxKeys = 2048;

  int64_t heads, queries, keys;
  /// The elements from one row to the next.
  int64_t scorePitch, sumPitch;
  /// The offsets in bytes of the scores, their exponentials, the weighted sums
  /// of values, and each row's maximum and total.
  int64_t scores, weights, sums, statistics, end;

  constexpr explicit AttentionBlock(const AttentionProblem &p)
      : queries(std::min(p.queries, kMaxQueries)),
        keys(std::min(p.keys, kMaxKeys)), scorePitch(roundUp(keys, 8)),
        sumPitch(roundUp(p.valueSize, 8)), scores(kBookkeepingBytes) {
    // Heads share a block only to make a small one worth its launches.
    heads = std::clamp<int64_t>(kMiB / (queries * scorePitch), 1, p.heads);
    int64_t rows = heads * queries;
    int64_t wide = std::max<int64_t>(byteWidth(p.type), 4);
    weights = scores + roundUp(rows * scorePitch * wide, 256);
    sums = weights + roundUp(rows * scorePitch * byteWidth(p.type), 256);
    statistics = sums + roundUp(rows * sumPitch * wide, 256);
    end = statistics + roundUp(rows * 2 * wide, 256);
  }
};

/// cuDNN reads from memory how many queries and keys a causal tile has, for
/// each of the batch. This is the size of each of the two arrays.
constexpr int64_t lengthsBytes(const AttentionProblem &p) {
  return p.seeing ? roundUp(p.batch * byteWidth(DType::I32), 256) : 0;
}

/// A byte for each tile of a mask, to say whether it can be skipped.
constexpr int64_t surveyBytes(const AttentionProblem &p) {
  constexpr int64_t kSide = 128;
  int64_t tiles = p.batch * ceilDiv(p.queries, kSide) * ceilDiv(p.keys, kSide);
  return p.numBiases == 1 ? std::max(roundUp(tiles, 256), kKiB) : kKiB;
}

/// Whether blocks may share the keys of some queries, to even out their work.
constexpr bool canShareKeys(const AttentionProblem &p) {
  return byteWidth(p.type) == 2 && p.numBiases == 0 && !p.causal &&
         p.keys >= 2048 && p.keys < (1 << 24);
}

constexpr int64_t workspaceBytes(const AttentionProblem &p) {
  // Two floats for each query of each block that shares.
  constexpr int64_t kSharingBytes = 200 * kKiB;
  int64_t streaming = canShareKeys(p) ? kSharingBytes : surveyBytes(p);
  return (canStream(p) ? streaming : AttentionBlock(p).end) +
         2 * lengthsBytes(p);
}

} // namespace cuda

constexpr int64_t workspaceBytes(const AttentionProblem &p, Device device) {
  return device == Device::Cuda ? cuda::workspaceBytes(p) : 0;
}

} // namespace autochunk::rt

#endif // AUTOCHUNK_RUNTIME_LIBRARY_ATTENTION_H
