//===- ImplicitGemm.cu - Convolution as a product, in no workspace --------===//
//
// The output is [pixels, channels] = patches * filter', where a row of patches
// holds the window of one output pixel. Tiles of that matrix are gathered
// straight into shared memory, so it is never stored.
//
// cuDNN is faster where it has a channels-last engine. But for strict f32, f64
// and odd channel counts it wants room for copies of whole tensors.
//
//===----------------------------------------------------------------------===//

#include "Geometry.cuh"
#include "TensorCores.cuh"

namespace autochunk::rt::cuda {
namespace {

/// A block's eight warps each compute 32 pixels of 32 channels.
constexpr int kPixels = 128, kChannels = 64, kThreads = 256;
constexpr int kBands = 2, kGroups = 4;
/// A tile has rows of this many vectors, and one more that spreads a column
/// over the banks of shared memory.
constexpr int kAcross = 8, kDown = kThreads / kAcross;
constexpr int kSharedBytes =
    2 * (kPixels + kChannels) * (kAcross + 1) * kVectorBytes;

/// Copies one thread's share of each tile: a column of vectors.
template <typename T>
class Fetcher {
public:
  static constexpr int kVector = kVectorBytes / sizeof(T);
  static constexpr int kPitch = (kAcross + 1) * kVector;

  __device__ Fetcher(const Geometry &g, const T *input, const T *filter,
                     int64_t firstPixel, int firstChannel)
      : g(g), input(input), filter(filter), channel(firstChannel + row) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      int64_t rest = min(firstPixel + row + r * kDown, g.pixels - 1);
#pragma unroll
      for (int i = 2; i >= 0; --i)
        origins[r][i] = peel(rest, g.output[i]) * g.strides[i] - g.padding[i];
      corners[r] = flatten(rest, origins[r]);
    }
  }

  /// Starts to fill `stage` with the patches and filters from `depth` on.
  __device__ void fetch(T *stage, int depth) const {
    stage += row * kPitch + column;
    if (g.alignment == kVectorBytes)
      return forEachSource(depth + column, [&](int down, const T *from) {
        copyAsync(stage + down * kPitch, from ? from : input,
                  from ? kVectorBytes : 0);
      });
    if constexpr (sizeof(T) <= 4) {
      if (g.alignment >= 4) {
#pragma unroll 1
        for (int i = 0; i < kVector; i += 4 / sizeof(T))
          forEachSource(depth + column + i, [&](int down, const T *from) {
            copyWordAsync(stage + down * kPitch + i, from ? from : input,
                          from ? 4 : 0);
          });
        return;
      }
    }
#pragma unroll 1
    for (int i = 0; i < kVector; ++i)
      forEachSource(depth + column + i, [&](int down, const T *from) {
        stage[down * kPitch + i] = from ? *from : T(0.0f);
      });
  }

private:
  static constexpr int kRows = kPixels / kDown;

  __device__ int64_t flatten(int64_t image, const int (&at)[3]) const {
    return (((image * g.input[0] + at[0]) * g.input[1] + at[1]) * g.input[2] +
            at[2]) *
           g.inPitch;
  }

  /// Calls `copy(rows down, source)` for this thread's rows at one depth. A
  /// null source stands for zero.
  template <typename Copy>
  __device__ void forEachSource(unsigned depth, Copy copy) const {
    unsigned tap = depth / g.inChannels;
    int offsets[3];
#pragma unroll
    for (int i = 2; i >= 0; tap /= g.window[i--])
      offsets[i] = tap % g.window[i] * g.dilations[i];
    const T *start = input + flatten(0, offsets) + depth % g.inChannels;
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      bool inside = depth < g.depth;
#pragma unroll
      for (int i = 0; i < 3; ++i)
        inside &= unsigned(origins[r][i] + offsets[i]) < g.input[i];
      copy(r * kDown, inside ? start + corners[r] : nullptr);
    }
#pragma unroll
    for (int down = 0; down < kChannels; down += kDown) {
      bool inside = depth < g.depth && channel + down < g.outChannels;
      copy(kPixels + down,
           inside ? filter + int64_t(channel + down) * g.depth + depth
                  : nullptr);
    }
  }

  const Geometry &g;
  const T *input, *filter;
  int row = threadIdx.x / kAcross, column = threadIdx.x % kAcross * kVector;
  int channel;
  /// The first input pixel of each row's window, and its offset in the input.
  int origins[kRows][3];
  int64_t corners[kRows];
};

