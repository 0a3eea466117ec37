//===- Tiles.h - Matrices that fit a core's cache -------------------------===//
//
// Convolutions, products and attention all come down to products of tiles. A
// tile has the type `Real` in which its problem computes: double for f64, and
// float for the rest.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CPU_TILES_H
#define AUTOCHUNK_LIB_RUNTIME_CPU_TILES_H

#include "autochunk/Runtime/Problems.h"

#include <cstddef>
#include <type_traits>

/// Compiles a function once for each width of vector that matters.
#ifdef __x86_64__
#define AUTOCHUNK_VECTORIZED                                                   \
  __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define AUTOCHUNK_VECTORIZED
#endif

namespace autochunk::rt::cpu {

template <typename Real>
constexpr DType kTypeOf = std::is_same_v<Real, float> ? DType::F32 : DType::F64;

/// A pointer to floats whose type is known only at run time.
struct FloatPointer {
  FloatPointer operator+(int64_t elements) const {
    return {type, static_cast<const std::byte *>(address) +
                      elements * byteWidth(type)};
  }
  DType type;
  const void *address;
};

/// Converts `count` elements, `stride` apart, to a packed row.
void loadRow(float *to, FloatPointer from, int64_t count, int64_t stride = 1);
void loadRow(double *to, FloatPointer from, int64_t count, int64_t stride = 1);

/// Rounds a row to `type`, and stores it at element `offset` of `to`.
void storeRow(DType type, void *to, int64_t offset, const float *from,
              int64_t count);
void storeRow(DType type, void *to, int64_t offset, const double *from,
              int64_t count);

template <typename Real>
struct Matrix {
  Matrix transposed() const { return {data, columnStride, rowStride}; }

  const Real *data;
  int64_t rowStride, columnStride;
};

/// The buffers that each thread keeps, up to a few MiB each.
enum class TileSlot : uint8_t { Lhs, Rhs, Result, Scores, Row };

/// This thread's buffer for `slot`, valid until it is next asked for. It begins
/// on a cache line.
template <typename Real>
Real *getTile(TileSlot slot, int64_t elements);

/// A packed row: `from` itself if it can be, or else a copy in TileSlot::Row.
template <typename Real>
const Real *viewRow(FloatPointer from, int64_t count) {
  if (from.type == kTypeOf<Real>)
    return static_cast<const Real *>(from.address);
  Real *row = getTile<Real>(TileSlot::Row, count);
  loadRow(row, from, count);
  return row;
}

/// A matrix that `multiply` accepts: `from` itself if it can be, or else a copy
/// in `slot`.
template <typename Real>
Matrix<Real> loadMatrix(TileSlot slot, FloatPointer from, int64_t rows,
                        int64_t columns, int64_t rowStride,
                        int64_t columnStride);

/// Stores or adds lhs[m, k] * rhs[k, n] to the packed result[m, n].
void multiply(float *result, Matrix<float> lhs, Matrix<float> rhs, int64_t m,
              int64_t n, int64_t k, bool accumulate);
void multiply(double *result, Matrix<double> lhs, Matrix<double> rhs, int64_t m,
              int64_t n, int64_t k, bool accumulate);

/// Turns scores of at most `shift` into exp(score - shift), and returns their
/// sum.
float exponentiate(float *scores, int64_t count, float shift);
double exponentiate(double *scores, int64_t count, double shift);

/// The largest of `maximum` and the scores that are not NaN. Compilers do not
/// vectorise a plain loop for that.
template <typename Real>
Real findMaximum(const Real *scores, int64_t count, Real maximum) {
  using Vector [[gnu::vector_size(16)]] = Real;
  constexpr int64_t kLanes = sizeof(Vector) / sizeof(Real);
  const Vector start = Vector{} + maximum;
  Vector maxima[] = {start, start, start, start};
  for (; count >= 4 * kLanes; count -= 4 * kLanes) {
    for (Vector &best : maxima) {
      Vector next;
      __builtin_memcpy(&next, scores, sizeof next);
      best = next > best ? next : best;
      scores += kLanes;
    }
  }
  for (const Vector &best : maxima)
    for (int64_t lane = 0; lane < kLanes; ++lane)
      maximum = std::max<Real>(maximum, +best[lane]);
  for (int64_t i = 0; i < count; ++i)
    maximum = std::max(maximum, scores[i]);
  return maximum;
}

} // namespace autochunk::rt::cpu

#endif // AUTOCHUNK_LIB_RUNTIME_CPU_TILES_H
