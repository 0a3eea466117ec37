//===- Libraries.cpp - Convolutions and products that libraries can run ---===//

#include "Rewrites.h"

#include "autochunk/Runtime/Library/Matmul.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

/// Pads each spatial dimension with zeros, or crops it by a negative amount.
static Value padOrCrop(Value input, ArrayRef<int64_t> low,
                       ArrayRef<int64_t> high, GraphBuilder &b) {
  Shape before(rankOf(input), 0), after = before;
  for (size_t i = 0; i < low.size(); ++i) {
    before[i + 1] = std::max<int64_t>(low[i], 0);
    after[i + 1] = std::max<int64_t>(high[i], 0);
  }
  Value result = b.pad(input, before, after);
  for (size_t i = 0; i < low.size(); ++i)
    result = b.narrow(result, i + 1, before[i + 1] - low[i],
                      shapeOf(input)[i + 1] + low[i] + high[i]);
  return result;
}

static Value cloneConv(ConvOp op, Value input, ArrayRef<int64_t> low,
                       ArrayRef<int64_t> high, GraphBuilder &b) {
  return b.create<ConvOp>(shapeOf(op), elementOf(op), input, op.getFilter(),
                          op.getStrides(), op.getDilations(), low, high,
                          op.getBias(), op.getResidual(), op.getActivation(),
                          op.getSlopeAttr(), op.getAffine(), op.getPrologue());
}

/// Whether every window holds an element of the input, as libraries require.
static bool isNarrow(ConvOp op, ArrayRef<int64_t> padding) {
  for (auto [i, amount] : llvm::enumerate(padding))
    if (amount > (shapeOf(op.getFilter())[i + 1] - 1) * op.getDilations()[i])
      return false;
  return true;
}

static Value extractWidePadding(ConvOp op, GraphBuilder &b) {
  if (isNarrow(op, op.getLow()) && isNarrow(op, op.getHigh()) &&
      sizeOf(op.getInput()) != 0)
    return {};
  Shape none(op.getLow().size(), 0);
  return cloneConv(op, padOrCrop(op.getInput(), op.getLow(), op.getHigh(), b),
                   none, none, b);
}

static Value absorbZeroPadding(ConvOp op, GraphBuilder &b) {
  auto pad = op.getInput().getDefiningOp<PadOp>();
  if (!pad || op.getAffine() || !pad.getValue() ||
      getUniformValue(pad.getValue()) != 0.0 || sizeOf(pad.getInput()) == 0 ||
      shapeOf(pad).front() != shapeOf(pad.getInput()).front() ||
      shapeOf(pad).back() != shapeOf(pad.getInput()).back())
    return {};
  Shape low(op.getLow()), high(op.getHigh());
  for (size_t i = 0; i < low.size(); ++i) {
    low[i] += pad.getLow()[i + 1];
    high[i] += pad.getHigh()[i + 1];
  }
  if (!isNarrow(op, low) || !isNarrow(op, high))
    return {};
  return cloneConv(op, pad.getInput(), low, high, b);
}

//===----------------------------------------------------------------------===//
// Convolutions that enlarge
//===----------------------------------------------------------------------===//

namespace {
/// A convolution whose result is `factors` times as fine as its input. Along a
/// dimension with the factor s, where o + offset = s * m + p,
///
///   result[o] = sum over j of input[m + j] * filter[s * j + s - 1 - p].
///
/// That is one plain convolution for each phase p, so it runs as a single one
/// with more output channels, followed by a pixel shuffle.
struct PhasedConv {
  Value input, filter, bias;
  Shape factors, offsets;
  Activation activation = Activation::None;
  FloatAttr slope = {};

  Value build(ArrayRef<int64_t> resultShape, GraphBuilder &b) const;

private:
  int64_t getGroups() const {
    return shapeOf(input).back() / shapeOf(filter).back();
  }
  Value stackPhases(GraphBuilder &b) const;
  Value interleavePhases(Value stacked, GraphBuilder &b) const;
};
} // namespace

/// [group, out, (tap, phase)..., in] to [(group, phase..., out), tap..., in].
Value PhasedConv::stackPhases(GraphBuilder &b) const {
  ArrayRef<int64_t> shape = shapeOf(filter);
  Shape split = {getGroups(), shape[0] / getGroups()};
  Shape starts = {0, 0}, steps = {1, 1}, order = {0}, taps = {1};
  Shape stacked = {shape[0] * llvm::product_of(factors)};
  for (auto [i, factor] : llvm::enumerate(factors)) {
    taps.push_back(std::ssize(split));
    order.push_back(std::ssize(split) + 1);
    stacked.push_back(shape[i + 1] / factor);
    split.append({stacked.back(), factor});
    starts.append({0, factor - 1});
    steps.append({1, -1});
  }
  order.append(taps);
  order.push_back(std::ssize(split));
  split.push_back(shape.back());
  stacked.push_back(shape.back());
  starts.push_back(0);
  steps.push_back(1);
  Value phases = b.slice(b.reshape(filter, split), starts, split, steps);
  return b.reshape(b.transpose(phases, order), stacked);
}

