//===- Workspaces.h - The scratch memory of the CUDA backend --------------===//
//
// Plain C++, because the compiler reads it on machines without CUDA. Grants
// count against the user's limit, so each is small beside its problem's tensors
// unless more buys much speed.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_RUNTIME_CUDA_WORKSPACES_H
#define AUTOCHUNK_RUNTIME_CUDA_WORKSPACES_H

#include "autochunk/Runtime/Problems.h"

#include <algorithm>

namespace autochunk::rt::cuda {

constexpr int64_t kKiB = 1024, kMiB = 1024 * kKiB;

/// Tensor cores read rows that start on this many bytes.
constexpr int64_t kVectorBytes = 16;

constexpr int64_t ceilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t roundUp(int64_t a, int64_t b) { return ceilDiv(a, b) * b; }

/// Enough for a library kernel's descriptors and semaphores.
constexpr int64_t kBookkeepingBytes = 16 * kKiB;

/// What an engine may use, mostly to split its reduction, given the size of the
/// activations that it reads and writes.
constexpr int64_t engineBytes(int64_t tensorBytes) {
  return std::clamp(roundUp(tensorBytes / 16, 256), kBookkeepingBytes,
                    4 * kMiB);
}

constexpr int64_t product(const int64_t *sizes, int count) {
  return count == 0 ? 1 : sizes[0] * product(sizes + 1, count - 1);
}

/// The bytes of a convolution's input and output.
constexpr int64_t activationBytes(const ConvProblem &p) {
  return p.batch * byteWidth(p.type) *
         (product(p.input, p.rank) * p.inChannels +
          product(p.output, p.rank) * p.outChannels);
}

constexpr int64_t filterElements(const ConvProblem &p) {
  return p.outChannels * product(p.window, p.rank) * (p.inChannels / p.groups);
}

constexpr int64_t workspaceBytes(const ConvProblem &p) {
  int64_t inPixels = p.batch * product(p.input, p.rank);
  int64_t outPixels = p.batch * product(p.output, p.rank);
  int64_t taps = product(p.window, p.rank), tensors = activationBytes(p);
  int64_t inRow = p.inChannels * byteWidth(p.type);
  int64_t outRow = p.outChannels * byteWidth(p.type);

  // To use tensor cores on a few channels, cuDNN makes padded copies. They are
  // granted where they are small, as at the ends of an image model.
  int64_t copies = 0;
  if (inRow % kVectorBytes != 0)
    copies += inPixels * roundUp(inRow, kVectorBytes);
  if (outRow % kVectorBytes != 0)
    copies += outPixels * roundUp(outRow, kVectorBytes);
  if (copies > 0)
    copies += roundUp(p.outChannels, 8) * taps * roundUp(inRow, kVectorBytes);
  if (copies > tensors / 8 || p.groups > 1)
    copies = 0;
  return std::max(engineBytes(tensors),
                  roundUp(copies, 256) + kBookkeepingBytes);
}

/// The room for one sum of a filter's gradient, in f32 or wider.
constexpr int64_t partialSumBytes(const ConvProblem &p) {
  return roundUp(filterElements(p) * std::max<int64_t>(byteWidth(p.type), 4),
                 256);
}

/// A filter is too small to keep a GPU busy, unless its sums are split.
constexpr int64_t workspaceBytes(const FilterGradientProblem &p) {
  return partialSumBytes(p.conv) +
         std::clamp(roundUp(activationBytes(p.conv) / 8, 256),
                    kBookkeepingBytes, 64 * kMiB);
}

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

constexpr int64_t workspaceBytes(const AttentionProblem &p) {
  return canStream(p) ? kKiB : AttentionBlock(p).end;
}

constexpr int64_t workspaceBytes(const ScanProblem &) { return 0; }

/// A second copy of the positions, to merge into.
constexpr int64_t workspaceBytes(const ArgsortProblem &p) {
  return p.outer * p.length * p.inner * byteWidth(DType::I64);
}

constexpr int64_t workspaceBytes(const ScatterProblem &) { return 0; }

} // namespace autochunk::rt::cuda

#endif // AUTOCHUNK_RUNTIME_CUDA_WORKSPACES_H
