//===- LopsidedAttention.cpp - Attention that is better written out -------===//
//
// The fused op is chunked along its batch, heads and queries. Where the memory
// lies along the keys or the features instead, it becomes two products and a
// softmax again, whose sums merge across chunks.
//
//===----------------------------------------------------------------------===//

#include "Rewrites.h"

#include "autochunk/Analysis/Target.h"

#include <cmath>

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

/// Whether the scores are small beside what they are made of: a few queries on
/// many keys, or attention across channels, whose features are pixels. The
/// fused op would then need its largest tensors whole, and leave a GPU mostly
/// idle.
static bool isLopsided(AttentionOp op) {
  constexpr int64_t kLong = 2048, kLeastRatio = 16, kMostGrowth = 4;
  int64_t queries = shapeOf(op)[1], keys = shapeOf(op.getKey())[1];
  int64_t features = shapeOf(op.getKey())[3];
  if (op.getCausal() || rankOf(op) != 4)
    return false;
  if (features >= kLong && features >= std::max(queries, keys))
    return true;
  // Keys that come from the caller, as a cache's do, are whole in any case.
  Operation *source = op.getKey().getDefiningOp();
  while (isa_and_nonnull<ViewOpInterface, CastOp>(source))
    source = source->getOperand(0).getDefiningOp();
  int64_t scores = sizeOf(op) / shapeOf(op)[3] * keys;
  return source && !isa<WeightOp, ConcatOp, ScatterOp>(source) &&
         keys >= std::max(kLong, kLeastRatio * queries) &&
         scores <= kMostGrowth * (sizeOf(op.getKey()) + sizeOf(op.getValue()));
}

namespace {
/// An attention's scores, as [batch..., head, query, key].
class Scores {
public:
  Scores(Value query, Value key, GraphBuilder &b)
      : b(b), last(rankOf(query) - 1), queries(shapeOf(query)[last - 2]),
        heads(shapeOf(query)[last - 1]), keyHeads(shapeOf(key)[last - 1]),
        real(computeType(elementOf(query))) {}

  Value transpose(Value value, ArrayRef<int64_t> inner) {
    Shape order = llvm::to_vector<5>(llvm::seq(last - 2));
    for (int64_t dim : inner)
      order.push_back(last - 2 + dim);
    return b.transpose(value, order);
  }
  /// Between [token, head, feature] and [head, token, feature].
  Value swapHeads(Value value) { return transpose(value, {1, 0, 2}); }

  /// The queries of the heads that share a key head are rows of one product.
  Value toRows(Value value) {
    return reshape(
        value, {keyHeads, heads / keyHeads * queries, shapeOf(value).back()});
  }
  Value multiplyWide(Value lhs, Value rhs) {
    Value product = b.matmul(lhs, rhs);
    product.setType(typeOf(product).clone(real));
    return product;
  }
  /// [head, query, n] times [key head, n, m].
  Value multiply(Value lhs, Value rhs) {
    return reshape(multiplyWide(toRows(lhs), rhs),
                   {heads, queries, shapeOf(rhs).back()});
  }

  /// Sets the three values below.
  template <typename OpT>
  void exponentiate(OpT op, ValueRange biases, int64_t past) {
    Value scores =
        multiply(swapHeads(op.getQuery()), transpose(op.getKey(), {1, 2, 0}));
    scores = b.mul(scores, b.scalar(op.getScale().convertToDouble(), real));
    for (Value bias : biases)
      scores = b.add(scores, b.cast(bias, real));
    if (op.getCausal()) {
      Type index = b.builder.getI64Type();
      Value own = b.add(b.iota({queries, 1}, 0, index),
                        b.scalar(static_cast<double>(past), index));
      Value isSeen = b.map(
          Function::Le, {b.iota({1, shapeOf(scores).back()}, 1, index), own});
      scores =
          b.map(Function::Select, {isSeen, scores, b.scalar(-INFINITY, real)});
    }
    Value stack = b.reduce(Reducer::ExpSum, scores, last);
    auto statistic = [&](int64_t index) {
      return b.reshape(b.narrow(stack, 0, index, 1),
                       shapeOf(stack).drop_front());
    };
    most = statistic(0);
    sum = statistic(1);
    powers = b.map(Function::Exp, b.sub(scores, most));
  }

