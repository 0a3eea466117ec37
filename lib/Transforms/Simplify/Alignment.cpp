//===- Alignment.cpp - Rows of whole vectors, for tensor cores ------------===//
//
//   matmul(x: [m, 180], w: [180, 180])
//     =>  slice(matmul(pad(x): [m, 184], pad(w): [184, 184]))
//
// A GPU's fast kernels read and write rows that start on 16 bytes. A padding
// usually fuses with what makes its tensor, and a slice with what reads it.
//
//===----------------------------------------------------------------------===//

#include "Rewrites.h"

#include "autochunk/Analysis/Target.h"
#include "autochunk/Runtime/Library/Common.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;
using rt::cuda::kVectorBytes;

static bool hasWholeVectors(Value images) {
  return shapeOf(images).back() * byteWidth(elementOf(images)) % kVectorBytes ==
         0;
}

static Value padTo(Value input, int64_t dim, int64_t size, GraphBuilder &b) {
  Shape none(rankOf(input), 0), after = none;
  after[dim] = size - shapeOf(input)[dim];
  return b.pad(input, none, after);
}

/// Pads `dim`, by default the last, to whole vectors.
static Value padChannels(Value input, GraphBuilder &b, int64_t dim = -1) {
  dim = llvm::mod(dim, rankOf(input));
  int64_t lanes = kVectorBytes / byteWidth(elementOf(input));
  return padTo(input, dim, rt::roundUp(shapeOf(input)[dim], lanes), b);
}

/// Many channels that are no whole vectors, such as 180, keep a convolution off
/// the fast kernels. With a window, that costs far more than padded copies do.
static Value alignManyChannels(ConvOp op, GraphBuilder &b) {
  constexpr int64_t kManyChannels = 16, kLeastSize = 1 << 18;
  auto isOdd = [](Value images) {
    return shapeOf(images).back() > kManyChannels &&
           sizeOf(images) >= kLeastSize && !hasWholeVectors(images);
  };
  Value input = op.getInput(), filter = op.getFilter();
  Target target = Target::of(op->getParentOfType<ModuleOp>());
  if (!(isOdd(input) || isOdd(op)) || !target.isCuda() ||
      !(isHalf(elementOf(op)) || (elementOf(op).isF32() && target.convTF32)) ||
      op->getNumOperands() != 2 || op.getActivation() != Activation::None ||
      op.getGroups() != 1 || op.isProduct())
    return {};
  if (isOdd(input)) {
    input = padChannels(input, b);
    filter = padChannels(filter, b);
  }
  if (isOdd(op))
    filter = padChannels(filter, b, 0);
  return b.narrow(b.conv(input, filter, op.getStrides(), op.getDilations(),
                         op.getLow(), op.getHigh()),
                  rankOf(op) - 1, 0, shapeOf(op).back());
}

/// Whether a convolution's input is small beside its output, as an image is,
/// and has channels that keep it off tensor cores.
static bool isWorthPadding(Value input, Value output) {
  constexpr int64_t kLeastGrowth = 4;
  return !hasWholeVectors(input) && !elementOf(input).isF64() &&
         sizeOf(input) * kLeastGrowth <= sizeOf(output);
}

static Value alignConv(ConvOp op, GraphBuilder &b) {
  if (op.getGroups() != 1 || !isWorthPadding(op.getInput(), op))
    return {};
  Value input = padChannels(op.getInput(), b),
        filter = padChannels(op.getFilter(), b);
  auto aligned = cast<ConvOp>(b.builder.clone(*op));
  aligned.getInputMutable().assign(input);
  aligned.getFilterMutable().assign(filter);
  return aligned;
}

