//===- Reductions.cpp - Norms and softmax as statistics, then apply -------===//
//
// Statistics are small and merge across chunks. Once they are known, what is
// left of a norm or a softmax is pointwise, and so can be chunked at will.
//
//===----------------------------------------------------------------------===//

#include "Rewrites.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

static Value widen(Value input, GraphBuilder &b) {
  return b.cast(input, computeType(elementOf(input)));
}

/// Takes one of the statistics that are stacked along the first dimension.
static Value unstack(Value stack, int64_t index, GraphBuilder &b) {
  return b.reshape(b.narrow(stack, 0, index, 1), shapeOf(stack).drop_front());
}

static Value divideBy(Value input, int64_t count, GraphBuilder &b) {
  return b.div(input, b.scalarFor(static_cast<double>(count), input));
}

namespace {
struct Moments {
  Value mean, variance;
};
} // namespace

static Moments computeMoments(Value input, ArrayRef<int64_t> dims,
                              GraphBuilder &b) {
  Value stack = b.reduce(Reducer::Moments, input, dims);
  Value mean = unstack(stack, 1, b);
  return {mean,
          divideBy(unstack(stack, 2, b), sizeOf(input) / sizeOf(mean), b)};
}

/// The statistics of a graph.moments or a graph.norm. With groups, they have a
/// dimension for the group, and after it one of size 1 for its channels.
template <typename OpT>
static Moments computeMoments(OpT op, Value input, GraphBuilder &b) {
  if (op.getRms()) {
    Value square = b.reduce(Reducer::Mean, b.mul(input, input), op.getDims());
    return {b.broadcast(b.scalarFor(0, input), shapeOf(square)), square};
  }
  auto groups = static_cast<int64_t>(op.getGroups().value_or(1));
  if (groups == 1)
    return computeMoments(input, op.getDims(), b);

  // The pass over the tensor finds each channel's moments, and so runs along
  // whole rows. The groups' follow by the law of total variance.
  auto dim = static_cast<int64_t>(*op.getGroupDim());
  Shape others(op.getDims());
  llvm::erase(others, dim);
  Moments channels = computeMoments(input, others, b);
  Shape grouped(shapeOf(channels.mean));
  grouped[dim] /= groups;
  grouped.insert(grouped.begin() + dim, groups);
  auto [mean, between] =
      computeMoments(b.reshape(channels.mean, grouped), dim + 1, b);
  Value within =
      b.reduce(Reducer::Mean, b.reshape(channels.variance, grouped), dim + 1);
  return {mean, b.add(within, between)};
}

static Value lowerMoments(MomentsOp op, GraphBuilder &b) {
  auto [mean, variance] = computeMoments(op, widen(op.getInput(), b), b);
  Shape one(shapeOf(op));
  one.front() = 1;
  return b.concat({b.reshape(mean, one), b.reshape(variance, one)}, 0);
}

static Value toScale(Value variance, const APFloat &epsilon, GraphBuilder &b) {
  Value small = b.scalarFor(epsilon.convertToDouble(), variance);
  return b.map(Function::Rsqrt, b.add(variance, small));
}

static Value lowerNorm(NormOp op, GraphBuilder &b) {
  Value input = widen(op.getInput(), b);
  auto [mean, variance] = computeMoments(op, input, b);
  auto perChannel = [&](Value value) {
    if (rankOf(value) == rankOf(op))
      return value;
    uint64_t dim = op.getGroupDim().value_or(0);
    Shape grouped(shapeOf(value)), flat = grouped;
    grouped[dim + 1] = shapeOf(op)[dim] / grouped[dim];
    flat.erase(flat.begin() + dim);
    flat[dim] = shapeOf(op)[dim];
    return b.reshape(b.broadcast(value, grouped), flat);
  };
  Value scale = perChannel(toScale(variance, op.getEpsilon(), b));
  return mapLike(op, Function::Mul, {b.sub(input, perChannel(mean)), scale}, b);
}

/// A norm of `[batch, groups, all the rest]` is a group norm, as ONNX spells
/// one before it has the op. It then keeps its image's dimensions and layout.
static Value recogniseGroupNorm(NormOp op, GraphBuilder &b) {
  auto reshape = op.getInput().getDefiningOp<ReshapeOp>();
  if (!reshape || op.getRms() || op.getGroups() || rankOf(op) != 3 ||
      op.getDims() != ArrayRef<int64_t>{2})
    return {};
  ArrayRef<int64_t> image = shapeOf(reshape.getInput());
  int64_t groups = shapeOf(op)[1];
  if (image.size() < 3 || sizeOf(op) == 0 || image[0] != shapeOf(op)[0] ||
      image[1] % groups != 0)
    return {};
  Shape dims = llvm::to_vector<5>(llvm::seq<int64_t>(1, std::ssize(image)));
  Value norm =
      b.create<NormOp>(image, elementOf(op), reshape.getInput(), dims,
                       op.getEpsilon(), b.builder.getI64IntegerAttr(groups),
                       b.builder.getI64IntegerAttr(1), /*rms=*/false);
  return b.reshape(norm, shapeOf(op));
}

