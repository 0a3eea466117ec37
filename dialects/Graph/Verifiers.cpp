//===- Verifiers.cpp - What makes each op well formed ---------------------===//

#include "Graph/Expect.h"

#include "autochunk/Runtime/Library/AttentionGradient.h"
#include "autochunk/Runtime/Library/Lines.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

static LogicalResult expectArray(Operation *op, StringRef name,
                                 ArrayRef<int64_t> values, int64_t size,
                                 int64_t least, int64_t most) {
  if (std::ssize(values) != size)
    return op->emitOpError("expects ") << size << " entries in " << name;
  for (int64_t value : values)
    if (value < least || value > most)
      return op->emitOpError("expects ") << name << " from " << least << " to "
                                         << most << ", not " << value;
  return success();
}

static LogicalResult expectPermutation(Operation *op,
                                       ArrayRef<int64_t> values) {
  int64_t rank = rankOf(op->getResult(0));
  if (failed(expectArray(op, "the permutation", values, rank, 0, rank - 1)))
    return failure();
  if (!isPermutationVector(values))
    return op->emitOpError("names a dimension twice in its permutation");
  return success();
}

/// The strides, dilations and low padding that all sliding windows have.
template <typename OpT>
static LogicalResult expectSliding(OpT op, int64_t rank) {
  return success(
      succeeded(
          expectArray(op, "strides", op.getStrides(), rank, 1, kMaxFactor)) &&
      succeeded(expectArray(op, "dilations", op.getDilations(), rank, 1,
                            kMaxFactor)) &&
      succeeded(expectArray(op, "low", op.getLow(), rank, 0, kMaxOffset)));
}

template <typename OpT>
static LogicalResult expectEpilogue(OpT op) {
  if ((op.getActivation() == Activation::LeakyRelu) !=
      op.getSlope().has_value())
    return op.emitOpError("expects a slope with a leaky_relu, and only then");
  if (op.getBias() && failed(expectType(op, "bias", op.getBias(),
                                        shapeOf(op).back(), elementOf(op))))
    return failure();
  return op.getResidual() ? expectType(op, "residual", op.getResidual(),
                                       shapeOf(op), elementOf(op))
                          : success();
}

LogicalResult WeightOp::verify() {
  if (getOrder() && getHome() != Home::Device)
    return emitOpError("has an order, and so must be on the device");
  return getOrder() ? expectPermutation(*this, *getOrder()) : success();
}

LogicalResult ConstantOp::verify() {
  if (!isa<DenseElementsAttr>(getValue()))
    return emitOpError("expects dense elements");
  return success();
}

LogicalResult IotaOp::verify() { return expectDim(*this, getDim(), *this); }

LogicalResult MapOp::verify() {
  Function function = getFunction();
  StringRef name = stringifyFunction(function);
  if (getInputs().size() != getArity(function))
    return emitOpError() << name << " takes " << getArity(function)
                         << " operands";
  for (Value input : getInputs())
    if (failed(expectBroadcast(*this, input, shapeOf(*this))))
      return failure();

  bool selects = function == Function::Select;
  if (selects && !elementOf(getInputs().front()).isInteger(1))
    return emitOpError("select takes a condition of i1");
  OperandRange values = getInputs().drop_front(selects);
  Type type = computeType(elementOf(values.front()));
  for (Value value : values)
    if (computeType(elementOf(value)) != type)
      return emitOpError("mixes ") << elementOf(values.front()) << " and "
                                   << elementOf(value) << "; cast one";
  if (isPredicate(function) ? !elementOf(*this).isInteger(1)
                            : computeType(elementOf(*this)) != type)
    return emitOpError() << name << " of " << elementOf(values.front())
                         << " cannot give " << elementOf(*this);

  bool needsFloats =
      (function >= Function::Atan2 && function <= Function::NextAfter) ||
      (function >= Function::Floor && function <= Function::IsInf);
  bool needsIntegers = function == Function::Not ||
                       (function >= Function::And && function <= Function::Shr);
  if (isa<FloatType>(type) ? needsIntegers : needsFloats)
    return emitOpError() << name << " is not defined on " << type;
  return success();
}

//===----------------------------------------------------------------------===//
// Data movement
//===----------------------------------------------------------------------===//

LogicalResult ReshapeOp::verify() {
  if (sizeOf(getInput()) != sizeOf(*this))
    return emitOpError("changes the number of elements");
  return success();
}

