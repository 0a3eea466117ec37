//===- WarpSoftmax.cuh - An online softmax in a warp's registers ----------===//
//
// Scores and sums are held as tensor cores leave them (see TensorCores.cuh): by
// band of 16 rows, then by group of 8 columns, then by a lane's four places. So
// a lane has a share of two rows in each band.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_WARPSOFTMAX_CUH
#define AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_WARPSOFTMAX_CUH

#include "TensorCores.cuh"

namespace autochunk::rt::cuda {

constexpr float kLog2E = 1.4426950408889634f;

/// Over the four lanes that share a row.
__device__ inline float sumQuad(float x) {
  x += __shfl_xor_sync(~0u, x, 1);
  return x + __shfl_xor_sync(~0u, x, 2);
}

template <int Bands>
class WarpSoftmax {
public:
  __device__ WarpSoftmax() {
    for (float &maximum : maxima)
      maximum = -INFINITY;
  }

  /// Hides the scores of each row from column `end(row)` on.
  template <int Groups, typename End>
  __device__ static void mask(float (&scores)[Bands][Groups][4], End end) {
    forEachPair(scores, [&](int row, int column, float &a, float &b) {
      int visible = end(row) - column;
      a = visible > 0 ? a : -INFINITY;
      b = visible > 1 ? b : -INFINITY;
    });
  }

  /// Turns each score into exp(scale * score - its row's maximum so far), for a
  /// positive scale. One fused operation does for that unless the scores may be
  /// `extreme`, as a mask of the lowest float is. Then the scale must be 1.
  template <int Groups>
  __device__ void exponentiate(float (&scores)[Bands][Groups][4], float scale,
                               bool extreme) {
    float tops[kRows], offsets[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row)
      tops[row] = -INFINITY;
    forEach(scores,
            [&](int row, float score) { tops[row] = fmaxf(tops[row], score); });
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      float top = fmaxf(tops[row], __shfl_xor_sync(~0u, tops[row], 1));
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 2));
      top = fmaxf(top * scale, maxima[row]);
      offsets[row] = top == -INFINITY ? 0 : -top;
      decays[row] = fastExp2((maxima[row] + offsets[row]) * kLog2E);
      maxima[row] = top;
      totals[row] *= decays[row];
    }

    if (extreme)
      forEach(scores, [&](int row, float &score) { score += offsets[row]; });
    float factor = scale * kLog2E, offsetFactor = extreme ? 0 : kLog2E;
    forEach(scores, [&](int row, float &score) {
      score = fastExp2(fmaf(score, factor, offsets[row] * offsetFactor));
      totals[row] += score;
    });
  }

  /// Does the same against the old maxima, and so with no search and nothing to
  /// rescale: any reference will do that keeps the weights in range. If this
  /// one does not, the scores are lost and the result is false.
  template <int Groups>
  __device__ bool tryExponentiate(float (&scores)[Bands][Groups][4],
                                  float scale) {
    float added[kRows] = {}, factor = scale * kLog2E;
    forEach(scores, [&](int row, float &score) {
      score = fastExp2(fmaf(score, factor, -maxima[row] * kLog2E));
      added[row] += score;
    });
    constexpr float kWithinF16 = 32768;
    bool inRange = true;
    for (float sum : added)
      inRange &= sum < kWithinF16;
    if (!__all_sync(~0u, inRange))
      return false;
#pragma unroll
    for (int row = 0; row < kRows; ++row)
      totals[row] += added[row];
    return true;
  }

  /// Whether the last scores raised the maximum of any row of the warp.
  __device__ bool hasNewMaximum() const {
    bool changed = false;
    for (float decay : decays)
      changed |= decay != 1;
    return __any_sync(~0u, changed);
  }

  /// Brings the sums over earlier keys to the scale of the last weights.
  template <int Groups>
  __device__ void rescale(float (&sums)[Bands][Groups][4]) const {
    forEach(sums, [&](int row, float &sum) { sum *= decays[row]; });
  }

  /// Of one of this lane's rows, once there are no more scores.
  __device__ float getMaximum(int row) const { return maxima[row]; }
  __device__ float getTotal(int row) const { return sumQuad(totals[row]); }

  /// Takes in other keys: each row's maximum and total over them, and the
  /// result that `store` has written for them, in rows of whole pairs.
  template <typename T, int Groups>
  __device__ void merge(const AttentionProblem &p,
                        float (&sums)[Bands][Groups][4],
                        const float2 (&others)[2 * Bands], const T *result,
                        int rows, int columns) {
    float weights[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      float top = fmaxf(maxima[row], others[row].x);
      float offset = top == -INFINITY ? 0 : -top;
      decays[row] = fastExp2((maxima[row] + offset) * kLog2E);
      weights[row] =
          others[row].y * fastExp2((others[row].x + offset) * kLog2E);
      totals[row] = totals[row] * decays[row] + weights[row] / 4;
      maxima[row] = top;
    }
    rescale(sums);
    int pitch = p.heads * p.valueSize, column = threadIdx.x % 4 * 2;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      int line = 8 * row + threadIdx.x % 32 / 4;
      // With no weight at all, that result is NaN.
      int end = line < rows && others[row].y != 0 ? columns : 0;
      auto *pairs = reinterpret_cast<const uint32_t *>(
          result + int64_t(line) * pitch + column);
#pragma unroll
      for (int group = 0; group < Groups; ++group) {
        float2 pair = unpackHalves<T>(
            8 * group + column < end ? __ldcg(pairs + 4 * group) : 0);
        float *sum = sums[row / 2][group] + row % 2 * 2;
        sum[0] = fmaf(pair.x, weights[row], sum[0]);
        sum[1] = fmaf(pair.y, weights[row], sum[1]);
      }
    }
  }

  /// Divides the sums by their totals, and writes the first `rows` and
  /// `columns` of them to one head of the output.
  template <typename T, int Groups>
  __device__ void store(const AttentionProblem &p,
                        float (&sums)[Bands][Groups][4], T *output, int rows,
                        int columns) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      float total = getTotal(row);
      decays[row] = total == 0 && p.zeroMaskedRows ? 0 : 1 / total;
    }
    rescale(sums);

    storeSums(sums, output, p.heads * p.valueSize, rows, columns);
  }

private:
  static constexpr int kRows = 2 * Bands;

  /// Calls `visit(row, element)`, where `row` counts this lane's rows.
  template <int Groups, typename Visit>
  __device__ static void forEach(float (&matrix)[Bands][Groups][4],
                                 Visit visit) {
#pragma unroll
    for (int group = 0; group < Groups; ++group)
#pragma unroll
      for (int i = 0; i < 4 * Bands; ++i)
        visit(i / 2, matrix[i / 4][group][i % 4]);
  }

  /// A total covers only this lane's columns.
  float maxima[kRows], decays[kRows], totals[kRows] = {};
};

} // namespace autochunk::rt::cuda

#endif // AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_WARPSOFTMAX_CUH
