//===- Results.cuh - Finishing the sums of a warpgroup's product ----------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_RESULTS_CUH
#define AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_RESULTS_CUH

#include "Activations.cuh"
#include "Hopper.cuh"

namespace autochunk::rt::cuda {

/// A row of a tile, spread in pairs over a warp's registers.
template <typename T, int Columns>
class Row {
  using Pair = std::conditional_t<kIsHalf<T>, uint32_t, float2>;
  static constexpr int kPairs = (Columns + 63) / 64;

public:
  /// Reads up to `count` elements, an even number.
  __device__ void load(const T *row, int count) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i)
      pairs[i] = reinterpret_cast<const Pair *>(
          row)[min(int(32 * i + threadIdx.x % 32), count / 2 - 1)];
  }

  /// sum = combine(sum, the element in its column).
  template <int Bands, typename Combine>
  __device__ void combine(float (&sums)[Bands][Columns / 8][4],
                          Combine combine) const {
#pragma unroll
    for (int group = 0; group < Columns / 8; ++group) {
      auto take = [&](auto word) {
        return __shfl_sync(~0u, word, group % 8 * 4 + threadIdx.x % 4);
      };
      float2 pair;
      if constexpr (kIsHalf<T>)
        pair = unpackHalves<T>(take(pairs[group / 8]));
      else
        pair = {take(pairs[group / 8].x), take(pairs[group / 8].y)};
#pragma unroll
      for (int i = 0; i < 4 * Bands; ++i) {
        float &sum = sums[i / 4][group][i % 4];
        sum = combine(sum, i % 2 ? pair.y : pair.x);
      }
    }
  }

private:
  Pair pairs[kPairs] = {};
};

template <typename T, int Bands, int Groups>
__device__ void activateSums(float (&sums)[Bands][Groups][4],
                             Activator activator) {
  withActivation<T>(activator, [&](auto activate) {
    forEachPair(sums, [&](int, int, float &a, float &b) {
      a = activate(a), b = activate(b);
    });
  });
}

/// Rounds a warp's 16 rows into a tile. This lane names one of them, as in
/// Tile::forLane.
template <typename T, int Groups, typename To>
__device__ void storeBand(const float (&sums)[Groups][4], To &tile,
                          unsigned row) {
#pragma unroll
  for (int group = 0; group < Groups; group += 2) {
    uint32_t pairs[4];
    packWeights<T>(pairs, sums + group);
    storeMatrices(tile.forLane(row, 8 * group), pairs);
  }
}

} // namespace autochunk::rt::cuda

#endif // AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_RESULTS_CUH
