//===- Attention.cpp - Attention that never stores its scores -------------===//
//
// A thread takes a block of one head's queries and streams the keys past it.
// Each query keeps the largest score so far and the sum of the exponentials
// below it; when that maximum rises, what has been summed is scaled down.
//
//===----------------------------------------------------------------------===//

#include "Operations.h"
#include "TiledProduct.h"

#include <array>
#include <cmath>
#include <limits>

namespace autochunk::rt::cpu {

static constexpr int64_t kMaxQueries = 128, kKeys = 256;

namespace {

/// The work of one thread.
template <typename Real>
class QueryBlock {
public:
  QueryBlock(const AttentionProblem &problem, const AttentionOperands &operands,
             int64_t batch, int64_t head, Range queries)
      : problem(problem), operands(operands), batch(batch), head(head),
        keyHead(head / (problem.heads / problem.keyHeads)), queries(queries),
        result(
            getTile<Real>(TileSlot::Result, queries.size * problem.valueSize)) {
    maxima.fill(kMinusInfinity);
  }

  void run() {
    Matrix<Real> query =
        load(TileSlot::Lhs, operands.query, problem.queryStrides, head, queries,
             problem.headSize);
    Real *scores = getTile<Real>(TileSlot::Scores, queries.size * kKeys);
    int64_t visible =
        problem.causal
            ? std::min(problem.keys, problem.getDiagonal() + queries.end())
            : problem.keys;
    for (int64_t begin = 0; begin < visible; begin += kKeys) {
      Range keys{begin, std::min(kKeys, visible - begin)};
      Matrix<Real> key = load(TileSlot::Rhs, operands.key, problem.keyStrides,
                              keyHead, keys, problem.headSize);
      multiply(scores, query, key.transposed(), queries.size, keys.size,
               problem.headSize, /*accumulate=*/false);
      for (int64_t row = 0; row < queries.size; ++row)
        weigh(scores + row * keys.size, row, keys);
      Matrix<Real> value =
          load(TileSlot::Rhs, operands.value, problem.valueStrides, keyHead,
               keys, problem.valueSize);
      multiply(result, {scores, keys.size, 1}, value, queries.size,
               problem.valueSize, keys.size, /*accumulate=*/begin > 0);
    }
    for (int64_t row = 0; row < queries.size; ++row)
      store(row);
  }

private:
  static constexpr Real kMinusInfinity = -std::numeric_limits<Real>::infinity();

  Matrix<Real> load(TileSlot slot, const void *operand, const int64_t *strides,
                    int64_t ofHead, Range tokens, int64_t features) const {
    int64_t offset =
        batch * strides[0] + tokens.begin * strides[1] + ofHead * strides[2];
    return loadMatrix<Real>(slot, FloatPointer{problem.type, operand} + offset,
                            tokens.size, features, strides[1], 1);
  }

  /// Turns one query's products with `keys` into the weights of their values.
  void weigh(Real *scores, int64_t row, Range keys) {
    int64_t query = queries.begin + row;
    int64_t count =
        problem.causal
            ? std::clamp<int64_t>(
                  problem.getDiagonal() + query + 1 - keys.begin, 0, keys.size)
            : keys.size;
    std::fill(scores + count, scores + keys.size, 0);
    scale(scores, count, static_cast<Real>(problem.scale));
    for (int i = 0; i < problem.numBiases; ++i) {
      const int64_t *strides = problem.biasStrides[i];
      int64_t offset = batch * strides[0] + head * strides[1] +
                       query * strides[2] + keys.begin * strides[3];
      Real *bias = getTile<Real>(TileSlot::Row, kKeys);
      loadRow(bias, FloatPointer{problem.type, operands.biases[i]} + offset,
              count, strides[3]);
      std::transform(scores, scores + count, bias, scores, std::plus());
    }

    Real maximum = findMaximum(scores, count, maxima[row]);
    if (keys.begin > 0 && maximum != maxima[row]) {
      Real decay = std::exp(maxima[row] - maximum);
      sums[row] *= decay;
      scale(result + row * problem.valueSize, problem.valueSize, decay);
    }
    maxima[row] = maximum;
    // Keys that are all masked so far must weigh zero, and not NaN.
    sums[row] +=
        exponentiate(scores, count, maximum == kMinusInfinity ? 0 : maximum);
  }

  void store(int64_t row) {
    Real *values = result + row * problem.valueSize;
    if (sums[row] != 0 || !problem.zeroMaskedRows)
      scale(values, problem.valueSize, 1 / sums[row]);
    int64_t token = batch * problem.queries + queries.begin + row;
    storeRow(problem.type, operands.output,
             (token * problem.heads + head) * problem.valueSize, values,
             problem.valueSize);
  }

  static void scale(Real *values, int64_t count, Real factor) {
    for (int64_t i = 0; i < count; ++i)
      values[i] *= factor;
  }

  const AttentionProblem &problem;
  const AttentionOperands &operands;
  int64_t batch, head, keyHead;
  Range queries;
  Real *result;
  std::array<Real, kMaxQueries> maxima, sums{};
};

} // namespace

void attention(const AttentionProblem &problem,
               const AttentionOperands &operands) {
  const int64_t heads = problem.batch * problem.heads;
  int64_t size = kMaxQueries;
  while (size > 16 && heads * ceilDiv(problem.queries, size) < getNumThreads())
    size /= 2;
  const int64_t blocks = ceilDiv(problem.queries, size);
  parallelFor(heads * blocks, [&](int64_t job) {
    // Later queries first: under a causal mask they take longest.
    int64_t begin = (blocks - 1 - job % blocks) * size;
    Range queries{begin, std::min(size, problem.queries - begin)};
    int64_t batch = job / blocks / problem.heads;
    int64_t head = job / blocks % problem.heads;
    if (problem.type == DType::F64)
      QueryBlock<double>(problem, operands, batch, head, queries).run();
    else
      QueryBlock<float>(problem, operands, batch, head, queries).run();
  });
}

} // namespace autochunk::rt::cpu
