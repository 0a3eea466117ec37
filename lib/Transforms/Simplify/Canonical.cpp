//===- Canonical.cpp - Identities that leave one spelling of a graph ------===//

#include "Rewrites.h"

#include <cmath>

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

/// The rank-0 tensor that `value` repeats, or null.
static Value getRepeatedScalar(Value value) {
  if (auto broadcast = value.getDefiningOp<BroadcastOp>())
    value = broadcast.getInput();
  return rankOf(value) == 0 ? value : Value();
}

std::optional<double> autochunk::getUniformValue(Value value) {
  while (isa_and_nonnull<BroadcastOp, ReshapeOp>(value.getDefiningOp()))
    value = value.getDefiningOp()->getOperand(0);
  auto constant = value.getDefiningOp<ConstantOp>();
  if (!constant || !constant.getValue().isSplat())
    return std::nullopt;
  Type element = elementOf(value);
  if (isa<FloatType>(element))
    return constant.getValue().getSplatValue<APFloat>().convertToDouble();
  bool isSigned = !element.isUnsignedInteger() && !element.isInteger(1);
  return constant.getValue().getSplatValue<APInt>().roundToDouble(isSigned);
}

static Value fillLike(Value peer, double value, GraphBuilder &b) {
  return b.broadcast(b.scalar(value, elementOf(peer)), shapeOf(peer));
}

//===----------------------------------------------------------------------===//
// Empty tensors
//===----------------------------------------------------------------------===//

namespace {
struct DropEmptyResult : RewritePattern {
  explicit DropEmptyResult(MLIRContext *context)
      : RewritePattern(MatchAnyOpTypeTag(), /*benefit=*/2, context) {}

  LogicalResult matchAndRewrite(Operation *op,
                                PatternRewriter &rewriter) const override {
    if (op->getNumResults() != 1 || !isa<GraphDialect>(op->getDialect()) ||
        sizeOf(op->getResult(0)) != 0 || getRepeatedScalar(op->getResult(0)))
      return failure();
    GraphBuilder builder(rewriter, op->getLoc());
    rewriter.replaceOp(op, fillLike(op->getResult(0), 0, builder));
    return success();
  }
};
} // namespace

static Value padNothing(PadOp op, GraphBuilder &b) {
  if (op.getInput().getType() == op.getType())
    return op.getInput();
  if (sizeOf(op.getInput()) != 0 || !op.getValue())
    return {};
  return b.broadcast(op.getValue(), shapeOf(op));
}

static Value reduceNothing(ReduceOp op, GraphBuilder &b) {
  if (sizeOf(op.getInput()) != 0)
    return {};
  bool isFloat = isa<FloatType>(elementOf(op));
  bool isBool = elementOf(op).isInteger(1);
  unsigned width = elementOf(op).getIntOrFloatBitWidth();
  switch (op.getReducer()) {
  case Reducer::Product:
    return fillLike(op, 1, b);
  case Reducer::Mean:
    return fillLike(op, NAN, b);
  case Reducer::Max:
  case Reducer::Min: {
    bool isMax = op.getReducer() == Reducer::Max;
    if (isFloat)
      return fillLike(op, isMax ? -INFINITY : INFINITY, b);
    APInt bound = isMax ? APInt::getSignedMinValue(width)
                        : APInt::getSignedMaxValue(width);
    if (isBool || elementOf(op).isUnsignedInteger())
      bound = isMax ? APInt::getMinValue(width) : APInt::getMaxValue(width);
    return b.constant(DenseElementsAttr::get(typeOf(op), bound));
  }
  default:
    return fillLike(op, 0, b);
  }
}

static Value scatterNothing(ScatterOp op, GraphBuilder &) {
  return sizeOf(op.getUpdates()) == 0 ? op.getInput() : Value();
}

static Value attendToNothing(AttentionOp op, GraphBuilder &b) {
  return sizeOf(op.getKey()) == 0 ? fillLike(op, 0, b) : Value();
}

//===----------------------------------------------------------------------===//
// Data movement
//===----------------------------------------------------------------------===//

static Value shrinkSplat(ConstantOp op, GraphBuilder &b) {
  auto value = cast<DenseElementsAttr>(op.getValue());
  if (rankOf(op) == 0 || !value.isSplat())
    return {};
  return b.broadcast(b.constant(value.resizeSplat(typeOf(op).clone(Shape()))),
                     shapeOf(op));
}

