//===- TiledProduct.h - Products, one result tile to a thread -------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CPU_TILEDPRODUCT_H
#define AUTOCHUNK_LIB_RUNTIME_CPU_TILEDPRODUCT_H

#include "Parallel.h"
#include "Tiles.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

namespace autochunk::rt::cpu {

/// The numbers from `begin` up to `begin + size`.
struct Range {
  int64_t end() const { return begin + size; }
  int64_t begin, size;
};

inline int64_t getProduct(const int64_t *sizes, int count) {
  return std::reduce(sizes, sizes + count, int64_t{1}, std::multiplies());
}

/// What happens to a product on its way out, while it is still in the cache.
class Epilogue {
public:
  template <typename Problem, typename Operands>
  Epilogue(const Problem &problem, const Operands &operands, DType outputType)
      : type(outputType), bias(problem.hasBias ? operands.bias : nullptr),
        residual(problem.hasResidual ? operands.residual : nullptr),
        output(operands.output), activation(problem.activation) {}
  Epilogue(const FilterGradientProblem &problem,
           const FilterGradientOperands &operands)
      : type(problem.outputType), bias(nullptr),
        residual(problem.hasAccumulator ? operands.accumulator : nullptr),
        output(operands.output), activation(Activation::None) {}

  /// Has `factors` apply, which is a matrix with rows of `length`.
  void setGate(Gate gating, const void *factors, int64_t length) {
    gate = {gating.type, factors};
    rowLength = length;
    elementsPerGateRow = gating.repeats * length;
  }

  /// Finishes and stores `count` results. They belong at element `offset` of
  /// the output, and at element `column` of the bias.
  template <typename Real>
  void apply(Real *row, int64_t count, int64_t offset, int64_t column) const {
    if constexpr (std::is_same_v<Real, float>)
      if (type == DType::F32 && activation <= Activation::Relu &&
          !gate.address) {
        auto at = [](const void *data, int64_t element) {
          return data ? static_cast<const float *>(data) + element : nullptr;
        };
        return finishRow(static_cast<float *>(output) + offset, row,
                         at(bias, column), at(residual, offset),
                         activation == Activation::Relu, count);
      }
    if (bias)
      add(row, FloatPointer{type, bias} + column, count);
    if (gate.address) {
      activate(row, count);
      const Real *factors = viewRow<Real>(
          gate + (offset / elementsPerGateRow * rowLength + column), count);
      std::transform(row, row + count, factors, row, std::multiplies());
    }
    if (residual)
      add(row, FloatPointer{type, residual} + offset, count);
    if (!gate.address)
      activate(row, count);
    storeRow(type, output, offset, row, count);
  }

  /// Keeps a NaN.
  template <typename Real>
  static Real relu(Real x) {
    return x < 0 ? 0 : x;
  }

private:
  template <typename Real>
  void activate(Real *row, int64_t count) const {
    auto apply = [&](auto function) {
      std::transform(row, row + count, row, function);
    };
    if (activation == Activation::Relu)
      apply([](Real x) { return relu(x); });
    else if (activation == Activation::GeluTanh)
      apply(geluTanh<Real>);
    else if (activation == Activation::Gelu)
      apply([](Real x) {
        return x / 2 * std::erfc(-x / std::numbers::sqrt2_v<Real>);
      });
    else if (activation == Activation::Silu)
      apply([](Real x) { return x / (1 + std::exp(-x)); });
  }

  template <typename Real>
  static Real geluTanh(Real x) {
    // (1 + tanh(u)) / 2 is the sigmoid of 2u.
    constexpr auto kScale =
        static_cast<Real>(2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi);
    return x / (1 + std::exp(-kScale * (x + Real(0.044715) * x * x * x)));
  }

  template <typename Real>
  static void add(Real *row, FloatPointer addend, int64_t count) {
    const Real *values = viewRow<Real>(addend, count);
    for (int64_t i = 0; i < count; ++i)
      row[i] += values[i];
  }

  DType type;
  const void *bias, *residual;
  void *output;
  Activation activation;
  FloatPointer gate{};
  int64_t rowLength = 0, elementsPerGateRow = 0;
};

/// `batch` products of an [m, k] matrix with a [k, n] matrix. A subclass says
/// where the operands are and where the results go.
template <typename Real>
class TiledProduct {
public:
  /// A tile of an operand spans `kStep` of the inner dimension.
  TiledProduct(int64_t batch, int64_t m, int64_t n, int64_t k, int64_t kStep)
      : batch(batch), m(m), n(n), k(k), kStep(kStep) {}

  void run() const {
    // The largest tiles that still give every thread some.
    int64_t mTiles = ceilDiv(m, kMaxRows), nTiles = ceilDiv(n, kMaxColumns);
    auto isBalanced = [&, threads = getNumThreads()] {
      int64_t jobs = batch * mTiles * nTiles;
      return jobs % threads == 0 || jobs >= 4 * int64_t{threads};
    };
    while (!isBalanced() && std::max(m / mTiles, n / nTiles) >= 2 * kMinSide)
      ++(m / mTiles > n / nTiles ? mTiles : nTiles);

    parallelFor(batch * mTiles * nTiles, [&](int64_t job) {
      runTile(job / (mTiles * nTiles),
              getShare(m, job / nTiles % mTiles, mTiles),
              getShare(n, job % nTiles, nTiles));
    });
  }

  static constexpr int64_t kMaxRows = 256, kMaxColumns = 512, kMinSide = 32;
  /// The `kStep` to aim for.
  static constexpr int64_t kDepth = 512;

protected:
  ~TiledProduct() = default;

  virtual Matrix<Real> loadLhs(int64_t index, Range rows,
                               Range inner) const = 0;
  virtual Matrix<Real> loadRhs(int64_t index, Range inner,
                               Range columns) const = 0;
  virtual void finishRow(Real *values, int64_t index, int64_t row,
                         Range columns) const = 0;

private:
  /// One of `parts` nearly equal ranges, cut at whole vectors.
  static Range getShare(int64_t size, int64_t part, int64_t parts) {
    auto cut = [&](int64_t i) {
      return i == parts ? size : size * i / parts / 8 * 8;
    };
    return {cut(part), cut(part + 1) - cut(part)};
  }

  void runTile(int64_t index, Range rows, Range columns) const {
    Real *result = getTile<Real>(TileSlot::Result, rows.size * columns.size);
    for (int64_t begin = 0; begin < k; begin += kStep) {
      Range inner{begin, std::min(kStep, k - begin)};
      multiply(result, loadLhs(index, rows, inner),
               loadRhs(index, inner, columns), rows.size, columns.size,
               inner.size, /*accumulate=*/begin > 0);
    }
    for (int64_t row = 0; row < rows.size; ++row)
      finishRow(result + row * columns.size, index, rows.begin + row, columns);
  }

  int64_t batch, m, n, k, kStep;
};

} // namespace autochunk::rt::cpu

#endif // AUTOCHUNK_LIB_RUNTIME_CPU_TILEDPRODUCT_H
