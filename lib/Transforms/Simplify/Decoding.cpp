//===- Decoding.cpp - Reading a cache of keys and values in place ---------===//
//
//   attention(q, select(isNew, k, keys), select(isNew, v, values))
//     =>  decode(q, keys, values) with (k, v) at isNew
//
// That is one token's step of generation, which would otherwise copy the cache
// to put its own key and value in.
//
//===----------------------------------------------------------------------===//

#include "Rewrites.h"

#include "autochunk/Runtime/Library/Decode.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

namespace {
/// A cache that has one token laid over it, as attention's operand.
struct Overlay {
  Value isNew, token, cache;
  /// That of the transpose from the three to [batch, key, head, feature].
  Shape order;

  static std::optional<Overlay> match(Value value);
};
} // namespace

std::optional<Overlay> Overlay::match(Value value) {
  auto transpose = value.getDefiningOp<TransposeOp>();
  Shape order =
      transpose ? Shape(transpose.getPermutation()) : Shape{0, 1, 2, 3};
  // With one head or so, the transpose has become a reshape.
  Value source = transpose ? transpose.getInput() : value;
  if (auto reshape = value.getDefiningOp<ReshapeOp>()) {
    source = reshape.getInput();
    order = {0, 2, 1, 3};
    ArrayRef<int64_t> to = shapeOf(value);
    if (to[2] != 1 || shapeOf(source) != ArrayRef{to[0], to[2], to[1], to[3]})
      return std::nullopt;
  }
  auto select = source.getDefiningOp<MapOp>();
  if (!select || select.getFunction() != Function::Select)
    return std::nullopt;
  Overlay overlay{select.getOperand(0), select.getOperand(1),
                  select.getOperand(2), order};
  Shape token(shapeOf(select));
  int64_t keys = std::exchange(token[order[1]], 1);
  if (overlay.cache.getType() != select.getType() ||
      overlay.token.getType() != typeOf(select).clone(token) ||
      rankOf(overlay.isNew) != 4 || sizeOf(overlay.isNew) != keys ||
      shapeOf(overlay.isNew)[order[1]] != keys)
    return std::nullopt;
  // One that is computed here may have to be chunked along its keys.
  if (!isa<BlockArgument>(skipViews(overlay.cache)))
    return std::nullopt;
  return overlay;
}

static Value readCacheInPlace(AttentionOp op, GraphBuilder &b) {
  ArrayRef<int64_t> shape = shapeOf(op), query = shapeOf(op.getQuery());
  if (shape.size() != 4 || shape[1] != 1 || op.getCausal() ||
      op.getBiases().empty() ||
      std::max(shape[3], query[3]) > rt::DecodeProblem::kMaxFeatures)
    return {};
  std::optional<Overlay> key = Overlay::match(op.getKey());
  std::optional<Overlay> value = Overlay::match(op.getValue());
  if (!key || !value || key->isNew != value->isNew)
    return {};

  auto dropToken = [&](Value x) {
    return b.reshape(x, {shapeOf(x)[0], shapeOf(x)[2], shapeOf(x)[3]});
  };
  int64_t keys = sizeOf(key->isNew);
  Value bias = op.getBiases().front();
  if (op.getBiases().size() > 1)
    bias = b.add(bias, op.getBiases().back());
  Shape rows(shapeOf(bias).take_front(2));
  bias = b.broadcast(bias, {rows[0], rows[1], 1, keys});
  Value result = b.create<DecodeOp>(
      {shape[0], shape[2], shape[3]}, elementOf(op), dropToken(op.getQuery()),
      b.transpose(key->cache, key->order),
      b.transpose(value->cache, value->order),
      dropToken(b.transpose(key->token, key->order)),
      dropToken(b.transpose(value->token, value->order)),
      b.reshape(key->isNew, keys), b.reshape(bias, {rows[0], rows[1], keys}),
      op.getScale(), op.getZeroMasked());
  return b.reshape(result, shape);
}

void autochunk::addDecodingRewrites(RewritePatternSet &patterns) {
  addRewrite(patterns, readCacheInPlace);
}
