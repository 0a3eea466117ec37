//===- Matmul.cpp - Batched matrix products -------------------------------===//

#include "Operations.h"
#include "TiledProduct.h"

namespace autochunk::rt::cpu {
namespace {

template <typename Real>
class Matmul final : public TiledProduct<Real> {
public:
  Matmul(const MatmulProblem &problem, const MatmulOperands &operands)
      : TiledProduct<Real>(getProduct(problem.batch, problem.batchRank),
                           problem.m, problem.n, problem.k, Matmul::kDepth),
        problem(problem), operands(operands), epilogue(problem, operands) {}
  Matmul(const GatedMatmulProblem &problem, const GatedMatmulOperands &operands)
      : Matmul(problem.product, operands.getUngated()) {
    epilogue.gate = {problem.gate.type, operands.gate};
    epilogue.gateRepeats = problem.gate.repeats;
  }

private:
  Matrix<Real> load(TileSlot slot, const void *operand, const int64_t *strides,
                    int64_t index, Range rows, Range columns) const {
    int64_t rowStride = strides[problem.batchRank];
    int64_t columnStride = strides[problem.batchRank + 1];
    int64_t offset = rows.begin * rowStride + columns.begin * columnStride;
    for (int dim = problem.batchRank - 1; dim >= 0; --dim) {
      offset += index % problem.batch[dim] * strides[dim];
      index /= problem.batch[dim];
    }
    return loadMatrix<Real>(slot, FloatPointer{problem.type, operand} + offset,
                            rows.size, columns.size, rowStride, columnStride);
  }

  Matrix<Real> loadLhs(int64_t index, Range rows, Range inner) const override {
    return load(TileSlot::Lhs, operands.lhs, problem.lhsStrides, index, rows,
                inner);
  }

  Matrix<Real> loadRhs(int64_t index, Range inner,
                       Range columns) const override {
    return load(TileSlot::Rhs, operands.rhs, problem.rhsStrides, index, inner,
                columns);
  }

  void finish(int64_t index, Block<Real> block) const override {
    block.top += index * (problem.m + problem.getSpacing().gap);
    epilogue.apply(block);
  }

  const MatmulProblem &problem;
  MatmulOperands operands;
  Epilogue epilogue;
};

} // namespace

void matmul(const MatmulProblem &problem, const MatmulOperands &operands) {
  if (problem.type == DType::F64)
    Matmul<double>(problem, operands).run();
  else
    Matmul<float>(problem, operands).run();
}

void matmul(const GatedMatmulProblem &problem,
            const GatedMatmulOperands &operands) {
  if (problem.product.type == DType::F64)
    Matmul<double>(problem, operands).run();
  else
    Matmul<float>(problem, operands).run();
}

} // namespace autochunk::rt::cpu