LogicalResult TransposeOp::verify() {
  if (rankOf(getInput()) != rankOf(*this))
    return emitOpError("changes the rank");
  if (failed(expectPermutation(*this, getPermutation())))
    return failure();
  return expectResult(*this,
                      applyPermutation(shapeOf(getInput()), getPermutation()));
}

LogicalResult BroadcastOp::verify() {
  return expectBroadcast(*this, getInput(), shapeOf(*this));
}

LogicalResult SliceOp::verify() {
  int64_t rank = rankOf(*this);
  if (rankOf(getInput()) != rank)
    return emitOpError("changes the rank");
  if (failed(expectArray(*this, "starts", getStarts(), rank, -1, kMaxOffset)) ||
      failed(expectArray(*this, "steps", getSteps(), rank, -kMaxOffset,
                         kMaxOffset)))
    return failure();
  for (auto [dim, extent, size, start, step] : llvm::enumerate(
           shapeOf(getInput()), shapeOf(*this), getStarts(), getSteps())) {
    if (step == 0)
      return emitOpError("has a step of zero");
    int64_t room = step > 0 ? extent - 1 - start : start;
    if (size > 0 &&
        (start < 0 || start >= extent || size - 1 > room / std::abs(step)))
      return emitOpError("reads past the end of dimension ") << dim;
  }
  return success();
}

LogicalResult ConcatOp::verify() {
  if (failed(expectDim(*this, getDim(), *this)))
    return failure();
  Shape shape(shapeOf(*this));
  int64_t total = 0;
  for (Value input : getInputs()) {
    if (rankOf(input) == rankOf(*this))
      shape[getDim()] = shapeOf(input)[getDim()];
    if (failed(expectType(*this, "input", input, shape, elementOf(*this))))
      return failure();
    total += shape[getDim()];
  }
  shape[getDim()] = total;
  return expectResult(*this, shape);
}

LogicalResult PadOp::verify() {
  Shape shape(shapeOf(getInput()));
  if (failed(
          expectArray(*this, "low", getLow(), shape.size(), 0, kMaxOffset)) ||
      failed(
          expectArray(*this, "high", getHigh(), shape.size(), 0, kMaxOffset)))
    return failure();
  bool fills = getMode() == PadMode::Constant;
  if (fills != static_cast<bool>(getValue()) || (fills && rankOf(getValue())))
    return emitOpError("takes a rank-0 value just if its mode is constant");
  for (auto [size, low, high] : llvm::zip(shape, getLow(), getHigh())) {
    int64_t widest = std::max(low, high);
    if (widest > 0 && !fills &&
        (size == 0 || (getMode() == PadMode::Reflect && widest >= size)))
      return emitOpError("cannot add ")
             << widest << " elements from a dimension of " << size;
    size += low + high;
  }
  return expectResult(*this, shape);
}

LogicalResult GatherOp::verify() {
  if (failed(expectArray(*this, "dims", getDims(), rankOf(getInput()), -1,
                         rankOf(*this) - 1)))
    return failure();
  if (llvm::count(getDims(), -1) != std::ssize(getIndices()))
    return emitOpError("needs one tensor of indices for each -1 in dims");
  for (Value indices : getIndices())
    if (failed(expectBroadcast(*this, indices, shapeOf(*this))))
      return failure();
  for (auto [extent, dim] : llvm::zip(shapeOf(getInput()), getDims()))
    if (sizeOf(*this) > 0 && (dim < 0 ? 1 : shapeOf(*this)[dim]) > extent)
      return emitOpError("reads past the end of a dimension of ") << extent;
  if (std::optional<ArrayRef<int64_t>> windows = getWindows()) {
    if (failed(expectArray(*this, "windows", *windows,
                           kWindowSize * getIndices().size(), -kMaxOffset,
                           kMaxOffset)))
      return failure();
    for (ArrayRef<int64_t> w = *windows; !w.empty();
         w = w.drop_front(kWindowSize))
      if (w[0] < -1 || w[0] >= rankOf(*this) || std::abs(w[1]) > kMaxFactor ||
          w[2] < 1 || w[3] > w[4])
        return emitOpError("has a malformed window");
  }
  return expectResult(*this, shapeOf(*this), elementOf(getInput()));
}

//===----------------------------------------------------------------------===//
// Reductions and windows
//===----------------------------------------------------------------------===//

