#include "Graph/Builder.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

Shape graph::broadcastShapes(ArrayRef<int64_t> a, ArrayRef<int64_t> b) {
  if (a.size() < b.size())
    std::swap(a, b);
  Shape shape(a);
  for (auto [size, other] : llvm::zip(llvm::reverse(shape), llvm::reverse(b)))
    if (size == 1)
      size = other;
  return shape;
}

int64_t graph::countWindows(int64_t padded, int64_t window, int64_t stride,
                            int64_t dilation) {
  return llvm::divideFloorSigned(padded - (window - 1) * dilation - 1, stride) +
         1;
}

Value GraphBuilder::scalar(double value, Type element) {
  Attribute number;
  if (isa<FloatType>(element))
    number = builder.getFloatAttr(element, value);
  else
    number = builder.getIntegerAttr(
        element, APInt(element.getIntOrFloatBitWidth(), std::llround(value),
                       /*isSigned=*/true, /*implicitTrunc=*/true));
  return constant(
      DenseElementsAttr::get(RankedTensorType::get({}, element), number));
}

Value GraphBuilder::scalarFor(double value, Value peer) {
  return scalar(value, computeType(elementOf(peer)));
}

Value GraphBuilder::constant(DenseElementsAttr value) {
  return ConstantOp::create(builder, location, value.getType(), value);
}

Value GraphBuilder::iota(Ints shape, int64_t dim, Type element) {
  return create<IotaOp>(shape, element, dim);
}

Value GraphBuilder::map(Function function, ArrayRef<Value> inputs) {
  Shape shape;
  for (Value input : inputs)
    shape = broadcastShapes(shape, shapeOf(input));
  SmallVector<Value> operands;
  for (Value input : inputs)
    operands.push_back(rankOf(input) ? expandTo(input, shape.size()) : input);

  ArrayRef<Value> values = inputs.drop_front(function == Function::Select);
  const Value *leader = llvm::find_if(values, rankOf);
  Type element = elementOf(leader == values.end() ? values.front() : *leader);
  return create<MapOp>(shape,
                       isPredicate(function) ? builder.getI1Type() : element,
                       function, operands);
}

Value GraphBuilder::cast(Value input, Type element) {
  return create<CastOp>(shapeOf(input), element, input);
}

Value GraphBuilder::reshape(Value input, Ints shape) {
  return create<ReshapeOp>(shape, elementOf(input), input);
}

Value GraphBuilder::expandTo(Value input, int64_t rank) {
  Shape shape(rank - rankOf(input), 1);
  llvm::append_range(shape, shapeOf(input));
  return reshape(input, shape);
}

Value GraphBuilder::transpose(Value input, Ints permutation) {
  return create<TransposeOp>(applyPermutation(shapeOf(input), permutation),
                             elementOf(input), input, permutation);
}

Value GraphBuilder::broadcast(Value input, Ints shape) {
  if (rankOf(input))
    input = expandTo(input, shape.size());
  return create<BroadcastOp>(shape, elementOf(input), input);
}

Value GraphBuilder::slice(Value input, Ints starts, Ints sizes, Ints steps) {
  return create<SliceOp>(sizes, elementOf(input), input, starts, steps);
}

Value GraphBuilder::narrow(Value input, int64_t dim, int64_t start,
                           int64_t size) {
  Shape starts(rankOf(input), 0), sizes(shapeOf(input));
  starts[dim] = start;
  sizes[dim] = size;
  return slice(input, starts, sizes, Shape(rankOf(input), 1));
}

Value GraphBuilder::concat(ArrayRef<Value> inputs, int64_t dim) {
  Shape shape(shapeOf(inputs.front()));
  for (Value input : inputs.drop_front())
    shape[dim] += shapeOf(input)[dim];
  return create<ConcatOp>(shape, elementOf(inputs.front()), inputs, dim);
}

Value GraphBuilder::pad(Value input, Ints low, Ints high, PadMode mode,
                        Value value) {
  Shape shape(shapeOf(input));
  for (auto [size, before, after] : llvm::zip(shape, low, high))
    size += before + after;
  if (Ints(shape) == shapeOf(input))
    return input;
  if (mode == PadMode::Constant && !value)
    value = scalar(0, elementOf(input));
  return create<PadOp>(shape, elementOf(input), mode, input, value, low, high);
}

Value GraphBuilder::reduce(Reducer reducer, Value input, Ints dims) {
  bool findsPosition = reducer == Reducer::ArgMax || reducer == Reducer::ArgMin;
  Shape sorted(dims);
  llvm::sort(sorted);
  return create<ReduceOp>(getReducedShape(reducer, shapeOf(input), dims),
                          findsPosition ? builder.getI64Type()
                                        : elementOf(input),
                          reducer, input, Ints(sorted));
}

Value GraphBuilder::conv(Value input, Value filter, Ints strides,
                         Ints dilations, Ints low, Ints high) {
  Shape shape(shapeOf(input));
  for (size_t i = 0; i < strides.size(); ++i)
    shape[i + 1] =
        countWindows(shape[i + 1] + low[i] + high[i], shapeOf(filter)[i + 1],
                     strides[i], dilations[i]);
  shape.back() = shapeOf(filter).front();
  return create<ConvOp>(shape, elementOf(input), input, filter, strides,
                        dilations, low, high, Value(), Value(),
                        Activation::None, /*slope=*/nullptr, Value());
}

Value GraphBuilder::matmul(Value lhs, Value rhs) {
  Shape shape =
      broadcastShapes(shapeOf(lhs).drop_back(2), shapeOf(rhs).drop_back(2));
  shape.append({shapeOf(lhs).drop_back().back(), shapeOf(rhs).back()});
  lhs = expandTo(lhs, shape.size());
  rhs = expandTo(rhs, shape.size());
  return create<MatmulOp>(shape, elementOf(lhs), lhs, rhs, Value(), Value(),
                          Activation::None, /*slope=*/nullptr, Value());
}

Value GraphBuilder::kernel(
    Value input, function_ref<Value(GraphBuilder &, Value)> buildBody) {
  auto kernel = KernelOp::create(builder, location, input.getType(), input,
                                 Value(), ValueRange(), nullptr, nullptr);
  OpBuilder::InsertionGuard guard(builder);
  Block *body = builder.createBlock(&kernel.getBodyRegion(), {},
                                    input.getType(), location);
  Value root = buildBody(*this, body->getArgument(0));
  YieldOp::create(builder, location, root);
  kernel.getResult().setType(typeOf(root));
  return kernel;
}

Value GraphBuilder::copy(Value input) {
  return kernel(input, [](GraphBuilder &, Value value) { return value; });
}
