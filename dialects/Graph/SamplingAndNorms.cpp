//===- SamplingAndNorms.cpp - What makes those ops well formed ------------===//

#include "Graph/Expect.h"

#include <cmath>

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

/// What graph.resize and graph.resample have in common.
template <typename OpT>
static LogicalResult expectSampling(OpT op, double step) {
  if (failed(expectDim(op, op.getDim(), op)) ||
      failed(expectDim(op, op.getDim(), op.getInput())))
    return failure();
  if (op.getInterpolation() != Interpolation::Nearest &&
      !isa<FloatType>(elementOf(op)))
    return op.emitOpError("interpolates only floats");
  for (double number : {step, op.getBefore().convertToDouble(),
                        op.getAfter().convertToDouble()})
    if (!(std::abs(number) <= kMaxFactor))
      return op.emitOpError("has a scale or shift out of range");
  Shape shape(shapeOf(op.getInput()));
  if (shape[op.getDim()] == 0)
    return op.emitOpError("needs elements to sample");
  shape[op.getDim()] = shapeOf(op)[op.getDim()];
  return expectResult(op, shape);
}

LogicalResult ResizeOp::verify() {
  if (getScale().isNegative())
    return emitOpError("needs elements to sample, in ascending order");
  return expectSampling(*this, getScale().convertToDouble());
}

LogicalResult ResampleOp::verify() {
  double stretch = getStretch().convertToDouble();
  if (std::isnan(stretch) || stretch < 1 || stretch > kMaxFactor)
    return emitOpError("has a stretch out of range");
  return expectSampling(*this, (getScale() / getDivisor()).convertToDouble());
}

static LogicalResult expectGrid(Operation *op, Value image, Value grid,
                                Value samples) {
  constexpr int64_t kMaxSpatialRank = 4;
  int64_t rank = rankOf(image) - 2;
  if (rank < 1 || rank > kMaxSpatialRank ||
      llvm::is_contained(shapeOf(image).drop_front(2), 0))
    return op->emitOpError("needs elements to sample, in 1 to ")
           << kMaxSpatialRank << " spatial dimensions";
  if (rankOf(grid) < 2 || shapeOf(grid).front() != shapeOf(image).front() ||
      shapeOf(grid).back() != rank)
    return op->emitOpError("has a grid that does not fit ") << image.getType();
  Shape shape(shapeOf(grid).drop_back());
  shape.insert(shape.begin() + 1, shapeOf(image)[1]);
  return expectType(op, "samples", samples, shape, elementOf(image));
}

LogicalResult GridSampleOp::verify() {
  if (failed(expectGrid(*this, getInput(), getGrid(), *this)))
    return failure();
  if (getSlope() >= shapeOf(getInput()).size() - 2)
    return emitOpError("has no such coordinate for a slope");
  return success();
}

LogicalResult GridSpreadOp::verify() {
  return expectGrid(*this, *this, getGrid(), getInput());
}

/// What graph.moments and graph.norm have in common.
template <typename OpT>
static LogicalResult expectGroups(OpT op) {
  if (failed(expectDims(op, op.getDims(), op.getInput())))
    return failure();
  if (!op.getGroups() && !op.getGroupDim())
    return success();
  if (op.getRms())
    return op.emitOpError("has no groups with rms");
  if (!op.getGroups() || !llvm::is_contained(op.getDims(), op.getGroupDim()))
    return op.emitOpError("groups a dimension that is not among its dims");
  auto groups = static_cast<int64_t>(*op.getGroups());
  int64_t size = shapeOf(op.getInput())[*op.getGroupDim()];
  if (groups < 1 || size % groups != 0)
    return op.emitOpError("cannot split ")
           << size << " into " << groups << " groups";
  return success();
}

LogicalResult MomentsOp::verify() {
  if (failed(expectGroups(*this)))
    return failure();
  Shape shape = getReducedShape(Reducer::Mean, shapeOf(getInput()), getDims());
  if (std::optional<uint64_t> dim = getGroupDim())
    shape[*dim] = static_cast<int64_t>(getGroups().value_or(1));
  shape.insert(shape.begin(), 2);
  return expectResult(*this, shape, computeType(elementOf(getInput())));
}

LogicalResult NormOp::verify() { return expectGroups(*this); }

LogicalResult BatchNormOp::verify() {
  return success(llvm::all_of(getOperands(), [&](Value operand) {
    return succeeded(expectBroadcast(*this, operand, shapeOf(*this)));
  }));
}
