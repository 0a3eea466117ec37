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

Value autochunk::writeOutAttention(AttentionOp op, GraphBuilder &b) {
  int64_t last = rankOf(op) - 1;
  int64_t queries = shapeOf(op)[last - 2], heads = shapeOf(op)[last - 1];
  int64_t keys = shapeOf(op.getKey())[last - 2],
          keyHeads = shapeOf(op.getKey())[last - 1];
  auto reshape = [&](Value value, ArrayRef<int64_t> inner) {
    Shape shape(shapeOf(value).drop_back(3));
    llvm::append_range(shape, inner);
    return b.reshape(value, shape);
  };
  auto transpose = [&](Value value, ArrayRef<int64_t> inner) {
    Shape order = llvm::to_vector<5>(llvm::seq(last - 2));
    for (int64_t dim : inner)
      order.push_back(last - 2 + dim);
    return b.transpose(value, order);
  };
  // The queries of the heads that share a key head are rows of one product.
  auto rowsOf = [&](Value value) {
    return reshape(
        value, {keyHeads, heads / keyHeads * queries, shapeOf(value).back()});
  };
  Type real = computeType(elementOf(op));
  Value scores = b.matmul(rowsOf(transpose(op.getQuery(), {1, 0, 2})),
                          transpose(op.getKey(), {1, 2, 0}));
  scores.setType(typeOf(scores).clone(real));
  scores = reshape(scores, {heads, queries, keys});
  scores = b.mul(scores, b.scalar(op.getScale().convertToDouble(), real));
  for (Value bias : op.getBiases())
    scores = b.add(scores, b.cast(bias, real));
  if (op.getCausal()) {
    Type index = b.builder.getI64Type();
    Value own = b.add(b.iota({queries, 1}, 0, index),
                      b.scalar(static_cast<double>(op.getPast()), index));
    Value isSeen = b.map(Function::Le, {b.iota({1, keys}, 1, index), own});
    scores =
        b.map(Function::Select, {isSeen, scores, b.scalar(-INFINITY, real)});
  }
  // A softmax, whose statistics also tell the rows that are all masked.
  Value stack = b.reduce(Reducer::ExpSum, scores, last);
  auto statistic = [&](int64_t index) {
    return b.reshape(b.narrow(stack, 0, index, 1), shapeOf(stack).drop_front());
  };
  Value most = statistic(0), sum = statistic(1);
  // As in the fused op, half weights are rounded before they are divided.
  Value weights =
      b.cast(b.map(Function::Exp, b.sub(scores, most)), elementOf(op));
  Value result = b.matmul(rowsOf(weights), transpose(op.getValue(), {1, 0, 2}));
  result.setType(typeOf(result).clone(real));
  result = b.div(reshape(result, {heads, queries, shapeOf(op)[last]}), sum);
  if (op.getZeroMasked()) {
    Value isLeast = b.map(Function::Eq, {most, b.scalar(-INFINITY, real)});
    Value isMasked =
        b.map(Function::And, {isLeast, b.map(Function::Eq, {sum, sum})});
    result = b.map(Function::Select, {isMasked, b.scalar(0, real), result});
  }
  return transpose(b.cast(result, elementOf(op)), {1, 0, 2});
}

static Value writeOutLopsided(AttentionOp op, GraphBuilder &b) {
  return isLopsided(op) ? writeOutAttention(op, b) : Value();
}

void autochunk::addLopsidedAttentionRewrites(RewritePatternSet &patterns) {
  addRewrite(patterns, writeOutLopsided);
}
