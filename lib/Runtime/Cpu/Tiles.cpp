//===- Tiles.cpp - Matrices that fit a core's cache -----------------------===//

#include "Tiles.h"

#include "Runtime/System/Error.h"
#include "Runtime/Tensors/Elements.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <dnnl.h>
#include <numbers>
#include <vector>

namespace autochunk::rt::cpu {

/// Inlined, so as to be compiled for each caller's vectors.
template <typename To, typename From>
[[gnu::always_inline]] static inline void
convert(void *output, const void *input, int64_t count, int64_t stride = 1) {
  auto *to = static_cast<To *>(output);
  const auto *from = static_cast<const From *>(input);
  if (stride == 1)
    for (int64_t i = 0; i < count; ++i)
      to[i] = narrow<To>(widen(from[i]));
  else
    for (int64_t i = 0; i < count; ++i)
      to[i] = narrow<To>(widen(from[i * stride]));
}

AUTOCHUNK_VECTORIZED
static void widenRow(float *to, FloatPointer from, int64_t count,
                     int64_t stride) {
  if (from.type == DType::F16)
    convert<float, Half>(to, from.address, count, stride);
  else if (from.type == DType::BF16)
    convert<float, BFloat16>(to, from.address, count, stride);
  else
    convert<float, float>(to, from.address, count, stride);
}

AUTOCHUNK_VECTORIZED
static void narrowRow(DType type, void *to, const float *from, int64_t count) {
  if (type == DType::F16)
    convert<Half, float>(to, from, count);
  else if (type == DType::BF16)
    convert<BFloat16, float>(to, from, count);
  else
    convert<float, float>(to, from, count);
}

void loadRow(float *to, FloatPointer from, int64_t count, int64_t stride) {
  widenRow(to, from, count, stride);
}

void loadRow(double *to, FloatPointer from, int64_t count, int64_t stride) {
  convert<double, double>(to, from.address, count, stride);
}

void storeRow(DType type, void *to, int64_t offset, const float *from,
              int64_t count) {
  narrowRow(type, static_cast<std::byte *>(to) + offset * byteWidth(type), from,
            count);
}

void storeRow(DType, void *to, int64_t offset, const double *from,
              int64_t count) {
  std::copy_n(from, count, static_cast<double *>(to) + offset);
}

template <typename Real>
Real *getTile(TileSlot slot, int64_t elements) {
  constexpr size_t kSlots = static_cast<size_t>(TileSlot::Row) + 1;
  // A vector that straddles two cache lines takes twice as long.
  struct alignas(64) Line {
    Real values[64 / sizeof(Real)];
  };
  static thread_local std::array<std::vector<Line>, kSlots> tiles;
  std::vector<Line> &tile = tiles[static_cast<size_t>(slot)];
  if (int64_t lines = ceilDiv(elements * sizeof(Real), sizeof(Line));
      std::ssize(tile) < lines)
    tile = std::vector<Line>(lines);
  return reinterpret_cast<Real *>(tile.data());
}

template <typename Real>
Matrix<Real> loadMatrix(TileSlot slot, FloatPointer from, int64_t rows,
                        int64_t columns, int64_t rowStride,
                        int64_t columnStride) {
  // The stride of a dimension of size 1 can be anything.
  if (columns == 1)
    columnStride = 1;
  if (rows == 1)
    rowStride = columnStride == 1 ? columns : 1;
  if (rowStride == 1 && columnStride != 1)
    return loadMatrix<Real>(slot, from, /*rows=*/columns, /*columns=*/rows,
                            /*rowStride=*/columnStride, /*columnStride=*/1)
        .transposed();
  // oneDNN computes offsets within a matrix in 32 bits.
  if (from.type == kTypeOf<Real> && columnStride == 1 && rowStride >= columns &&
      rows * rowStride <= INT32_MAX / byteWidth(from.type))
    return {static_cast<const Real *>(from.address), rowStride, 1};

  Real *tile = getTile<Real>(slot, rows * columns);
  for (int64_t row = 0; row < rows; ++row)
    loadRow(tile + row * columns, from + row * rowStride, columns,
            columnStride);
  return {tile, columns, 1};
}

template float *getTile(TileSlot, int64_t);
template double *getTile(TileSlot, int64_t);
template Matrix<float> loadMatrix(TileSlot, FloatPointer, int64_t, int64_t,
                                  int64_t, int64_t);
template Matrix<double> loadMatrix(TileSlot, FloatPointer, int64_t, int64_t,
                                   int64_t, int64_t);

/// BLAS's transposition flag and leading dimension.
static std::pair<char, int64_t> describe(Matrix<float> matrix,
                                         int64_t columns) {
  if (matrix.columnStride == 1 && matrix.rowStride >= columns)
    return {'N', matrix.rowStride};
  return {'T', matrix.columnStride};
}

void multiply(float *result, Matrix<float> lhs, Matrix<float> rhs, int64_t m,
              int64_t n, int64_t k, bool accumulate) {
  auto [lhsFlag, lhsLeading] = describe(lhs, k);
  auto [rhsFlag, rhsLeading] = describe(rhs, n);
  dnnl_status_t status =
      dnnl_sgemm(lhsFlag, rhsFlag, m, n, k, 1, lhs.data, lhsLeading, rhs.data,
                 rhsLeading, accumulate ? 1 : 0, result, n);
  if (status != dnnl_success)
    throw Error(status == dnnl_out_of_memory ? AUTOCHUNK_OUT_OF_MEMORY
                                             : AUTOCHUNK_DEVICE_ERROR,
                "oneDNN's matrix product failed with status ", status);
}

/// oneDNN has no f64. The innermost loop follows the unit stride of `rhs`.
AUTOCHUNK_VECTORIZED
static void addRowProduct(double *result, const double *row, int64_t stride,
                          Matrix<double> rhs, int64_t n, int64_t k) {
  if (rhs.columnStride == 1) {
    for (int64_t inner = 0; inner < k; ++inner) {
      double factor = row[inner * stride];
      const double *rhsRow = rhs.data + inner * rhs.rowStride;
      for (int64_t column = 0; column < n; ++column)
        result[column] += factor * rhsRow[column];
    }
    return;
  }
  for (int64_t column = 0; column < n; ++column) {
    const double *rhsColumn = rhs.data + column * rhs.columnStride;
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t inner = 0; inner < k; ++inner)
      sum += row[inner * stride] * rhsColumn[inner];
    result[column] += sum;
  }
}

