//===- TiledProduct.h - Products, one result tile to a thread -------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CPU_TILEDPRODUCT_H
#define AUTOCHUNK_LIB_RUNTIME_CPU_TILEDPRODUCT_H

#include "Epilogue.h"
#include "Parallel.h"

#include <algorithm>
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
  virtual void finish(int64_t index, Block<Real> block) const = 0;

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
    finish(index, {result, columns.size, rows.begin, columns.begin, rows.size,
                   columns.size});
  }

  int64_t batch, m, n, k, kStep;
};

} // namespace autochunk::rt::cpu

#endif // AUTOCHUNK_LIB_RUNTIME_CPU_TILEDPRODUCT_H
