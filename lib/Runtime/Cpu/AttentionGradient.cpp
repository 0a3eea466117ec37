//===- AttentionGradient.cpp - Attention's backward pass ------------------===//
//
// With the weights P = softmax(S) and their gradient dP = dO * V', that of the
// scores is dS = P (dP - D), where D is each row's sum of dO O. A first pass
// finds each query's statistics, and then dQ = scale * dS * K. A second finds
// dK = scale * dS' * Q and dV = P' * dO. No sum is shared between threads.
//
//===----------------------------------------------------------------------===//

#include "Operations.h"
#include "TiledProduct.h"

#include <cmath>

#include <vector>

namespace autochunk::rt::cpu {

/// Turns a row of exponentials into P, and its dP into scale * dS.
AUTOCHUNK_VECTORIZED
static void weigh(float *weights, float *slopes, int64_t count, float share,
                  float delta, float scale) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    weights[i] *= share;
    slopes[i] = scale * weights[i] * (slopes[i] - delta);
  }
}

namespace {

constexpr int64_t kSide = 128;

/// A query's weights are exp(score - maximum) / total.
struct Statistics {
  float maximum, total, delta;
};

/// The work of one thread, which lies within one of the batch.
class Tiles {
public:
  Tiles(const AttentionGradientProblem &problem,
        const AttentionGradientOperands &o, Workspace workspace, int64_t batch)
      : p(problem.attention), o(o), batch(batch), rows(problem.countRows()),
        statistics(static_cast<Statistics *>(workspace.data) +
                   batch * p.heads * p.queries) {}

  void computeQueries(int64_t head, Range queries) {
    findStatistics(head, queries);
    std::vector<float> sums(queries.size * p.headSize);
    forEachTile(countVisible(queries), [&](Range keys) {
      differentiate(head, queries, keys);
      multiply(sums.data(), {slopes.data(), keys.size, 1},
               load(TileSlot::Rhs, o.key, p.keyStrides, head / sharing, keys),
               queries.size, p.headSize, keys.size, /*accumulate=*/true);
    });
    store(sums, head / sharing, head % sharing * p.queries + queries.begin);
  }

  void computeKeys(int64_t keyHead, Range keys) {
    std::vector<float> ofKeys(keys.size * p.headSize), ofValues = ofKeys;
    for (int64_t head = keyHead * sharing; head < (keyHead + 1) * sharing;
         ++head)
      forEachTile(p.queries, [&](Range queries) {
        if (countVisible(queries) <= keys.begin)
          return;
        differentiate(head, queries, keys);
        auto add = [&](std::vector<float> &sums,
                       const std::vector<float> &matrix, const void *operand,
                       const int64_t *strides) {
          multiply(sums.data(),
                   Matrix<float>{matrix.data(), keys.size, 1}.transposed(),
                   load(TileSlot::Rhs, operand, strides, head, queries),
                   keys.size, p.headSize, queries.size, /*accumulate=*/true);
        };
        add(ofKeys, slopes, o.query, p.queryStrides);
        add(ofValues, scores, o.gradient, packed);
      });
    store(ofKeys, keyHead, sharing * p.queries + keys.begin);
    store(ofValues, keyHead, sharing * p.queries + p.keys + keys.begin);
  }

private:
  static void forEachTile(int64_t count, auto visit) {
    for (int64_t begin = 0; begin < count; begin += kSide)
      visit(Range{begin, std::min(kSide, count - begin)});
  }

  int64_t countVisible(Range queries) const {
    return p.causal ? std::min(p.keys, queries.end()) : p.keys;
  }

  Matrix<float> load(TileSlot slot, const void *operand, const int64_t *strides,
                     int64_t head, Range tokens) const {
    int64_t offset =
        batch * strides[0] + tokens.begin * strides[1] + head * strides[2];
    return loadMatrix<float>(slot, FloatPointer{p.type, operand} + offset,
                             tokens.size, p.headSize, strides[1], 1);
  }

  void store(const std::vector<float> &sums, int64_t keyHead,
             int64_t top) const {
    for (int64_t row = 0; row * p.headSize < std::ssize(sums); ++row)
      storeRow(p.type, o.output,
               ((batch * rows + top + row) * p.keyHeads + keyHead) * p.headSize,
               &sums[row * p.headSize], p.headSize);
  }