  /// Zeros in the rows that are all masked.
  Value clearMasked(Value value) {
    Value isLeast = b.map(Function::Eq, {most, b.scalar(-INFINITY, real)});
    Value isMasked =
        b.map(Function::And, {isLeast, b.map(Function::Eq, {sum, sum})});
    return b.map(Function::Select, {isMasked, b.scalar(0, real), value});
  }

  /// Each row's largest score, the exponentials below it, and their sum.
  Value most, powers, sum;

private:
  Value reshape(Value value, ArrayRef<int64_t> inner) {
    Shape shape(shapeOf(value).drop_back(3));
    llvm::append_range(shape, inner);
    return b.reshape(value, shape);
  }

  GraphBuilder &b;
  int64_t last, queries, heads, keyHeads;
  Type real;
};
} // namespace

Value autochunk::writeOutAttention(AttentionOp op, GraphBuilder &b) {
  Scores scores(op.getQuery(), op.getKey(), b);
  scores.exponentiate(op, op.getBiases(), op.getPast());
  // As in the fused op, half weights are rounded before they are divided.
  Value weights = b.cast(scores.powers, elementOf(op));
  Value result = b.div(
      scores.multiply(weights, scores.swapHeads(op.getValue())), scores.sum);
  if (op.getZeroMasked())
    result = scores.clearMasked(result);
  return scores.swapHeads(b.cast(result, elementOf(op)));
}

Value autochunk::writeOutAttention(AttentionGradientOp op, GraphBuilder &b) {
  Scores scores(op.getQuery(), op.getKey(), b);
  scores.exponentiate(op, op.getOperands().drop_front(5), /*past=*/0);
  Value weights = scores.clearMasked(b.div(scores.powers, scores.sum));
  Value gradient = scores.swapHeads(op.getGradient());
  Value ofWeights =
      scores.multiply(gradient, scores.transpose(op.getValue(), {1, 2, 0}));
  Value mean = b.reduce(Reducer::Sum, b.mul(weights, ofWeights), 3);
  Value ofScores = b.mul(weights, b.sub(ofWeights, mean));

  auto toRows = [&](Value matrix) {
    return scores.toRows(b.cast(matrix, elementOf(op)));
  };
  auto sumOverQueries = [&](Value matrix, Value tokens) {
    return scores.multiplyWide(scores.transpose(toRows(matrix), {0, 2, 1}),
                               scores.toRows(tokens));
  };
  auto finish = [&](Value sums, double scale) {
    return scores.swapHeads(
        b.cast(b.mul(sums, b.scalarFor(scale, sums)), elementOf(op)));
  };
  double scale = op.getScale().convertToDouble();
  Value ofQuery = finish(
      scores.multiplyWide(toRows(ofScores), scores.swapHeads(op.getKey())),
      scale);
  Value ofKey =
      finish(sumOverQueries(ofScores, scores.swapHeads(op.getQuery())), scale);
  return b.concat(
      {ofQuery, ofKey, finish(sumOverQueries(weights, gradient), 1)}, 1);
}

static Value writeOutLopsided(AttentionOp op, GraphBuilder &b) {
  return isLopsided(op) ? writeOutAttention(op, b) : Value();
}

/// Only the CPU has a kernel for f32.
static Value writeOutWide(AttentionGradientOp op, GraphBuilder &b) {
  bool isCuda = Target::of(op->getParentOfType<ModuleOp>()).isCuda();
  return isCuda && !isHalf(elementOf(op)) ? writeOutAttention(op, b) : Value();
}

void autochunk::addLopsidedAttentionRewrites(RewritePatternSet &patterns) {
  addRewrite(patterns, writeOutLopsided);
  addRewrite(patterns, writeOutWide);
}
