//===- Decode.h - One token's attention over a cache ----------------------===//

#ifndef AUTOCHUNK_RUNTIME_LIBRARY_DECODE_H
#define AUTOCHUNK_RUNTIME_LIBRARY_DECODE_H

#include "autochunk/Runtime/Library/Common.h"

namespace autochunk::rt {

struct DecodeOperands {
  const void *query, *key, *value, *newKey, *newValue, *isNew, *bias;
  void *output;
  static constexpr size_t kResults = 1;
};

/// output = softmax(scale * query * key' + bias) * value, for one query, where
/// the new key and value stand in for each of the cache's that `isNew` marks.
///
/// The cache's tensors are [batch, key, head, feature] with adjacent features.
/// The query, the new key and value, and the output are packed [batch, head,
/// feature]. The bias is [batch, head, key] with adjacent keys. A key whose
/// bias is -inf need not be read.
struct DecodeProblem {
  DType type;
  int64_t batch, heads, keyHeads, keys, headSize, valueSize;
  int64_t keyStrides[3], valueStrides[3], biasStrides[2];
  double scale;
  /// A row whose scores are all -inf gives zeros, and not NaN.
  bool zeroMaskedRows;

  static constexpr int64_t kMaxFeatures = 256;

  AUTOCHUNK_FIELDS(type, batch, heads, keyHeads, keys, headSize, valueSize,
                   keyStrides, valueStrides, biasStrides, scale, zeroMaskedRows)
  static constexpr std::string_view kName = "decode";
  using Operands = DecodeOperands;
};

constexpr Arithmetic getArithmetic(const DecodeProblem &) {
  return kNoArithmetic;
}

namespace cuda {

/// The keys are split into runs, so that one query can fill a GPU.
constexpr int64_t kMaxRunKeys = 256;
constexpr int64_t getRunKeys(const DecodeProblem &p) {
  return p.keys > 16 * kMaxRunKeys ? kMaxRunKeys : kMaxRunKeys / 2;
}

/// Each run's weighted sum of values, its largest score and its total weight.
constexpr int64_t workspaceBytes(const DecodeProblem &p) {
  return p.batch * p.heads * ceilDiv(p.keys, getRunKeys(p)) *
         (p.valueSize + 2) * std::max<int64_t>(byteWidth(p.type), 4);
}

} // namespace cuda

constexpr int64_t workspaceBytes(const DecodeProblem &p, Device device) {
  return device == Device::Cuda ? cuda::workspaceBytes(p) : 0;
}

} // namespace autochunk::rt

#endif // AUTOCHUNK_RUNTIME_LIBRARY_DECODE_H
