//===- PatchNorms.cuh - The norms before and after a patch ----------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_PATCHNORMS_CUH
#define AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_PATCHNORMS_CUH

#include "Moments.cuh"
#include "PatchTiles.cuh"

namespace autochunk::rt::cuda::patches {

/// A bit for each Step-th pixel of the patch `at`, from the `first` on, that
/// lies in the input.
template <int Step>
__device__ unsigned findInside(const Plane &plane, int4 at, int first) {
  static_assert(32 * Step >= kLargestPatch);
  unsigned bits = 0;
  int3 in = unflatten(first, plane.patch), step = unflatten(Step, plane.patch);
  for (int i = 0; first + i * Step < volume(plane.patch); ++i) {
    bits |= (unsigned(at.y + in.x) < plane.input.x &&
             unsigned(at.z + in.y) < plane.input.y)
            << i;
    in.x += step.x;
    in.y += step.y + (in.x >= plane.patch.x);
    in.x -= in.x >= plane.patch.x ? plane.patch.x : 0;
    in.y -= in.y >= plane.patch.y ? plane.patch.y : 0;
  }
  return bits;
}

/// These keep their order, so that a load is not put off until it is needed.
inline __device__ uint4 loadShared(uint32_t address) {
  uint4 v;
  asm volatile("ld.shared.v4.b32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address)
               : "memory");
  return v;
}

inline __device__ void storeSharedIf(bool condition, uint32_t address,
                                     uint4 v) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0;"
      "@p st.shared.v4.b32 [%1], {%2,%3,%4,%5}; }" ::"r"(int(condition)),
      "r"(address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
      : "memory");
}

template <typename T, typename Activate>
__device__ uint32_t normalizePair(uint32_t pair, float2 scales, float2 shifts,
                                  Activate activate) {
  float2 x = unpackHalves<T>(pair);
  return packHalves<T>(activate(fmaf(x.x, scales.x, shifts.x)),
                       activate(fmaf(x.y, scales.y, shifts.y)));
}

/// A thread takes one vector of channels, in every twelfth pixel of a patch.
/// What lies outside the input stays zero.
template <typename Tiles, typename Activate>
__device__ void normalize(Shared<Tiles> &shared, const Plane &plane,
                          Activate activate) {
  using T = typename Tiles::Element;
  constexpr int kStep = 32 * kNormalizers / 8, kTogether = 4;
  int thread = threadIdx.x - 32 * (Block::kWarps + 1), column = thread % 8 * 8;
  unsigned inside = 0;
  for (unsigned n = 0, patches = countPatches(plane); n < patches; ++n) {
    int4 at = locatePatch(plane, n);
    int channel = min(at.x + column, plane.inChannels - 8);
    const float *affine = plane.affine + at.w * plane.affineStride + channel;
    using Pairs = Vector<float2, 4>;
    Pairs scales = *reinterpret_cast<const Pairs *>(affine),
          shifts = *reinterpret_cast<const Pairs *>(affine + plane.inChannels);
    if (at.x == 0)
      inside = findInside<kStep>(plane, at, thread / 8);

    // Each vector is loaded again as soon as it has been stored, for the row
    // that is so many further. The swizzle repeats there. The last loads go
    // unused.
    constexpr int kBytes = kTogether * kStep * 2 * kTerms;
    static_assert(kTogether * kStep % 8 == 0);
    uint32_t addresses[kTogether];
    uint4 vectors[kTogether];
    shared.patchRing.await(n);
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      addresses[i] = sharedAddress(shared.patches[n % Tiles::kPatches].at(
          thread / 8 + i * kStep, column));
      vectors[i] = loadShared(addresses[i]);
    }
    for (unsigned rest = at.x + column < plane.inChannels ? inside : 0;
         rest != 0; rest >>= kTogether)
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        auto apply = [&](uint32_t pair, int number) {
          return normalizePair<T>(pair, scales.at[number], shifts.at[number],
                                  activate);
        };
        uint4 &v = vectors[i];
        storeSharedIf(
            rest >> i & 1, addresses[i],
            {apply(v.x, 0), apply(v.y, 1), apply(v.z, 2), apply(v.w, 3)});
        v = loadShared(addresses[i] += kBytes);
      }
    publishShared();
    __syncwarp();
    if (threadIdx.x % 32 == 0)
      shared.isNormalized[n % Tiles::kPatches].arrive();
  }
}

/// The moments of a warp's pixels, for a pair of channels in each box.
template <typename Tiles>
class Tally {
  using Result = Tile<kPixels, Tiles::kColumns>;

public:
  __device__ explicit Tally(const Plane &plane) : plane(plane) {}

  /// `valid` has a bit for each of the warp's rows.
  __device__ void add(Result &result, int from, unsigned valid) {
    writeUpTo(from);
    if (valid == 0)
      return;
    unsigned top = threadIdx.x / 32 * 32, lane = threadIdx.x % 32;
#pragma unroll
    for (int box = 0; box < Result::kBoxes; ++box) {
      auto read = [&](unsigned row) {
        uint4 *vector = result.at(top + row, box * kBoxColumns + lane / 4 * 8);
        return unpackHalves<typename Tiles::Element>(
            reinterpret_cast<uint32_t *>(vector)[lane % 4]);
      };
      auto &[even, odd] = moments[box];
      if (even.count == 0) {
        float2 first = read(__ffs(valid) - 1);
        even.mean = first.x, odd.mean = first.y;
      }
      Moments::Batch evens, odds;
#pragma unroll
      for (unsigned row = 0; row < 32; ++row) {
        float2 pair = read(row);
        if (valid >> row & 1)
          evens.add(pair.x - even.mean), odds.add(pair.y - odd.mean);
      }
      even.add(evens, __popc(valid)), odd.add(odds, __popc(valid));
    }
  }

  /// Is done with the images before this one.
  __device__ void writeUpTo(int next) {
    int64_t size = int64_t(plane.output.z) * plane.outChannels;
    int run = blockIdx.x / plane.across * Block::kWarps + threadIdx.x / 32;
    for (; image < next; ++image)
#pragma unroll
      for (int i = 0; i < 2 * Result::kBoxes; ++i) {
        int channel = getLeft<Tiles>(plane) + i / 2 * kBoxColumns +
                      threadIdx.x % 32 * 2 + i % 2;
        if (channel < plane.outChannels)
          moments[i / 2][i % 2].write(plane.moments.data + run * size +
                                          image * plane.outChannels + channel,
                                      plane.moments.runs * size);
        moments[i / 2][i % 2] = {};
      }
  }

private:
  const Plane &plane;
  int image = 0;
  Moments moments[Result::kBoxes][2] = {};
};

} // namespace autochunk::rt::cuda::patches

#endif // AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_PATCHNORMS_CUH