LogicalResult ReduceOp::verify() {
  if (failed(expectDims(*this, getDims(), getInput())))
    return failure();
  Reducer reducer = getReducer();
  Type element = elementOf(getInput());
  if ((getNumStatistics(reducer) || reducer == Reducer::Mean) &&
      !isa<FloatType>(element))
    return emitOpError() << stringifyReducer(reducer) << " needs floats";
  if (reducer == Reducer::ArgMax || reducer == Reducer::ArgMin) {
    if (getDims().size() != 1)
      return emitOpError("finds a position in one dimension only");
    element = IntegerType::get(getContext(), 64);
  }
  return expectResult(
      *this, getReducedShape(reducer, shapeOf(getInput()), getDims()), element);
}

LogicalResult PoolOp::verify() {
  int64_t rank = rankOf(*this);
  if (rankOf(getInput()) != rank)
    return emitOpError("changes the rank");
  if (!llvm::is_contained({Reducer::Sum, Reducer::Max, Reducer::ArgMax},
                          getReducer()))
    return emitOpError("takes the sum, max or argmax");
  if (failed(expectArray(*this, "window", getWindow(), rank, 1, kMaxFactor)) ||
      failed(expectSliding(*this, rank)))
    return failure();
  if (sizeOf(getInput()) == 0 && sizeOf(*this) != 0)
    return emitOpError("has no elements to reduce");
  return expectResult(*this, shapeOf(*this),
                      getReducer() == Reducer::ArgMax
                          ? IntegerType::get(getContext(), 64)
                          : elementOf(getInput()));
}

LogicalResult SoftmaxOp::verify() { return expectDim(*this, getDim(), *this); }

//===----------------------------------------------------------------------===//
// Library calls
//===----------------------------------------------------------------------===//

template <typename OpT>
static LogicalResult expectConvolution(OpT op) {
  int64_t rank = rankOf(op);
  if (rank < 3 || rank > 5 || rankOf(op.getInput()) != rank ||
      rankOf(op.getFilter()) != rank)
    return op.emitOpError("expects tensors of one rank, from 3 to 5");
  if (sizeOf(op.getFilter()) == 0)
    return op.emitOpError("has an empty filter");
  return expectSliding(op, rank - 2);
}

static LogicalResult expectPrologue(ConvOp op) {
  using enum Activation;
  Value affine = op.getAffine();
  if (!llvm::is_contained({None, Relu, Silu}, op.getPrologue()) ||
      (!affine && op.getPrologue() != None))
    return op.emitOpError("may first apply a relu or a silu, after an affine");
  if (!affine)
    return success();
  if (!isHalf(elementOf(op)) || op.getGroups() != 1)
    return op.emitOpError("has an affine, and needs a half type and one group");
  ArrayRef<int64_t> input = shapeOf(op.getInput());
  int64_t images = sizeOf(affine) == 2 * input.back() ? 1 : input.front();
  return expectType(op, "affine", affine, {images, 2, input.back()},
                    computeType(elementOf(op)));
}

LogicalResult ConvOp::verify() {
  if (failed(expectConvolution(*this)) ||
      failed(expectArray(*this, "high", getHigh(), getLow().size(), 0,
                         kMaxOffset)))
    return failure();
  Shape shape(shapeOf(getInput()));
  ArrayRef<int64_t> filter = shapeOf(getFilter());
  if (getGroups() == 0 || shape.back() % filter.back() != 0 ||
      filter.front() % getGroups() != 0)
    return emitOpError("cannot apply the filter ")
           << getFilter().getType() << " to " << shape.back() << " channels";
  for (size_t i = 0; i < getLow().size(); ++i)
    shape[i + 1] =
        countWindows(shape[i + 1] + getLow()[i] + getHigh()[i], filter[i + 1],
                     getStrides()[i], getDilations()[i]);
  shape.back() = filter.front();
  return success(succeeded(expectResult(*this, shape)) &&
                 succeeded(expectPrologue(*this)) &&
                 succeeded(expectEpilogue(*this)));
}

LogicalResult ConvTransposeOp::verify() {
  if (failed(expectConvolution(*this)))
    return failure();
  ArrayRef<int64_t> input = shapeOf(getInput()), filter = shapeOf(getFilter());
  int64_t groups = shapeOf(*this).back() / filter.back();
  if (input.back() != filter.front() || groups == 0 ||
      shapeOf(*this).back() % filter.back() != 0 || input.back() % groups != 0)
    return emitOpError("has channels that do not fit the filter ")
           << getFilter().getType();
  if (input.front() != shapeOf(*this).front())
    return emitOpError("changes the batch size");
  return success();
}

