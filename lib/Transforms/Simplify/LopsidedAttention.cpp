//===- LopsidedAttention.cpp - Attention that is better written out -------===//
//
// The fused op is chunked along its batch, heads and queries. Where the memory
// lies along the keys or the features instead, it becomes two products and a
// softmax again, whose sums merge across chunks.
//
//===----------------------------------------------------------------------===//

#include "Rewrites.h"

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

static Value writeOutAttention(AttentionOp op, GraphBuilder &b) {
  if (!isLopsided(op))
    return {};
  // The queries of the heads that share a key head are rows of one product.
  int64_t batch = shapeOf(op)[0], queries = shapeOf(op)[1],
          heads = shapeOf(op)[2];
  int64_t keys = shapeOf(op.getKey())[1], keyHeads = shapeOf(op.getKey())[2];
  auto rowsOf = [&](Value value) {
    return b.reshape(value, {batch, keyHeads, heads / keyHeads * queries,
                             shapeOf(value).back()});
  };
  Type real = computeType(elementOf(op));
  Value scores = b.matmul(rowsOf(b.transpose(op.getQuery(), {0, 2, 1, 3})),
                          b.transpose(op.getKey(), {0, 2, 3, 1}));
  scores.setType(typeOf(scores).clone(real));
  scores = b.reshape(scores, {batch, heads, queries, keys});
  scores = b.mul(scores, b.scalar(op.getScale().convertToDouble(), real));
  for (Value bias : op.getBiases())
    scores = b.add(scores, b.cast(bias, real));
  // A softmax, whose statistics also tell the rows that are all masked.
  Value stack = b.reduce(Reducer::ExpSum, scores, 3);
  auto statistic = [&](int64_t index) {
    return b.reshape(b.narrow(stack, 0, index, 1), shapeOf(stack).drop_front());
  };
  Value most = statistic(0), sum = statistic(1);
  // As in the fused op, half weights are rounded before they are divided.
  Value weights =
      b.cast(b.map(Function::Exp, b.sub(scores, most)), elementOf(op));
  Value result =
      b.matmul(rowsOf(weights), b.transpose(op.getValue(), {0, 2, 1, 3}));
  result.setType(typeOf(result).clone(real));
  result =
      b.div(b.reshape(result, {batch, heads, queries, shapeOf(op)[3]}), sum);
  if (op.getZeroMasked()) {
    Value isLeast = b.map(Function::Eq, {most, b.scalar(-INFINITY, real)});
    Value isMasked =
        b.map(Function::And, {isLeast, b.map(Function::Eq, {sum, sum})});
    result = b.map(Function::Select, {isMasked, b.scalar(0, real), result});
  }
  return b.transpose(b.cast(result, elementOf(op)), {0, 2, 1, 3});
}

void autochunk::addLopsidedAttentionRewrites(RewritePatternSet &patterns) {
  addRewrite(patterns, writeOutAttention);
}
