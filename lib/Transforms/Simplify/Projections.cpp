//===- Projections.cpp - Splitting a fused projection into its parts ------===//
//
//   qkv = matmul(x, w)                      q = matmul(x, slice(w))
//   q, k, v = slices of qkv           =>    k = matmul(x, slice(w)) ...
//
// Large products lose nothing by this, and each part can then be stored,
// chunked and freed by itself: the keys whole, say, and the queries in chunks.
// Attention in many samples or windows is chunked by those, and keeps its one
// product, which reads `x` once.
//
//===----------------------------------------------------------------------===//

#include "Rewrites.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

namespace {
/// A slice that is just some columns of a product, seen through other views.
struct Part {
  SliceOp slice;
  Interval columns;
  /// The views from the slice back to the product, each with its sliced shape.
  SmallVector<std::pair<Operation *, Shape>> views;
};
} // namespace

static std::optional<Part> matchPart(SliceOp slice, MatmulOp product) {
  if (!llvm::all_of(slice.getSteps(), [](int64_t step) { return step == 1; }))
    return std::nullopt;
  Part part{slice, {}, {}};
  Box box = slice.getRule().needed(0, wholeBox(shapeOf(slice)));
  for (Operation *view = slice.getInput().getDefiningOp(); view != product;
       view = view->getOperand(0).getDefiningOp()) {
    part.views.emplace_back(view, sizesOf(box));
    Rule rule = cast<RuleOpInterface>(view).getRule();
    box = rule.needed(0, rule.cover(box));
  }
  part.columns = box.back();
  if (volume(box) != sizeOf(slice) ||
      ArrayRef<int64_t>(sizesOf(box)).drop_back() !=
          shapeOf(product).drop_back())
    return std::nullopt;
  return part;
}

/// Returns false if anything but a part uses `value`.
static bool findParts(Value value, MatmulOp product, SmallVector<Part> &parts) {
  return llvm::all_of(value.getUsers(), [&](Operation *user) {
    if (isa<ReshapeOp, TransposeOp>(user))
      return findParts(user->getResult(0), product, parts);
    auto slice = dyn_cast<SliceOp>(user);
    std::optional<Part> part = slice ? matchPart(slice, product) : std::nullopt;
    if (part)
      parts.push_back(*part);
    return part.has_value();
  });
}

static bool feedsManySamples(Operation *op) {
  constexpr int64_t kManySamples = 64;
  if (auto attention = dyn_cast<AttentionOp>(op))
    return llvm::product_of(shapeOf(attention).drop_back(3)) >= kManySamples;
  return isa<ViewOpInterface>(op) &&
         llvm::all_of(op->getUsers(), feedsManySamples);
}

static LogicalResult splitProjection(MatmulOp product,
                                     PatternRewriter &rewriter) {
  constexpr int64_t kLeastSize = 1 << 20, kLeastColumns = 64;
  SmallVector<Part> parts;
  if (sizeOf(product) < kLeastSize || product.getResidual() ||
      product.getGate() ||
      llvm::all_of(product->getUsers(), feedsManySamples) ||
      !findParts(product, product, parts))
    return failure();
  int64_t columns = 0;
  for (const Part &part : parts) {
    if (part.columns.size() < kLeastColumns)
      return failure();
    columns += part.columns.size();
  }
  if (parts.empty() || columns > shapeOf(product).back())
    return failure();

  GraphBuilder b(rewriter, product.getLoc());
  for (const Part &part : parts) {
    auto take = [&](Value whole) {
      return whole ? b.narrow(whole, rankOf(whole) - 1, part.columns.begin,
                              part.columns.size())
                   : whole;
    };
    Shape shape(shapeOf(product));
    shape.back() = part.columns.size();
    Value rhs = take(product.getRhs()), bias = take(product.getBias());
    Value result = b.create<MatmulOp>(
        shape, elementOf(product), product.getLhs(), rhs, bias, Value(),
        product.getActivation(), product.getSlopeAttr(), Value());
    for (const auto &[view, sliced] : llvm::reverse(part.views)) {
      auto transpose = dyn_cast<TransposeOp>(view);
      result = transpose ? b.transpose(result, transpose.getPermutation())
                         : b.reshape(result, sliced);
    }
    rewriter.replaceOp(part.slice, result);
  }
  return success();
}

/// Products are joined before their columns are split into heads, so that they
/// can write straight to their places.
static Value joinBeforeReshaping(ConcatOp op, GraphBuilder &b) {
  size_t kept = op.getDim() + 1;
  SmallVector<Value> products;
  for (Value input : op.getInputs()) {
    auto reshape = input.getDefiningOp<ReshapeOp>();
    Value product = reshape ? reshape.getInput() : Value();
    if (!product || !product.getDefiningOp<MatmulOp>() ||
        shapeOf(product).drop_back() != shapeOf(input).take_front(kept))
      return {};
    products.push_back(product);
  }
  return b.reshape(b.concat(products, op.getDim()), shapeOf(op));
}

void autochunk::addProjectionRewrites(RewritePatternSet &patterns) {
  patterns.add(splitProjection);
  addRewrite(patterns, joinBeforeReshaping);
}