/// [batch, m..., (group, phase..., out)] to [batch, (m, phase)..., channel].
Value PhasedConv::interleavePhases(Value stacked, GraphBuilder &b) const {
  int64_t rank = std::ssize(factors), channels = shapeOf(filter).front();
  Shape split(shapeOf(stacked).drop_back()), merged = split, order = {0};
  split.push_back(getGroups());
  split.append(factors);
  split.push_back(channels / getGroups());
  for (int64_t i = 1; i <= rank; ++i) {
    order.append({i, rank + 1 + i});
    merged[i] *= factors[i - 1];
  }
  order.append({rank + 1, 2 * rank + 2});
  merged.push_back(channels);
  return b.reshape(b.transpose(b.reshape(stacked, split), order), merged);
}

Value PhasedConv::build(ArrayRef<int64_t> resultShape, GraphBuilder &b) const {
  Shape low, high, starts = {0}, ones(factors.size(), 1),
                   none(factors.size(), 0);
  for (auto [i, factor, offset] : llvm::enumerate(factors, offsets)) {
    int64_t first = llvm::divideFloorSigned(offset, factor);
    int64_t last =
        llvm::divideFloorSigned(offset + resultShape[i + 1] - 1, factor);
    low.push_back(-first);
    high.push_back(last + shapeOf(filter)[i + 1] / factor -
                   shapeOf(input)[i + 1]);
    starts.push_back(offset - first * factor);
  }
  starts.push_back(0);

  Value phaseBias;
  if (bias) {
    int64_t perGroup = sizeOf(bias) / getGroups();
    phaseBias = b.broadcast(b.reshape(bias, {getGroups(), 1, perGroup}),
                            {getGroups(), llvm::product_of(factors), perGroup});
    phaseBias = b.reshape(phaseBias, sizeOf(phaseBias));
  }
  Value padded = padOrCrop(input, low, high, b);
  Value stacked = b.conv(padded, stackPhases(b), ones, ones, none, none);
  auto conv = stacked.getDefiningOp<ConvOp>();
  if (phaseBias)
    conv.getBiasMutable().assign(phaseBias);
  if (activation != Activation::None)
    conv.setActivation(activation);
  conv.setSlopeAttr(slope);
  return b.slice(interleavePhases(stacked, b), starts, resultShape,
                 Shape(resultShape.size(), 1));
}

/// Puts `dilation - 1` zeros after each element along `dim`.
static Value dilate(Value input, int64_t dim, int64_t dilation,
                    GraphBuilder &b) {
  Shape split(shapeOf(input)), merged = split;
  split.insert(split.begin() + dim + 1, 1);
  merged[dim] *= dilation;
  Shape none(split.size(), 0), after = none;
  after[dim + 1] = dilation - 1;
  Value spread = b.reshape(b.pad(b.reshape(input, split), none, after), merged);
  return b.narrow(spread, dim, 0, merged[dim] - dilation + 1);
}

static Value lowerConvTranspose(ConvTransposeOp op, GraphBuilder &b) {
  // Swap the input and output channels within each group.
  ArrayRef<int64_t> shape = shapeOf(op.getFilter());
  int64_t groups = shapeOf(op).back() / shape.back();
  int64_t inputs = shape.front() / groups;
  Shape swapped(shape);
  swapped.front() = shapeOf(op).back();
  swapped.back() = inputs;
  Value filter = b.reshape(op.getFilter(),
                           {groups, inputs,
                            llvm::product_of(shape.drop_front().drop_back()),
                            shape.back()});
  filter = b.reshape(b.transpose(filter, {0, 3, 2, 1}), swapped);

  PhasedConv phased{op.getInput(), {}, {}, Shape(op.getStrides()), {}};
  Shape none(shape.size(), 0), after = none, starts = none;
  Shape steps(shape.size(), 1);
  for (auto [i, factor] : llvm::enumerate(phased.factors)) {
    filter = dilate(filter, i + 1, op.getDilations()[i], b);
    int64_t window = shapeOf(filter)[i + 1];
    auto padded = static_cast<int64_t>(llvm::alignTo(window, factor));
    after[i + 1] = padded - window;
    starts[i + 1] = padded - 1;
    steps[i + 1] = -1;
    phased.offsets.push_back(op.getLow()[i] - padded + factor);
  }
  filter = b.pad(filter, none, after);
  phased.filter = b.slice(filter, starts, shapeOf(filter), steps);
  return phased.build(shapeOf(op), b);
}

