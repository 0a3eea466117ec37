//===- Decode.cu - One token's attention over a cache ---------------------===//
//
// The time is that of reading the cache, so there is no use for tensor cores. A
// block takes a run of keys for a few query heads that share them, and reads
// only those that one of the heads sees. A second kernel merges the runs, as in
// Flash-Decoding.
//
//===----------------------------------------------------------------------===//

#include "Elements.cuh"

#include <bit>
#include <cmath>

namespace autochunk::rt::cuda {
namespace {

/// A block has a warp for each of its query heads, if only for their softmax.
constexpr int kHeads = 4, kThreads = 32 * kHeads;
/// A key or a value is spread over a few lanes, which each have these features.
constexpr int kFeatures = 8;
constexpr int kMergeThreads = 512;

template <typename T>
using Features = Vector<T, kFeatures>;

/// A lane's features, of which `count` exist, or else zeros.
template <bool Aligned, typename T>
__device__ Features<T> loadFeatures(const T *from, int count) {
  Features<T> features = {};
  if constexpr (Aligned) {
    if (count > 0)
      features = *reinterpret_cast<const Features<T> *>(from);
  } else {
#pragma unroll
    for (int i = 0; i < kFeatures; ++i)
      if (i < count)
        features.at[i] = from[i];
  }
  return features;
}

template <typename Real>
__device__ Real getLargestOfWarp(Real value) {
  for (int distance = 1; distance < 32; distance *= 2)
    value = max(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}

/// exp(score - most), which is zero if both are -inf.
template <typename Real>
__device__ Real getWeight(Real score, Real most) {
  return exp(score - (most == -INFINITY ? 0 : most));
}

enum class Source : uint8_t { None, Cache, New };

/// `partials` is [batch, head, run], each with its sums, its largest score and
/// its total weight.
template <typename T, bool Aligned>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 2 ? 4 : 1)
    attendToRun(const __grid_constant__ DecodeProblem p, DecodeOperands o,
                Wide<T> *partials, int runKeys, int runs, int lanes) {
  using Real = Wide<T>;
  /// How many keys a lane has in flight.
  constexpr int kAhead = 16 / sizeof(T);
  __shared__ Vector<Real, kHeads> scores[kMaxRunKeys];
  __shared__ Source sources[kMaxRunKeys];
  __shared__ Real ofWarps[kHeads][kHeads][DecodeProblem::kMaxFeatures];

  int sharing = int(p.heads) / int(p.keyHeads);
  int blocksPerKeyHead = (sharing + kHeads - 1) / kHeads;
  int blocksPerRun = blocksPerKeyHead * int(p.keyHeads);
  int keyHead = blockIdx.x % blocksPerRun / blocksPerKeyHead;
  int firstHead = keyHead * sharing + blockIdx.x % blocksPerKeyHead * kHeads;
  int heads = min(kHeads, (keyHead + 1) * sharing - firstHead);
  int run = blockIdx.x / blocksPerRun % runs;
  int64_t batch = blockIdx.x / blocksPerRun / runs;
  int64_t firstKey = int64_t{run} * runKeys;
  int count = min(p.keys - firstKey, int64_t{runKeys});
  auto getPartial = [&](int head) {
    return partials + ((batch * p.heads + firstHead + head) * runs + run) *
                          (p.valueSize + 2);
  };

  int slot = threadIdx.x / lanes, slots = kThreads / lanes;
  int feature = threadIdx.x % lanes * kFeatures;
  Real query[kHeads][kFeatures];
#pragma unroll
  for (int head = 0; head < kHeads; ++head) {
    Features<T> features = loadFeatures<Aligned>(
        static_cast<const T *>(o.query) +
            (batch * p.heads + firstHead + head) * p.headSize + feature,
        head < heads ? p.headSize - feature : 0);
#pragma unroll
    for (int i = 0; i < kFeatures; ++i)
      query[head][i] = Real(features.at[i]);
  }

  bool seesAny = false;
  for (int key = threadIdx.x; key < count; key += kThreads) {
    const T *bias = static_cast<const T *>(o.bias) + batch * p.biasStrides[0] +
                    firstKey + key;
    bool isNew = static_cast<const bool *>(o.isNew)[firstKey + key];
    bool isSeen = false;
#pragma unroll
    for (int head = 0; head < kHeads; ++head) {
      Real score = bias[(firstHead + min(head, heads - 1)) * p.biasStrides[1]];
      scores[key].at[head] = score;
      isSeen |= score != -INFINITY;
    }
    sources[key] = !isSeen ? Source::None : isNew ? Source::New : Source::Cache;
    seesAny |= isSeen;
  }
  if (!__syncthreads_or(seesAny))
    count = 0;

  // Calls `visit(key, features)` with this lane's share of each key or value,
  // and with a key of -1 where its warp has work but it has none.
  auto forEachKey = [&](const void *cache, const int64_t *strides,
                        const void *fresh, int size, auto visit) {
    const T *ofCache = static_cast<const T *>(cache) + batch * strides[0] +
                       firstKey * strides[1] + keyHead * strides[2] + feature;
    const T *ofNew = static_cast<const T *>(fresh) +
                     (batch * p.keyHeads + keyHead) * size + feature;
    for (int first = 0; first < count; first += kAhead * slots) {
      Features<T> features[kAhead];
      int keys[kAhead];
#pragma unroll
      for (int j = 0; j < kAhead; ++j) {
        int key = first + j * slots + slot;
        Source source = key < count ? sources[key] : Source::None;
        keys[j] = source == Source::None ? -1 : key;
        features[j] = loadFeatures<Aligned>(
            source == Source::New ? ofNew : ofCache + key * strides[1],
            source == Source::None ? 0 : size - feature);
      }
#pragma unroll
      for (int j = 0; j < kAhead; ++j)
        visit(keys[j], features[j]);
    }
  };

  forEachKey(o.key, p.keyStrides, o.newKey, p.headSize,
             [&](int key, const Features<T> &features) {
#pragma unroll
               for (int head = 0; head < kHeads; ++head) {
                 Real product = 0;
#pragma unroll
                 for (int i = 0; i < kFeatures; ++i)
                   product += query[head][i] * Real(features.at[i]);
                 product = sumLanes(product, 1, lanes);
                 if (key >= 0 && feature == 0)
                   scores[key].at[head] += product * Real(p.scale);
               }
             });
  __syncthreads();

  int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  Real most = -INFINITY, total = 0;
  for (int key = lane; key < count; key += 32)
    most = max(most, scores[key].at[warp]);
  most = getLargestOfWarp(most);
  for (int key = lane; key < count; key += 32)
    total += scores[key].at[warp] = getWeight(scores[key].at[warp], most);
  total = sumLanes(total, 1, 32);
  __syncthreads();

  Real sums[kHeads][kFeatures] = {};
  forEachKey(o.value, p.valueStrides, o.newValue, p.valueSize,
             [&](int key, const Features<T> &features) {
               if (key < 0)
                 return;
               Vector<Real, kHeads> weights = scores[key];
#pragma unroll
               for (int i = 0; i < kHeads * kFeatures; ++i)
                 sums[i / kFeatures][i % kFeatures] +=
                     weights.at[i / kFeatures] *
                     Real(features.at[i % kFeatures]);
             });
#pragma unroll
  for (int i = 0; i < kHeads * kFeatures; ++i)
    if (Real sum = sumLanes(sums[i / kFeatures][i % kFeatures], lanes, 32);
        lane < lanes)
      ofWarps[warp][i / kFeatures][feature + i % kFeatures] = sum;
  __syncthreads();

  if (warp >= heads)
    return;
  Real *partial = getPartial(warp);
  for (int i = lane; i < p.valueSize; i += 32) {
    Real sum = 0;
    for (const auto &ofWarp : ofWarps)
      sum += ofWarp[warp][i];
    partial[i] = sum;
  }
  if (lane < 2)
    partial[p.valueSize + lane] = lane == 0 ? most : total;
}

/// A block takes one head, and `width` of its threads take one run at a time.
template <typename T>
__global__ void __launch_bounds__(kMergeThreads)
    mergeRuns(const Wide<T> *partials, T *output, int runs, int size, int width,
              bool zeroMaskedRows) {
  using Real = Wide<T>;
  __shared__ Real sums[kMergeThreads], totals[kMergeThreads];
  auto getPartial = [&](int run) {
    return partials + (int64_t{blockIdx.x} * runs + run) * (size + 2);
  };
  Real most = -INFINITY, sum = 0, total = 0;
#pragma unroll 4
  for (int run = threadIdx.x % 32; run < runs; run += 32)
    most = max(most, getPartial(run)[size]);
  most = getLargestOfWarp(most);
  int feature = min(int(threadIdx.x) % width, size - 1);
#pragma unroll 8
  for (int run = threadIdx.x / width; run < runs;
       run += kMergeThreads / width) {
    const Real *partial = getPartial(run);
    Real weight = getWeight(partial[size], most);
    sum += weight * partial[feature];
    total += weight * partial[size + 1];
  }
  sums[threadIdx.x] = sum;
  totals[threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.x >= size)
    return;
  for (int i = threadIdx.x + width; i < kMergeThreads; i += width) {
    sum += sums[i];
    total += totals[i];
  }
  output[int64_t{blockIdx.x} * size + threadIdx.x] =
      T(total == 0 && zeroMaskedRows ? 0 : sum / total);
}

} // namespace

cudaError_t launchDecode(const DecodeProblem &p, const DecodeOperands &o,
                         void *workspace, cudaStream_t stream) {
  int64_t strides = 0;
  for (int i = 0; i < 3; ++i)
    strides |= p.keyStrides[i] | p.valueStrides[i];
  bool isAligned =
      (p.headSize | p.valueSize) % kFeatures == 0 &&
      commonAlignment(o.query, o.key, o.value, o.newKey, o.newValue,
                      strides * byteWidth(p.type)) == kVectorBytes;
  int lanes = std::bit_ceil<unsigned>(
      ceilDiv(std::max(p.headSize, p.valueSize), kFeatures));
  int runs = ceilDiv(p.keys, getRunKeys(p));
  unsigned blocks =
      p.batch * runs * p.keyHeads * ceilDiv(p.heads / p.keyHeads, kHeads);
  return launchForFloat(p.type, [&]<typename T>(T) {
    auto *partials = static_cast<Wide<T> *>(workspace);
    auto kernel = isAligned ? attendToRun<T, true> : attendToRun<T, false>;
    kernel<<<blocks, kThreads, 0, stream>>>(p, o, partials, getRunKeys(p), runs,
                                            lanes);
    mergeRuns<<<p.batch * p.heads, kMergeThreads, 0, stream>>>(
        partials, static_cast<T *>(o.output), runs, p.valueSize,
        lanes * kFeatures, p.zeroMaskedRows);
  });
}

} // namespace autochunk::rt::cuda
