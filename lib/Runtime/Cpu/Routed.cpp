//===- Routed.cpp - One product for each expert that rows have chosen -----===//

#include "Operations.h"
#include "TiledProduct.h"

#include <span>

namespace autochunk::rt::cpu {
namespace {

template <typename Real>
class ExpertProduct final : public TiledProduct<Real> {
public:
  ExpertProduct(const RoutedProblem &problem, const RoutedOperands &operands,
                int64_t expert, std::span<const int32_t> chosen)
      : TiledProduct<Real>(1, std::ssize(chosen), problem.n, problem.k,
                           ExpertProduct::kDepth),
        problem(problem), operands(operands), expert(expert), chosen(chosen) {}

private:
  Matrix<Real> loadLhs(int64_t, Range rows, Range inner) const override {
    Real *tile = getTile<Real>(TileSlot::Lhs, rows.size * inner.size);
    FloatPointer lhs = FloatPointer{problem.type, operands.lhs} + inner.begin;
    for (int64_t row = 0; row < rows.size; ++row)
      loadRow(tile + row * inner.size,
              lhs + chosen[rows.begin + row] / problem.sharing * problem.k,
              inner.size);
    return {tile, inner.size, 1};
  }

  Matrix<Real> loadRhs(int64_t, Range inner, Range columns) const override {
    const int64_t *strides = problem.rhsStrides;
    int64_t offset = expert * strides[0] + inner.begin * strides[1] +
                     columns.begin * strides[2];
    return loadMatrix<Real>(TileSlot::Rhs,
                            FloatPointer{problem.type, operands.rhs} + offset,
                            inner.size, columns.size, strides[1], strides[2]);
  }

  void finish(int64_t, Block<Real> block) const override {
    for (int64_t row = 0; row < block.rows; ++row)
      storeRow(problem.type, operands.output,
               chosen[block.top + row] * problem.n + block.left,
               block.values + row * block.pitch, block.columns);
  }

  const RoutedProblem &problem;
  const RoutedOperands &operands;
  int64_t expert;
  std::span<const int32_t> chosen;
};

} // namespace

void routedMatmul(const RoutedProblem &problem, const RoutedOperands &operands,
                  Workspace workspace) {
  auto routeOf = [&](int32_t row) {
    return static_cast<const int64_t *>(operands.routes)[row];
  };
  std::span rest(static_cast<int32_t *>(workspace.data), problem.rows);
  std::iota(rest.begin(), rest.end(), 0);
  std::ranges::sort(rest, {},
                    [&](int32_t row) { return std::pair(routeOf(row), row); });
  while (!rest.empty()) {
    int64_t route = routeOf(rest.front());
    std::span chosen(rest.begin(),
                     std::ranges::upper_bound(rest, route, {}, routeOf));
    rest = rest.subspan(chosen.size());
    int64_t rowBytes = problem.n * byteWidth(problem.type);
    if (route < 0 || route >= problem.experts)
      for (int32_t row : chosen)
        std::memset(static_cast<std::byte *>(operands.output) + row * rowBytes,
                    0, rowBytes);
    else if (problem.type == DType::F64)
      ExpertProduct<double>(problem, operands, route, chosen).run();
    else
      ExpertProduct<float>(problem, operands, route, chosen).run();
  }
}

} // namespace autochunk::rt::cpu
