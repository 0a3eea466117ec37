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

  /// Turns each score into exp2(factor * (score - its row's maximum so far)).
  /// One fused operation does for that unless the scores may be `extreme`: a
  /// mask of the lowest float would overflow in it.
  template <int Groups>
  __device__ void exponentiate(float (&scores)[Bands][Groups][4], float factor,
                               bool extreme) {
    float tops[kRows], offsets[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row)
      tops[row] = maxima[row];
    forEach(scores,
            [&](int row, float score) { tops[row] = fmaxf(tops[row], score); });
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      float top = fmaxf(tops[row], __shfl_xor_sync(~0u, tops[row], 1));
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 2));
      offsets[row] = top == -INFINITY ? 0 : -top;
      decays[row] = fastExp2((maxima[row] + offsets[row]) * factor);
      maxima[row] = top;
      totals[row] *= decays[row];
    }

    if (extreme)
      forEach(scores, [&](int row, float &score) { score += offsets[row]; });
    float offsetFactor = extreme ? 0 : factor;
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
                                  float factor) {
    float added[kRows] = {};
    forEach(scores, [&](int row, float &score) {
      score = fastExp2(fmaf(score, factor, -maxima[row] * factor));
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

  /// Divides the sums by their totals, and writes the first `rows` and
  /// `columns` of them to one head of the output.
  template <typename T, int Groups>
  __device__ void store(const AttentionProblem &p,
                        float (&sums)[Bands][Groups][4], T *output, int rows,
                        int columns) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      float total = totals[row] + __shfl_xor_sync(~0u, totals[row], 1);
      total += __shfl_xor_sync(~0u, total, 2);
      decays[row] = total == 0 && p.zeroMaskedRows ? 0 : 1 / total;
    }
    rescale(sums);

    bool paired = p.valueSize % 2 == 0 &&
                  reinterpret_cast<uintptr_t>(output) % (2 * sizeof(T)) == 0;
    forEachPair(sums, [&](int row, int column, float a, float b) {
      if (row >= rows || column >= columns)
        return;
      T *to = output + row * p.heads * p.valueSize + column;
      if (paired)
        return storeVector(to, Vector<T, 2>{T(a), T(b)});
      to[0] = T(a);
      if (column + 1 < columns)
        to[1] = T(b);
    });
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

/// Rounds two neighbouring groups of weights into the left operand of a
/// product.
template <typename T>
__device__ void packWeights(uint32_t (&to)[4], const float (*groups)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i)
    to[i] =
        packHalves<T>(groups[i / 2][i % 2 * 2], groups[i / 2][i % 2 * 2 + 1]);
}

} // namespace autochunk::rt::cuda

#endif // AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_WARPSOFTMAX_CUH
