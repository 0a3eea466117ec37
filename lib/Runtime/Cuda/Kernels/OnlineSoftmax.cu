//===- OnlineSoftmax.cu - Softmax, one block of keys at a time ------------===//
//
// The kernels between and after the two products of blocked attention. Each row
// carries the largest score so far, and the total of its weights relative to
// that maximum.
//
//===----------------------------------------------------------------------===//

#include "Elements.cuh"

namespace autochunk::rt::cuda {
namespace {

constexpr int kKeysPerThread = 8;
static_assert(AttentionBlock::kMaxKeys <= kKeysPerThread * kBlockThreads);

/// One row of an AttentionBlock.
template <typename T>
struct Row {
  Wide<T> *scores;
  T *weights;
  Wide<T> *sums, *maximum, *total;
  int64_t head, query;

  __device__ Row(const AttentionBlock &block, const BlockPosition &at,
                 char *workspace, unsigned row) {
    auto wide = [&](int64_t offset) {
      return reinterpret_cast<Wide<T> *>(workspace + offset);
    };
    scores = wide(block.scores) + row * block.scorePitch;
    weights = reinterpret_cast<T *>(workspace + block.weights) +
              row * block.scorePitch;
    sums = wide(block.sums) + row * block.sumPitch;
    maximum = wide(block.statistics) + 2 * row;
    total = maximum + 1;
    head = at.head + row / unsigned(at.queries);
    query = at.query + row % unsigned(at.queries);
  }
};

/// Combines a value from each thread of the block, through `perWarp`.
template <typename T, typename Combine>
__device__ T reduceBlock(T value, T *perWarp, Combine combine) {
  for (int distance = 16; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(~0u, value, distance));
  if (threadIdx.x % 32 == 0)
    perWarp[threadIdx.x / 32] = value;
  __syncthreads();
  value = perWarp[0];
  for (int warp = 1; warp < blockDim.x / 32; ++warp)
    value = combine(value, perWarp[warp]);
  return value;
}

/// The fast exponential is more than accurate enough for half types.
template <typename T>
__device__ Wide<T> exponential(Wide<T> x) {
  if constexpr (kIsHalf<T>)
    return __expf(x);
  else
    return exp(x);
}

/// A block of threads takes one row, and holds it in registers.
template <typename T>
__global__ void onlineSoftmax(AttentionProblem p, AttentionOperands operands,
                              AttentionBlock block, BlockPosition at,
                              char *workspace) {
  using W = Wide<T>;
  __shared__ W maxima[kBlockThreads / 32], totals[kBlockThreads / 32];
  Row<T> row(block, at, workspace, blockIdx.x);
  int first = threadIdx.x * kKeysPerThread;
  int visible =
      p.causal ? min(at.keys, at.diagonal + row.query + 1 - at.key) : at.keys;
  W before = at.key == 0 ? -INFINITY : *row.maximum;

  Vector<W, kKeysPerThread> scores{};
  if (first < visible)
    scores = *reinterpret_cast<decltype(scores) *>(row.scores + first);
  for (W &score : scores.at)
    score *= W(p.scale);
#pragma unroll
  for (int b = 0; b < 2; ++b) {
    if (b >= p.numBiases)
      break;
    const int64_t *strides = p.biasStrides[b];
    const T *bias = static_cast<const T *>(operands.biases[b]) +
                    at.batch * strides[0] + row.head * strides[1] +
                    row.query * strides[2] + at.key * strides[3];
#pragma unroll
    for (int i = 0; i < kKeysPerThread; ++i)
      if (first + i < visible)
        scores.at[i] += W(bias[(first + i) * strides[3]]);
  }
  W maximum = before;
#pragma unroll
  for (int i = 0; i < kKeysPerThread; ++i) {
    if (first + i >= visible)
      scores.at[i] = -INFINITY;
    maximum = fmax(maximum, scores.at[i]);
  }
  maximum = reduceBlock(maximum, maxima, [](W a, W b) { return fmax(a, b); });

  W reference = maximum == -INFINITY ? 0 : maximum, total = 0;
  Vector<T, kKeysPerThread> weights;
#pragma unroll
  for (int i = 0; i < kKeysPerThread; ++i) {
    W weight = exponential<T>(scores.at[i] - reference);
    weights.at[i] = T(weight);
    total += weight;
  }
  if (first < at.keys)
    storeVector(row.weights + first, weights);
  total = reduceBlock(total, totals, [](W a, W b) { return a + b; });

  W decay = exponential<T>(before - reference);
  if (at.key > 0 && maximum != before)
    for (int64_t i = threadIdx.x; i < p.valueSize; i += blockDim.x)
      row.sums[i] *= decay;
  if (threadIdx.x == 0) {
    *row.maximum = maximum;
    *row.total = at.key == 0 ? total : total + *row.total * decay;
  }
}

template <typename T>
__global__ void normalize(AttentionProblem p, T *output, AttentionBlock block,
                          BlockPosition at, char *workspace) {
  Row<T> row(block, at, workspace, blockIdx.x);
  output +=
      ((at.batch * p.queries + row.query) * p.heads + row.head) * p.valueSize;
  Wide<T> total = *row.total;
  bool zero = total == 0 && p.zeroMaskedRows;
  for (int64_t i = threadIdx.x; i < p.valueSize; i += blockDim.x)
    output[i] = T(zero ? 0 : row.sums[i] / total);
}

} // namespace

cudaError_t launchOnlineSoftmax(const AttentionProblem &p,
                                const AttentionOperands &operands,
                                const BlockPosition &at, void *workspace,
                                cudaStream_t stream) {
  unsigned threads = roundUp(ceilDiv(at.keys, kKeysPerThread), 32);
  return launchForFloat(p.type, [&]<typename T>(T) {
    onlineSoftmax<T><<<at.heads * at.queries, threads, 0, stream>>>(
        p, operands, AttentionBlock(p), at, static_cast<char *>(workspace));
  });
}

cudaError_t launchNormalize(const AttentionProblem &p,
                            const AttentionOperands &operands,
                            const BlockPosition &at, void *workspace,
                            cudaStream_t stream) {
  return launchForFloat(p.type, [&]<typename T>(T) {
    normalize<<<at.heads * at.queries, 128, 0, stream>>>(
        p, static_cast<T *>(operands.output), AttentionBlock(p), at,
        static_cast<char *>(workspace));
  });
}

} // namespace autochunk::rt::cuda
