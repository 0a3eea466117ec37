#include "TileBuilder.h"

#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

Operation *TileBuilder::cloneWith(Operation *op, ValueRange operands) {
  Operation *clone = builder.clone(*op);
  clone->setOperands(operands);
  return clone;
}

AffineExpr TileBuilder::getOffset(const MovingBox &part, const MovingBox &in,
                                  size_t dim) {
  int64_t constant = part.first[dim].begin - in.first[dim].begin;
  AffineExpr moving;
  for (auto [loop, range] : llvm::enumerate(trips)) {
    int64_t step = part.getStep(loop, dim) - in.getStep(loop, dim);
    if (step == 0)
      continue;
    AffineExpr term = builder.getAffineDimExpr(loop) * step;
    moving = moving ? moving + term : term;
    constant -= range.begin * step;
  }
  return moving ? moving + constant : builder.getAffineConstantExpr(constant);
}

SmallVector<OpFoldResult> TileBuilder::getOffsets(const MovingBox &part,
                                                  const MovingBox &in) {
  SmallVector<OpFoldResult> offsets;
  for (size_t dim = 0; dim < part.first.size(); ++dim) {
    AffineExpr offset = getOffset(part, in, dim);
    if (auto constant = dyn_cast<AffineConstantExpr>(offset))
      offsets.push_back(builder.getIndexAttr(constant.getValue()));
    else
      offsets.push_back(affine::AffineApplyOp::create(
                            builder, *location,
                            AffineMap::get(chunks.size(), 0, offset), chunks)
                            .getResult());
  }
  return offsets;
}

Value TileBuilder::extract(const Piece &piece, const MovingBox &part) {
  Shape sizes = sizesOf(part.first);
  if (ArrayRef(sizes) == shapeOf(piece.value))
    return piece.value;
  MLIRContext *context = builder.getContext();
  return tensor::ExtractSliceOp::create(
      builder, piece.value.getLoc(), piece.value, getOffsets(part, piece.box),
      getAsIndexOpFoldResult(context, sizes),
      getAsIndexOpFoldResult(context, Shape(sizes.size(), 1)));
}

Value TileBuilder::insert(const Piece &part, Value whole) {
  MLIRContext *context = builder.getContext();
  return tensor::InsertSliceOp::create(
      builder, part.value.getLoc(), part.value, whole,
      getOffsets(part.box, asWhole(whole).box),
      getAsIndexOpFoldResult(context, shapeOf(part.value)),
      getAsIndexOpFoldResult(context, Shape(rankOf(whole), 1)));
}

Value TileBuilder::buildTile(Operation *op, ValueRange operands,
                             ArrayRef<MovingBox> boxes, bool isPartial,
                             Value accumulator) {
  const Rule &rule = program.getRule(op);
  Tile tile{rule, boxes.front().first, {}, chunks, isPartial, accumulator};
  for (const MovingBox &box : boxes) {
    MovingBox zero{Box(box.first.size())};
    SmallVector<AffineExpr> begins;
    for (size_t dim = 0; dim < box.first.size(); ++dim)
      begins.push_back(getOffset(box, zero, dim));
    tile.origins.push_back(
        AffineMap::get(chunks.size(), 0, begins, builder.getContext()));
  }
  Operation *clone = cloneWith(op, operands);
  Value result = clone->getResult(0);
  Type element = elementOf(result);
  result.setType(RankedTensorType::get(
      sizesOf(ArrayRef(tile.loops).take_front(rule.resultRank)),
      isPartial ? computeType(element) : element));
  cast<RuleOpInterface>(clone).adaptToTile(tile);
  return result;
}

Value TileBuilder::buildOperand(Value use, Piece source,
                                ArrayRef<MovingBox> boxes) {
  Program::Views views = Program::getViews(use);
  for (Operation *view : llvm::reverse(views)) {
    ArrayRef<MovingBox> own = boxes.take_back(2);
    Value read = extract(source, own.back());
    // Slicing the source may have done all that the view did.
    auto slice = dyn_cast<SliceOp>(view);
    bool isDone = slice && llvm::all_of(slice.getSteps(),
                                        [](int64_t s) { return s == 1; });
    source = {isDone ? read : buildTile(view, read, own), own.front()};
    boxes = boxes.drop_back(2);
  }
  return extract(source, boxes.front());
}