static Value alignFilterGradient(FilterGradientOp op, GraphBuilder &b) {
  if (op.getGroups() != 1 || op.getAccumulator() ||
      !isWorthPadding(op.getInput(), op.getGradient()))
    return {};
  Value input = padChannels(op.getInput(), b);
  Shape shape(shapeOf(op));
  shape.back() = shapeOf(input).back();
  Value padded = b.create<FilterGradientOp>(
      shape, elementOf(op), input, op.getGradient(), Value(), op.getStrides(),
      op.getDilations(), op.getLow());
  return b.narrow(padded, rankOf(op) - 1, 0, shapeOf(op).back());
}

/// A copy pays if the product reads each of its elements often. That of a
/// weight counts against the limit, so it must be small.
static Value alignProduct(MatmulOp op, GraphBuilder &b) {
  constexpr int64_t kLeastSide = 32, kLeastWork = 1 << 28,
                    kLargestWeight = 8 << 20;
  Value lhs = op.getLhs(), rhs = op.getRhs();
  int64_t depth = shapeOf(lhs).back(), columns = shapeOf(op).back();
  auto mayCopy = [&](Value operand) {
    bool isLargeWeight = skipViews(operand).getDefiningOp<WeightOp>() &&
                         bytesOf(operand) > kLargestWeight;
    return sizeOf(op) / kLeastSide >= sizeOf(operand) / depth && !isLargeWeight;
  };
  if (!isHalf(elementOf(op)) || std::min(depth, columns) < kLeastSide ||
      sizeOf(op) < kLeastWork / depth ||
      (hasWholeVectors(lhs) && hasWholeVectors(op)) || !mayCopy(rhs) ||
      !(hasWholeVectors(lhs) || mayCopy(lhs)))
    return {};

  SmallVector<Value> operands = {padChannels(lhs, b),
                                 padChannels(padChannels(rhs, b), b, -2)};
  // The others, from the bias on, have the result's columns.
  int64_t width = shapeOf(operands[1]).back();
  for (Value operand : op->getOperands().drop_front(2))
    operands.push_back(padTo(operand, rankOf(operand) - 1, width, b));
  auto aligned = cast<MatmulOp>(b.builder.clone(*op));
  aligned->setOperands(operands);
  Shape shape(shapeOf(op));
  shape.back() = width;
  aligned.getResult().setType(typeOf(op).clone(shape));
  return b.narrow(aligned, rankOf(op) - 1, 0, columns);
}

/// A bias that is computed, or that many scores share, is stored in longer
/// rows.
static Value alignBias(AttentionOp op, GraphBuilder &b) {
  constexpr int64_t kLeastTokens = 128, kLeastSharing = 8;
  if (op.getBiases().size() != 1 || !isHalf(elementOf(op)) ||
      !hasWholeVectors(op) || !hasWholeVectors(op.getQuery()))
    return {};
  Value bias = op.getBiases().front();
  int64_t keys = shapeOf(bias).back();
  Operation *source = skipViews(bias).getDefiningOp();
  bool isComputed = source && source->hasTrait<Fusible>();
  bool isShared =
      sizeOf(bias) / keys * kLeastSharing <= sizeOf(op) / shapeOf(op).back();
  if (hasWholeVectors(bias) || sizeOf(bias) == keys ||
      isa_and_nonnull<PadOp>(source) ||
      std::min(keys, shapeOf(op).take_back(3).front()) < kLeastTokens ||
      (!isComputed && !isShared))
    return {};
  bias = b.narrow(padChannels(bias, b), rankOf(bias) - 1, 0, keys);
  auto aligned = cast<AttentionOp>(b.builder.clone(*op));
  aligned.getBiasesMutable().assign(bias);
  return aligned;
}

void autochunk::addChannelRewrites(RewritePatternSet &patterns) {
  addRewrite(patterns, alignManyChannels);
}

void autochunk::addAlignmentRewrites(RewritePatternSet &patterns) {
  addRewrite(patterns, alignConv);
  addRewrite(patterns, alignFilterGradient);
}

void autochunk::addRowRewrites(RewritePatternSet &patterns) {
  addRewrite(patterns, alignProduct);
  addRewrite(patterns, alignBias);
}