  void score(int64_t head, Range queries, Range keys) {
    multiply(scores.data(),
             load(TileSlot::Lhs, o.query, p.queryStrides, head, queries),
             load(TileSlot::Rhs, o.key, p.keyStrides, head / sharing, keys)
                 .transposed(),
             queries.size, keys.size, p.headSize, /*accumulate=*/false);
    float bias[kSide] = {};
    for (int64_t query = queries.begin; query < queries.end(); ++query) {
      if (const int64_t *s = p.biasStrides[0]; p.numBiases)
        loadRow(
            bias,
            FloatPointer{p.type, o.bias} +
                (batch * s[0] + head * s[1] + query * s[2] + keys.begin * s[3]),
            keys.size, s[3]);
      float *row = &scores[(query - queries.begin) * keys.size];
      int64_t seen =
          p.causal ? std::clamp<int64_t>(query + 1 - keys.begin, 0, keys.size)
                   : keys.size;
      std::transform(
          row, row + seen, bias, row,
          [scale = scale](float x, float term) { return x * scale + term; });
      std::fill(row + seen, row + keys.size, -INFINITY);
    }
  }

  void findStatistics(int64_t head, Range queries) {
    Statistics *all = statistics + head * p.queries + queries.begin;
    Matrix<float> result = load(TileSlot::Lhs, o.result, packed, head, queries);
    Matrix<float> gradient =
        load(TileSlot::Rhs, o.gradient, packed, head, queries);
    for (int64_t row = 0; row < queries.size; ++row) {
      const float *first = result.data + row * result.rowStride;
      all[row] = {std::numeric_limits<float>::lowest(), 0,
                  std::inner_product(first, first + p.headSize,
                                     gradient.data + row * gradient.rowStride,
                                     0.F)};
    }
    forEachTile(countVisible(queries), [&](Range keys) {
      score(head, queries, keys);
      for (int64_t row = 0; row < queries.size; ++row) {
        float *first = &scores[row * keys.size];
        float maximum = findMaximum(first, keys.size, all[row].maximum);
        all[row].total = all[row].total * std::exp(all[row].maximum - maximum) +
                         exponentiate(first, keys.size, maximum);
        all[row].maximum = maximum;
      }
    });
  }

  /// Leaves P in `scores`, and scale * dS in `slopes`.
  void differentiate(int64_t head, Range queries, Range keys) {
    score(head, queries, keys);
    multiply(slopes.data(),
             load(TileSlot::Lhs, o.gradient, packed, head, queries),
             load(TileSlot::Rhs, o.value, p.valueStrides, head / sharing, keys)
                 .transposed(),
             queries.size, keys.size, p.headSize, /*accumulate=*/false);
    for (int64_t row = 0; row < queries.size; ++row) {
      auto [maximum, total, delta] =
          statistics[head * p.queries + queries.begin + row];
      exponentiate(&scores[row * keys.size], keys.size, maximum);
      float share = total == 0 ? 0 : 1 / total;
      weigh(&scores[row * keys.size], &slopes[row * keys.size], keys.size,
            share, delta, scale);
    }
  }

  const AttentionProblem &p;
  const AttentionGradientOperands &o;
  int64_t batch, rows, sharing = p.heads / p.keyHeads;
  int64_t packed[3] = {p.queries * p.heads * p.headSize, p.heads *p.headSize,
                       p.headSize};
  float scale = static_cast<float>(p.scale);
  /// [head, query].
  Statistics *statistics;
  std::vector<float> scores = std::vector<float>(kSide * kSide),
                     slopes = scores;
};

} // namespace

void attentionGradient(const AttentionGradientProblem &problem,
                       const AttentionGradientOperands &operands,
                       Workspace workspace) {
  const AttentionProblem &p = problem.attention;
  auto runPass = [&](auto compute, int64_t heads, int64_t tokens) {
    int64_t tiles = ceilDiv(tokens, kSide);
    parallelFor(p.batch * heads * tiles, [&](int64_t job) {
      int64_t begin = job % tiles * kSide;
      std::invoke(
          compute, Tiles(problem, operands, workspace, job / tiles / heads),
          job / tiles % heads, Range{begin, std::min(kSide, tokens - begin)});
    });
  };
  runPass(&Tiles::computeQueries, p.heads, p.queries);
  runPass(&Tiles::computeKeys, p.keyHeads, p.keys);
}

} // namespace autochunk::rt::cpu