template <typename OpT>
static Value moveSplat(OpT op, GraphBuilder &b) {
  Value scalar = getRepeatedScalar(op.getInput());
  return scalar ? b.broadcast(scalar, shapeOf(op)) : Value();
}

/// A transpose that moves only dimensions of size 1 is a reshape.
static Value transposeUnits(TransposeOp op, GraphBuilder &b) {
  auto moved = llvm::filter_to_vector(op.getPermutation(), [&](int64_t dim) {
    return shapeOf(op.getInput())[dim] != 1;
  });
  return llvm::is_sorted(moved) ? b.reshape(op.getInput(), shapeOf(op))
                                : Value();
}

/// A reshape that only adds or drops dimensions of size 1 goes before a
/// broadcast.
static Value reshapeBroadcast(ReshapeOp op, GraphBuilder &b) {
  auto broadcast = op.getInput().getDefiningOp<BroadcastOp>();
  if (!broadcast || rankOf(broadcast.getInput()) == 0)
    return {};
  Shape shape(shapeOf(op));
  for (auto [from, to] : getReshapeGroups(shapeOf(broadcast), shapeOf(op))) {
    ArrayRef<int64_t> source =
        shapeOf(broadcast.getInput()).slice(from.begin, from.size());
    if (llvm::product_of(source) == 1)
      std::fill(shape.begin() + to.begin, shape.begin() + to.end, 1);
    else if (source != shapeOf(broadcast).slice(from.begin, from.size()))
      return {};
  }
  return b.broadcast(b.reshape(broadcast.getInput(), shape), shapeOf(op));
}

/// Drops empty inputs, and flattens concatenations that have no other use.
static Value flattenConcat(ConcatOp op, GraphBuilder &b) {
  SmallVector<Value> inputs;
  for (Value input : op.getInputs()) {
    auto inner = input.getDefiningOp<ConcatOp>();
    if (inner && inner.getDim() == op.getDim() && input.hasOneUse())
      llvm::append_range(inputs, inner.getInputs());
    else if (sizeOf(input) != 0)
      inputs.push_back(input);
  }
  if (inputs.empty() || llvm::equal(inputs, op.getInputs()))
    return {};
  return b.concat(inputs, op.getDim());
}

/// One slice for two that are neighbours along `dim`, or null.
static Value joinNeighbours(Value first, Value second, int64_t dim,
                            GraphBuilder &b) {
  auto low = first.getDefiningOp<SliceOp>(),
       high = second.getDefiningOp<SliceOp>();
  if (!low || !high || low.getInput() != high.getInput() ||
      low.getSteps() != high.getSteps())
    return {};
  Shape next(low.getStarts()), shape(shapeOf(low));
  next[dim] += shape[dim] * low.getSteps()[dim];
  shape[dim] += shapeOf(high)[dim];
  return high.getStarts() == ArrayRef(next)
             ? b.slice(low.getInput(), low.getStarts(), shape, low.getSteps())
             : Value();
}

/// Models split a tensor to pass it on, and join it again.
static Value rejoinSlices(ConcatOp op, GraphBuilder &b) {
  SmallVector<Value> inputs;
  for (Value input : op.getInputs())
    if (Value both = inputs.empty()
                         ? Value()
                         : joinNeighbours(inputs.back(), input, op.getDim(), b))
      inputs.back() = both;
    else
      inputs.push_back(input);
  return inputs.size() < op.getInputs().size() ? b.concat(inputs, op.getDim())
                                               : Value();
}

static Value sliceConcat(SliceOp op, GraphBuilder &b) {
  auto concat = op.getInput().getDefiningOp<ConcatOp>();
  if (!concat)
    return {};
  uint64_t dim = concat.getDim();
  Shape starts(op.getStarts());
  int64_t span = (shapeOf(op)[dim] - 1) * op.getSteps()[dim];
  for (Value input : concat.getInputs()) {
    auto holds = [&](int64_t i) { return i >= 0 && i < shapeOf(input)[dim]; };
    if (holds(starts[dim]) && holds(starts[dim] + span))
      return b.slice(input, starts, shapeOf(op), op.getSteps());
    starts[dim] -= shapeOf(input)[dim];
  }
  return {};
}