/// Adds the product of a warp's rows of patches and of filters to `sums`.
template <typename T, bool TF32>
__device__ void multiplyTile(Wide<T> (&sums)[kBands][kGroups][4],
                             const T *patches, const T *filters) {
  constexpr int kPitch = Fetcher<T>::kPitch, kVector = Fetcher<T>::kVector;
#pragma unroll(TF32 || kIsHalf<T> ? kAcross / 2 : 1)
  for (int depth = 0; depth < kAcross * kVector; depth += 2 * kVector) {
    uint32_t lhs[kBands][4];
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      loadLhs<kPitch>(lhs[band], patches + 16 * band * kPitch + depth);
      roundOperand<TF32>(lhs[band]);
    }
#pragma unroll
    for (int group = 0; group < kGroups; group += 2) {
      uint32_t rhs[4];
      loadRhs<kPitch>(rhs, filters + 8 * group * kPitch + depth);
      roundOperand<TF32>(rhs);
#pragma unroll
      for (int band = 0; band < kBands; ++band)
        multiplyAddTwice<T, /*Exact=*/!TF32>(sums[band] + group, lhs[band],
                                             rhs);
    }
  }
}

template <typename T, bool TF32>
__global__ void __launch_bounds__(kThreads, 2)
    implicitGemm(const __grid_constant__ Geometry g, ConvOperands operands) {
  constexpr int kPitch = Fetcher<T>::kPitch;
  constexpr int kDepth = kAcross * Fetcher<T>::kVector;
  extern __shared__ uint4 shared[];
  auto stage = [&](int tile) {
    return reinterpret_cast<T *>(shared) +
           tile % 2 * (kPixels + kChannels) * kPitch;
  };

  int64_t rest = blockIdx.x;
  int firstChannel =
      peel(rest, (g.outChannels + kChannels - 1) / kChannels) * kChannels;
  int64_t group = peel(rest, g.groups), firstPixel = rest * kPixels;
  Fetcher<T> fetcher(
      g, static_cast<const T *>(operands.input) + group * g.inChannels,
      static_cast<const T *>(operands.filter) + group * g.outChannels * g.depth,
      firstPixel, firstChannel);
  int top = threadIdx.x / 32 % 4 * 32, left = threadIdx.x / 128 * 32;

  Wide<T> sums[kBands][kGroups][4] = {};
  fetcher.fetch(stage(0), 0);
  for (int tile = 0; tile * kDepth < g.depth; ++tile) {
    awaitCopies();
    __syncthreads();
    if ((tile + 1) * kDepth < g.depth)
      fetcher.fetch(stage(tile + 1), (tile + 1) * kDepth);
    if (firstChannel + left >= g.outChannels)
      continue;
    accumulate<std::is_same_v<T, float> && !TF32>(sums, [&](auto &to) {
      multiplyTile<T, TF32>(to, stage(tile) + top * kPitch,
                            stage(tile) + (kPixels + left) * kPitch);
    });
  }

  auto finish = [&](int64_t pixel, int channel, Wide<T> sum) {
    if (pixel >= g.pixels || channel >= g.outChannels)
      return;
    channel += group * g.outChannels;
    if (operands.bias)
      sum += Wide<T>(static_cast<const T *>(operands.bias)[channel]);
    if (operands.residual)
      sum += Wide<T>(static_cast<const T *>(
          operands.residual)[pixel * g.residualPitch + channel]);
    bool clips = g.activator.kind == Activation::Relu && sum < 0;
    static_cast<T *>(operands.output)[pixel * g.outPitch + channel] =
        T(clips ? 0 : sum);
  };
  forEachPair(sums, [&](int row, int column, Wide<T> a, Wide<T> b) {
    finish(firstPixel + top + row, firstChannel + left + column, a);
    finish(firstPixel + top + row, firstChannel + left + column + 1, b);
  });
}

} // namespace

cudaError_t launchImplicitGemm(const ConvProblem &p, const ConvOperands &o,
                               cudaStream_t stream) {
  Geometry g = getGeometry(p, o);
  unsigned blocks =
      ceilDiv(g.pixels, kPixels) * g.groups * ceilDiv(g.outChannels, kChannels);
  return launchForFloat(p.type, [&]<typename T>(T) {
    auto kernel = p.allowTF32 ? implicitGemm<T, std::is_same_v<T, float>>
                              : implicitGemm<T, false>;
    if (allowSharedBytes<kSharedBytes>(kernel))
      kernel<<<blocks, kThreads, kSharedBytes, stream>>>(g, o);
  });
}

} // namespace autochunk::rt::cuda