void multiply(double *result, Matrix<double> lhs, Matrix<double> rhs, int64_t m,
              int64_t n, int64_t k, bool accumulate) {
  if (!accumulate)
    std::fill_n(result, m * n, 0);
  for (int64_t row = 0; row < m; ++row)
    addRowProduct(result + row * n, lhs.data + row * lhs.rowStride,
                  lhs.columnStride, rhs, n, k);
}

/// exp(x) for x <= 0 or NaN, within two units in the last place, and without
/// branches. Zero where the result would be subnormal.
[[gnu::always_inline]] static inline float expOfNegative(float x) {
  // x = n ln 2 + r. Adding kRound leaves the integer n in the lowest bits.
  constexpr float kRound = 0x1.8p23F, kLn2High = 0.693359375F,
                  kLn2Low = -2.12194440e-4F;
  float rounded = x * std::numbers::log2e_v<float> + kRound;
  float n = rounded - kRound;
  float r = x - n * kLn2High - n * kLn2Low;
  float series = 1.F / 5040;
  series = series * r + 1.F / 720;
  series = series * r + 1.F / 120;
  series = series * r + 1.F / 24;
  series = series * r + 1.F / 6;
  series = series * r + 1.F / 2;
  series = series * r + 1;
  series = series * r + 1;
  auto power =
      std::bit_cast<float>((std::bit_cast<uint32_t>(rounded) + 127) << 23);
  return x < -87 ? 0 : series * power;
}

AUTOCHUNK_VECTORIZED
static float exponentiateRow(float *scores, int64_t count, float shift) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < count; ++i) {
    scores[i] = expOfNegative(scores[i] - shift);
    sum += scores[i];
  }
  return sum;
}

float exponentiate(float *scores, int64_t count, float shift) {
  return exponentiateRow(scores, count, shift);
}

double exponentiate(double *scores, int64_t count, double shift) {
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) {
    scores[i] = std::exp(scores[i] - shift);
    sum += scores[i];
  }
  return sum;
}

} // namespace autochunk::rt::cpu