/// Taps that read copies of one element can be added up beforehand. After a
/// doubling in two dimensions, a 3x3 filter then needs 4 taps, not 9, and the
/// upsampled tensor never exists.
static Value convolveBeforeUpsampling(ConvOp op, GraphBuilder &b) {
  auto isOne = [](int64_t value) { return value == 1; };
  if (op.getResidual() || !llvm::all_of(op.getStrides(), isOne) ||
      !llvm::all_of(op.getDilations(), isOne))
    return {};
  size_t rank = op.getLow().size();
  PhasedConv phased{op.getInput(),    {}, op.getBias(),
                    Shape(rank, 1),   {}, op.getActivation(),
                    op.getSlopeAttr()};
  while (auto resize = phased.input.getDefiningOp<ResizeOp>()) {
    std::optional<int64_t> repeats = resize.getRepeats();
    if (!repeats || resize.getDim() == 0 || resize.getDim() > rank)
      break;
    phased.factors[resize.getDim() - 1] *= *repeats;
    phased.input = resize.getInput();
  }

  Shape shape(shapeOf(op.getFilter())), ones(rank + 2, 1), window = ones;
  Shape low(rank + 2, 0);
  for (auto [i, factor] : llvm::enumerate(phased.factors)) {
    shape[i + 1] = llvm::alignTo(shape[i + 1] + factor - 1, factor);
    window[i + 1] = factor;
    low[i + 1] = factor - 1;
    phased.offsets.push_back(-op.getLow()[i]);
  }
  // The new filter is made during each call and counts against the limit. The
  // taps saved must also outweigh the phases computed past the borders.
  constexpr int64_t kLeastResultPerFilter = 4;
  int64_t filterSize = llvm::product_of(shape);
  if (phased.input == op.getInput() ||
      filterSize * kLeastResultPerFilter > sizeOf(op) ||
      filterSize >= sizeOf(op.getFilter()) * llvm::product_of(phased.factors))
    return {};
  phased.filter = b.create<PoolOp>(shape, elementOf(op), Reducer::Sum,
                                   op.getFilter(), window, ones, ones, low);
  return phased.build(shapeOf(op), b);
}

//===----------------------------------------------------------------------===//
// Matrix products
//===----------------------------------------------------------------------===//

static bool hasEpilogue(MatmulOp op) {
  return op.getBias() || op.getResidual() || op.getGate() ||
         op.getActivation() != Activation::None;
}

/// The libraries multiply neither integers nor along an empty dimension.
static Value multiplyAndReduce(MatmulOp op, GraphBuilder &b) {
  if (hasEpilogue(op) ||
      (isa<FloatType>(elementOf(op)) && sizeOf(op.getLhs()) != 0))
    return {};
  Shape lhs(shapeOf(op.getLhs())), rhs(shapeOf(op.getRhs()));
  lhs.push_back(1);
  rhs.insert(rhs.end() - 2, 1);
  Value terms = b.mul(b.reshape(op.getLhs(), lhs), b.reshape(op.getRhs(), rhs));
  Value sum = b.reduce(Reducer::Sum, terms, rankOf(terms) - 2);
  return b.cast(b.reshape(sum, shapeOf(op)), elementOf(op));
}

/// Rows that repeat are multiplied once.
static Value multiplyBeforeBroadcast(MatmulOp op, GraphBuilder &b) {
  auto broadcast = op.getLhs().getDefiningOp<BroadcastOp>();
  if (!broadcast || hasEpilogue(op) || elementOf(op) != elementOf(broadcast) ||
      rankOf(broadcast.getInput()) == 0 ||
      shapeOf(broadcast.getInput()).back() != shapeOf(broadcast).back())
    return {};
  return b.broadcast(b.matmul(broadcast.getInput(), op.getRhs()), shapeOf(op));
}

static Value flattenBatch(MatmulOp op, GraphBuilder &b) {
  constexpr int64_t kMaxBatchRank = std::size(rt::MatmulProblem{}.batch);
  if (hasEpilogue(op) || rankOf(op) <= kMaxBatchRank + 2)
    return {};
  auto flatten = [&](Value operand) {
    Shape full(shapeOf(op).drop_back(2));
    ArrayRef<int64_t> matrix = shapeOf(operand).take_back(2);
    if (llvm::product_of(matrix) == sizeOf(operand))
      return b.reshape(operand, {1, matrix[0], matrix[1]});
    int64_t batch = llvm::product_of(full);
    llvm::append_range(full, matrix);
    return b.reshape(b.broadcast(operand, full), {batch, matrix[0], matrix[1]});
  };
  Value lhs = flatten(op.getLhs());
  Value product = b.matmul(lhs, flatten(op.getRhs()));
  product.setType(typeOf(product).clone(elementOf(op)));
  return b.reshape(product, shapeOf(op));
}

void autochunk::addLibraryRewrites(RewritePatternSet &patterns) {
  addRewrite(patterns, extractWidePadding);
  addRewrite(patterns, absorbZeroPadding);
  addRewrite(patterns, lowerConvTranspose);
  addRewrite(patterns, multiplyAndReduce);
  addRewrite(patterns, multiplyBeforeBroadcast);
  addRewrite(patterns, flattenBatch);
}

void autochunk::addUpsamplingRewrites(RewritePatternSet &patterns) {
  addRewrite(patterns, convolveBeforeUpsampling);
}