/// A sum of products of `element`s may be kept in f32, and has the type of any
/// accumulator that it is added to.
template <typename OpT>
static LogicalResult expectSum(OpT op, ArrayRef<int64_t> shape, Type element) {
  Type sum = elementOf(op).isF32() ? computeType(element) : element;
  return success(succeeded(expectResult(op, shape, sum)) &&
                 (!op.getAccumulator() ||
                  succeeded(expectType(op, "accumulator", op.getAccumulator(),
                                       shape, sum))));
}

LogicalResult FilterGradientOp::verify() {
  ArrayRef<int64_t> input = shapeOf(getInput()), filter = shapeOf(*this);
  ArrayRef<int64_t> gradient = shapeOf(getGradient());
  int64_t rank = rankOf(*this);
  if (rank < 3 || rank > 5 || std::ssize(input) != rank ||
      std::ssize(gradient) != rank)
    return emitOpError("expects tensors of one rank, from 3 to 5");
  if (llvm::is_contained(llvm::concat<const int64_t>(input, gradient, filter),
                         0))
    return emitOpError("has an empty tensor");
  if (failed(expectSliding(*this, rank - 2)))
    return failure();
  if (input.front() != gradient.front() || gradient.back() != filter.front() ||
      input.back() % filter.back() != 0 || filter.front() % getGroups() != 0)
    return emitOpError("has a batch or channels that do not fit the filter");
  for (auto [i, stride, dilation, low] :
       llvm::enumerate(getStrides(), getDilations(), getLow()))
    if (low < 0 || llvm::divideCeilSigned(low, dilation) >= filter[i + 1] ||
        gradient[i + 1] > llvm::divideCeilSigned(input[i + 1] + low, stride))
      return emitOpError("has a window that lies wholly in the padding");

  Type element = elementOf(getInput());
  return success(succeeded(expectType(*this, "gradient", getGradient(),
                                      gradient, element)) &&
                 succeeded(expectSum(*this, filter, element)));
}

static LogicalResult expectGate(MatmulOp op) {
  Value gate = op.getGate();
  Shape shape(shapeOf(op));
  for (int64_t dim = rankOf(op) - 2;
       dim >= 0 && rankOf(gate) == rankOf(op) && shapeOf(gate)[dim] == 1; --dim)
    shape[dim] = 1;
  Type element = elementOf(op);
  return expectType(op, "gate", gate, shape,
                    elementOf(gate).isF32() ? computeType(element) : element);
}

LogicalResult MatmulOp::verify() {
  ArrayRef<int64_t> lhs = shapeOf(getLhs()), rhs = shapeOf(getRhs());
  if (lhs.size() < 2 || lhs.size() != rhs.size())
    return emitOpError("expects operands of one rank, 2 or more");
  Shape shape = broadcastShapes(lhs.drop_back(2), rhs.drop_back(2));
  int64_t rows = lhs[lhs.size() - 2];
  shape.append({lhs.back(), rhs.back()});
  if (rhs[rhs.size() - 2] != lhs.back())
    return emitOpError("has inner dimensions that differ");
  if (failed(expectBroadcast(*this, getRhs(), shape)))
    return failure();
  shape[shape.size() - 2] = rows;

  Type element = elementOf(getLhs());
  if (elementOf(getRhs()) != element)
    return emitOpError("mixes ") << element << " and " << elementOf(getRhs());
  bool isPlain =
      !getBias() && !getGate() && getActivation() == Activation::None;
  if (isPlain && elementOf(*this).isF32())
    element = computeType(element);
  return success(succeeded(expectResult(*this, shape, element)) &&
                 succeeded(expectEpilogue(*this)) &&
                 (!getGate() || succeeded(expectGate(*this))));
}

LogicalResult ContractOp::verify() {
  if (rankOf(getLhs()) < 2 || rankOf(getRhs()) < 2 || sizeOf(getLhs()) == 0)
    return emitOpError("expects operands of rank 2 or more, with some rows");
  Shape rhs(shapeOf(getLhs()));
  rhs.back() = shapeOf(getRhs()).back();
  Shape shape = {shapeOf(getLhs()).back(), rhs.back()};
  Type element = elementOf(getLhs());
  return success(succeeded(expectType(*this, "rhs", getRhs(), rhs, element)) &&
                 succeeded(expectSum(*this, shape, element)));
}