static Value lowerBatchNorm(BatchNormOp op, GraphBuilder &b) {
  auto wide = [&](Value x) { return b.cast(x, computeType(elementOf(op))); };
  Value scale = toScale(wide(op.getVariance()), op.getEpsilon(), b);
  scale = b.mul(scale, wide(op.getWeight()));
  Value mean = wide(op.getMean()), bias = wide(op.getBias());
  if (op.getCentred()) {
    Value centred = b.sub(wide(op.getInput()), mean);
    return b.cast(b.add(b.mul(centred, scale), bias), elementOf(op));
  }
  Value shift = b.sub(bias, b.mul(mean, scale));
  Value scaled = mapLike(op, Function::Mul, {op.getInput(), scale}, b);
  return mapLike(op, Function::Add, {scaled, shift}, b);
}

static Value lowerSoftmax(SoftmaxOp op, GraphBuilder &b) {
  Value input = widen(op.getInput(), b);
  Value stack = b.reduce(Reducer::ExpSum, input, op.getDim());
  Value shifted = b.sub(input, unstack(stack, 0, b)),
        sum = unstack(stack, 1, b);
  if (op.getLog())
    return mapLike(op, Function::Sub, {shifted, b.map(Function::Log, sum)}, b);
  return mapLike(
      op, Function::Mul,
      {b.map(Function::Exp, shifted), b.div(b.scalarFor(1, sum), sum)}, b);
}

/// Leaves only reductions whose partial results merge without loss.
static Value lowerReduce(ReduceOp op, GraphBuilder &b) {
  bool isMean = op.getReducer() == Reducer::Mean;
  if (sizeOf(op.getInput()) == 0 ||
      (!isMean && !isHalf(elementOf(op.getInput()))))
    return {};
  Value result = b.reduce(isMean ? Reducer::Sum : op.getReducer(),
                          widen(op.getInput(), b), op.getDims());
  if (isMean)
    result = divideBy(result, sizeOf(op.getInput()) / sizeOf(op), b);
  return b.cast(result, elementOf(op));
}

/// The statistics of a concatenation are those of its parts, each of which can
/// be taken where that part is produced.
static Value reduceEachPart(ReduceOp op, GraphBuilder &b) {
  constexpr size_t kMaxParts = 4;
  Value input = op.getInput();
  if (auto cast = input.getDefiningOp<CastOp>())
    input = cast.getInput();
  auto concat = input.getDefiningOp<ConcatOp>();
  if (!concat || op.getReducer() != Reducer::Moments ||
      concat.getInputs().size() > kMaxParts ||
      llvm::is_contained(op.getDims(), concat.getDim()))
    return {};
  SmallVector<Value> parts;
  for (Value part : concat.getInputs())
    parts.push_back(b.reduce(
        op.getReducer(), b.cast(part, elementOf(op.getInput())), op.getDims()));
  return b.concat(parts, concat.getDim() + 1);
}

void autochunk::addStatisticsRewrites(RewritePatternSet &patterns) {
  addRewrite(patterns, lowerMoments);
  addRewrite(patterns, lowerBatchNorm);
  addRewrite(patterns, recogniseGroupNorm);
}

/// A division takes longer than the rest of a pooling, and its last bit does
/// not show in a half type.
static Value multiplyByReciprocal(CastOp op, GraphBuilder &b) {
  auto quotient = op.getInput().getDefiningOp<MapOp>();
  if (!quotient || quotient.getFunction() != Function::Div ||
      !quotient->hasOneUse() || !isHalf(elementOf(op)) ||
      !quotient.getOperand(0).getDefiningOp<PoolOp>())
    return {};
  Value divisor = quotient.getOperand(1);
  Value share = b.div(b.scalarFor(1, divisor), divisor);
  return b.cast(
      mapLike(quotient, Function::Mul, {quotient.getOperand(0), share}, b),
      elementOf(op));
}

void autochunk::addReductionRewrites(RewritePatternSet &patterns) {
  addRewrite(patterns, multiplyByReciprocal);
  addRewrite(patterns, lowerNorm);
  addRewrite(patterns, lowerSoftmax);
  addRewrite(patterns, lowerReduce);
  addRewrite(patterns, reduceEachPart);
}