static Value resizeNothing(ResizeOp op, GraphBuilder &) {
  return op.getRepeats() == 1 ? op.getInput() : Value();
}

//===----------------------------------------------------------------------===//
// Arithmetic
//===----------------------------------------------------------------------===//

/// Computes before broadcasting, in place of after.
static Value mapBeforeBroadcast(MapOp op, GraphBuilder &b) {
  SmallVector<Value> inputs;
  Shape shape;
  for (Value input : op.getInputs()) {
    auto broadcast = input.getDefiningOp<BroadcastOp>();
    inputs.push_back(broadcast ? broadcast.getInput() : input);
    shape = broadcastShapes(shape, shapeOf(inputs.back()));
  }
  if (llvm::equal(inputs, op.getInputs()) && llvm::equal(shape, shapeOf(op)))
    return {};
  return b.broadcast(
      b.create<MapOp>(shape, elementOf(op), op.getFunction(), inputs),
      shapeOf(op));
}

static Value simplifyCast(CastOp op, GraphBuilder &b) {
  if (auto broadcast = op.getInput().getDefiningOp<BroadcastOp>())
    return b.broadcast(b.cast(broadcast.getInput(), elementOf(op)),
                       shapeOf(op));
  auto widening = op.getInput().getDefiningOp<CastOp>();
  if (widening && isHalf(elementOf(widening.getInput())) &&
      elementOf(widening).isF32())
    return b.cast(widening.getInput(), elementOf(op));
  return {};
}

static Value simplifyMap(MapOp op, GraphBuilder &b) {
  OperandRange inputs = op.getInputs();
  auto is = [&](unsigned index, double value) {
    return getUniformValue(inputs[index]) == value;
  };
  auto pass = [&](unsigned index) -> Value {
    if (elementOf(inputs[index]) != elementOf(op))
      return {};
    return b.broadcast(inputs[index], shapeOf(op));
  };
  bool isBool = elementOf(op).isInteger(1);
  switch (op.getFunction()) {
  case Function::Add:
  case Function::Or:
    if (is(0, 0) || is(1, 0))
      return pass(is(0, 0));
    return {};
  case Function::Sub:
    return is(1, 0) ? pass(0) : Value();
  case Function::And:
    return isBool && (is(0, 1) || is(1, 1)) ? pass(is(0, 1)) : Value();
  case Function::Mul:
    return is(0, 1) || is(1, 1) ? pass(is(0, 1)) : Value();
  case Function::Div:
    return is(1, 1) ? pass(0) : Value();
  case Function::Select:
    return is(0, 0) || is(0, 1) ? pass(is(0, 1) ? 1 : 2) : Value();
  case Function::Pow:
    if (inputs[0].getType() != op.getType())
      return {};
    if (is(1, 2))
      return b.mul(inputs[0], inputs[0]);
    if (is(1, 3))
      return b.mul(b.mul(inputs[0], inputs[0]), inputs[0]);
    return is(1, 1) ? pass(0) : Value();
  default:
    return {};
  }
}

/// Only the first assertion of a condition can fail.
static Value assertOnce(AssertOp op, GraphBuilder &) {
  for (Operation *user : op.getCondition().getUsers())
    if (isa<AssertOp>(user) && user->isBeforeInBlock(op))
      return op.getCondition();
  return {};
}

void autochunk::addCanonicalRewrites(RewritePatternSet &patterns) {
  patterns.add<DropEmptyResult>(patterns.getContext());
  addRewrite(patterns, padNothing);
  addRewrite(patterns, reduceNothing);
  addRewrite(patterns, scatterNothing);
  addRewrite(patterns, attendToNothing);
  addRewrite(patterns, shrinkSplat);
  addRewrite(patterns, moveSplat<ReshapeOp>);
  addRewrite(patterns, moveSplat<TransposeOp>);
  addRewrite(patterns, moveSplat<SliceOp>);
  addRewrite(patterns, transposeUnits);
  addRewrite(patterns, reshapeBroadcast);
  addRewrite(patterns, flattenConcat);
  addRewrite(patterns, rejoinSlices);
  addRewrite(patterns, sliceConcat);
  addRewrite(patterns, resizeNothing);
  addRewrite(patterns, mapBeforeBroadcast);
  addRewrite(patterns, simplifyCast);
  addRewrite(patterns, simplifyMap);
  addRewrite(patterns, assertOnce);
}