LogicalResult AttentionOp::verify() {
  if ((getSeeing() || getPast()) && !getCausal())
    return emitOpError("sees all its keys, unless it is causal");
  for (Value operand : getOperands())
    if (operand != getSeeing() &&
        rankOf(operand) != std::max<int64_t>(rankOf(*this), 4))
      return emitOpError("expects operands of one rank, 4 or more");
  ArrayRef<int64_t> query = shapeOf(getQuery()).take_back(3),
                    key = shapeOf(getKey()).take_back(3);
  auto batched = [&](ArrayRef<int64_t> inner) {
    Shape shape(shapeOf(getQuery()).drop_back(3));
    llvm::append_range(shape, inner);
    return shape;
  };
  int64_t valueSize = shapeOf(getValue()).back();
  Type element = elementOf(*this);
  if (failed(expectType(*this, "key", getKey(),
                        batched({key[0], key[1], query[2]}), element)) ||
      failed(expectType(*this, "value", getValue(),
                        batched({key[0], key[1], valueSize}), element)))
    return failure();
  if (key[1] == 0 || key[2] == 0 || query[1] % key[1] != 0)
    return emitOpError("cannot serve ")
           << query[1] << " query heads with the key " << getKey().getType();
  if (getPast() && std::cmp_greater_equal(getPast(), key[0]))
    return emitOpError("has a past that is not within its keys");
  if (getBiases().size() > 2)
    return emitOpError("takes two biases at most");
  for (Value bias : getBiases()) {
    if (elementOf(bias) != element && elementOf(bias) != computeType(element))
      return emitOpError("mixes ") << element << " and " << elementOf(bias);
    if (failed(expectBroadcast(*this, bias,
                               batched({query[1], query[0], key[0]}))))
      return failure();
    if (ArrayRef<int64_t> batch = shapeOf(bias).drop_back(3);
        llvm::product_of(batch) != 1 && batch != ArrayRef(batched({})))
      return emitOpError("broadcasts a bias along only a part of the batch");
  }
  return expectResult(*this, batched({query[0], query[1], valueSize}));
}

LogicalResult AttentionGradientOp::verify() {
  ArrayRef<int64_t> query = shapeOf(getQuery()), key = shapeOf(getKey());
  Type element = elementOf(*this);
  if (query.size() != 4 || key.size() != 4 || element.isF64() ||
      sizeOf(getQuery()) == 0 || sizeOf(getKey()) == 0 ||
      query[2] % key[2] != 0 ||
      query[3] > rt::AttentionGradientProblem::kMaxHead ||
      !(getScale().convertToDouble() > 0))
    return emitOpError("expects heads of f32 or a half type, of up to 128 "
                       "features, and a positive scale");
  Shape ofKeys = {query[0], key[1], key[2], query[3]};
  Shape scores = {query[0], query[2], query[1], key[1]};
  if (getBias() && rankOf(getBias()) != 4)
    return emitOpError("expects a bias of rank 4");
  return success(
      succeeded(expectType(*this, "key", getKey(), ofKeys, element)) &&
      succeeded(expectType(*this, "value", getValue(), ofKeys, element)) &&
      succeeded(expectType(*this, "result", getAttended(), query, element)) &&
      succeeded(expectType(*this, "gradient", getGradient(), query, element)) &&
      (!getBias() || succeeded(expectBroadcast(*this, getBias(), scores))) &&
      succeeded(expectResult(*this, {query[0],
                                     query[2] / key[2] * query[1] + 2 * key[1],
                                     key[2], query[3]})));
}

LogicalResult ScanOp::verify() {
  if (getCombiner() == Combiner::Replace)
    return emitOpError("takes the sum, product, max, min or logaddexp");
  if (getCombiner() == Combiner::LogAddExp && !isa<FloatType>(elementOf(*this)))
    return emitOpError("needs floats for logaddexp");
  return expectDim(*this, getDim(), *this);
}

LogicalResult ArgsortOp::verify() {
  if (failed(expectDim(*this, getDim(), *this)) ||
      failed(expectDim(*this, getDim(), getInput())))
    return failure();
  Shape shape(shapeOf(getInput()));
  if (int64_t count = shapeOf(*this)[getDim()];
      count <= rt::ArgsortProblem::kMaxCount)
    shape[getDim()] = std::min(shape[getDim()], count);
  return expectResult(*this, shape);
}

LogicalResult FftOp::verify() {
  Value signal = getInput(), spectrum = getResult();
  if (getInverse())
    std::swap(signal, spectrum);
  Shape shape(shapeOf(signal));
  if (shape.size() < 2 || shape.back() < 1 || shape.back() > 2 ||
      shape.end()[-2] < 1)
    return emitOpError("expects a signal that ends in [n, 1] or [n, 2]");
  if (!elementOf(signal).isF32() && !elementOf(signal).isF64())
    return emitOpError("expects elements of f32 or f64");
  if (std::exchange(shape.back(), 2) == 1)
    shape.end()[-2] = shape.end()[-2] / 2 + 1;
  return expectType(*this, "spectrum", spectrum, shape, elementOf(signal));
}

LogicalResult ScatterOp::verify() {
  if (getCombiner() == Combiner::LogAddExp)
    return emitOpError("takes replace, or the sum, product, max or min");
  if (failed(expectDim(*this, getDim(), *this)) ||
      failed(expectDim(*this, getDim(), getUpdates())))
    return failure();
  Shape shape(shapeOf(*this));
  shape[getDim()] = shapeOf(getUpdates())[getDim()];
  if (failed(
          expectType(*this, "updates", getUpdates(), shape, elementOf(*this))))
    return failure();
  if (sizeOf(getIndices()) != sizeOf(getUpdates()))
    std::fill(shape.begin() + getDim() + 1, shape.end(), 1);
  return expectType(*this, "indices", getIndices(), shape,
                    elementOf(getIndices()));
}

//===----------------------------------------------------------------------===//
// Kernels
//===----------------------------------------------------------------------===//

static LogicalResult verifyTile(KernelOp kernel) {
  ReduceOp reduce = kernel.getReduction();
  int64_t rank = rankOf(kernel.getRoot());
  ArrayRef<int64_t> extents = *kernel.getExtents();
  if (failed(expectArray(kernel, "the tile", extents,
                         rank + (reduce ? reduce.getDims().size() : 0), 1,
                         kMaxElements)))
    return failure();

  Shape ranks = {std::ssize(extents)};
  for (Value input : kernel.getInputs())
    ranks.push_back(rankOf(input));
  auto fits = [&](AffineMap map, int64_t results) {
    return map.getNumResults() == results && map.getNumSymbols() == 0 &&
           map.getNumDims() == kernel.getChunks().size();
  };
  if (!llvm::all_of_zip(kernel.getOrigins()->getAsValueRange<AffineMapAttr>(),
                        ranks, fits))
    return kernel.emitOpError("needs an origin for its loops and each input");
  if (Value sum = kernel.getAccumulator())
    if (!reduce || sum.getType() != kernel.getType())
      return kernel.emitOpError(
          "has an accumulator that is not a partial result");
  return expectResult(kernel, extents.take_front(rank),
                      elementOf(kernel.getRoot()));
}

LogicalResult KernelOp::verifyRegions() {
  Block *body = getBody();
  if (body->empty() || !isa<YieldOp>(body->back()))
    return emitOpError("must end in graph.yield");
  for (Operation &op : body->without_terminator()) {
    bool isRoot = &op == getRoot().getDefiningOp() && op.hasOneUse();
    if (!op.hasTrait<Fusible>() && !(isRoot && isa<ReduceOp>(op)))
      return op.emitOpError("cannot be fused here");
  }
  bool isTile = getExtents().has_value();
  if (isTile != getOrigins().has_value() ||
      (!isTile && (getAccumulator() || !getChunks().empty())))
    return emitOpError("is a tile in part only");
  auto matches = [&](Value input, Value argument) {
    return input.getType() == argument.getType() ||
           (isTile && isModelTensor(argument.getType()) &&
            rankOf(input) == rankOf(argument) &&
            elementOf(input) == elementOf(argument));
  };
  if (!llvm::all_of_zip(getInputs(), body->getArguments(), matches))
    return emitOpError("has inputs that do not match its body's arguments");
  return isTile ? verifyTile(*this)
                : expectResult(*this, shapeOf(getRoot()), elementOf(getRoot()));
}
