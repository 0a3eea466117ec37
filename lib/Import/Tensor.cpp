//===- Tensor.cpp - NumPy's vocabulary, for building graphs ---------------===//

#include "Tensor.h"

using namespace llvm;

namespace autochunk::importer {

Shape range(int64_t begin, int64_t end) {
  return to_vector(seq(begin, std::max(begin, end)));
}

Shape join(std::initializer_list<Ints> parts) {
  Shape all;
  for (Ints part : parts)
    append_range(all, part);
  return all;
}

Shape broadcastShapes(Ints a, Ints b) {
  for (auto [m, n] : zip(reverse(a), reverse(b)))
    if (m != n && m != 1 && n != 1)
      refuse("the shapes {0} and {1} do not broadcast", describe(a),
             describe(b));
  return graph::broadcastShapes(a, b);
}

static int64_t normalizeAxis(int64_t index, int64_t rank) {
  require(index >= -rank && index < rank,
          "a tensor of rank {0} has no axis {1}", rank, index);
  return index < 0 ? index + rank : index;
}

static Shape normalizeAxes(Ints indices, int64_t rank) {
  Shape axes;
  for (int64_t index : indices)
    axes.push_back(normalizeAxis(index, rank));
  sort(axes);
  require(adjacent_find(axes) == axes.end(), "the axes {0} repeat",
          describe(indices));
  return axes;
}

/// `shape` with `sizes` in the place of the axes from `begin` up to `end`.
static Shape splice(Ints shape, int64_t begin, int64_t end, Ints sizes) {
  return join({shape.take_front(begin), sizes, shape.drop_front(end)});
}

/// Replaces a size of -1, so that the sizes multiply to `total`.
static Shape completeSizes(Ints sizes, int64_t total) {
  Shape shape(sizes);
  if (int64_t *open = find(shape, -1); open != shape.end()) {
    *open = 1;
    *open = total / std::max<int64_t>(countElements(shape), 1);
  }
  require(countElements(shape) == total,
          "{0} elements cannot take the shape {1}", total, describe(sizes));
  return shape;
}

//===----------------------------------------------------------------------===//
// Queries
//===----------------------------------------------------------------------===//

DType Tensor::type() const { return graph::getDType(graph::elementOf(*this)); }

int64_t Tensor::axis(int64_t index) const {
  return normalizeAxis(index, rank());
}

Shape Tensor::axes(Ints indices) const {
  return normalizeAxes(indices, rank());
}

Tensor Tensor::withRank(int64_t expected) const {
  require(rank() == expected, "{0} should have rank {1}", *this, expected);
  return *this;
}

ArrayRef<Number> Tensor::toNumbers() const {
  if (size() == 0)
    return {};
  if (const std::vector<Number> *numbers = owner->find(*this))
    return *numbers;
  owner->refuseUnknown(*this);
}

Number Tensor::toNumber() const { return reshape({}).toNumbers().front(); }

Shape Tensor::toInts() const {
  auto [lowest, highest] = getLimits(DType::I64);
  Shape values;
  for (Number number : toNumbers()) {
    require(number >= lowest && number <= highest, "{0} is out of range",
            *this);
    values.push_back(static_cast<int64_t>(number));
  }
  return values;
}

bool Tensor::isConstant(Number number) const {
  return size() == 1 && owner->find(*this) && toNumbers().front() == number;
}

Tensor Tensor::scalar(Number number) const {
  return owner->scalar(type(), number);
}

Tensor Tensor::positions(int64_t index) const {
  return owner->positions(shape(), axis(index));
}

//===----------------------------------------------------------------------===//
// Arithmetic
//===----------------------------------------------------------------------===//

/// Gives `x` the rank of `shape`, unless it has rank 0.
static mlir::Value align(Tensor x, Ints shape) {
  return x.along(std::ssize(shape) - x.rank(), std::ssize(shape));
}

static Tensor apply(Function function, ArrayRef<Tensor> operands) {
  Tensor last = operands.back();
  Shape shape;
  for (Tensor x : operands)
    shape = broadcastShapes(shape, x.shape());
  for (Tensor x : operands.drop_front(function == Function::Select))
    require(x.type() == last.type(), "{0} and {1} differ in type", x, last);
  return last.graph().create<graph::MapOp>(
      shape, graph::isPredicate(function) ? DType::Bool : last.type(), function,
      map_to_vector(operands, [&](Tensor x) { return align(x, shape); }));
}

Tensor Tensor::map(Function function) const { return apply(function, *this); }

Tensor map(Function function, Operand a, Operand b) {
  return apply(function, {a.like(b.tensor), b.like(a.tensor)});
}

Tensor select(Tensor condition, Operand a, Operand b) {
  return apply(Function::Select,
               {condition, a.like(b.tensor), b.like(a.tensor)});
}

Tensor reflect(Tensor x, Number low, Number high) {
  if (low == high)
    return x * 0 + low;
  Number period = 2 * (high - low);
  Tensor phase = map(Function::Mod, x - low, period);
  return min(phase, period - phase) + low;
}

Tensor Tensor::cast(DType to) const {
  return owner->create<graph::CastOp>(shape(), to, *this);
}

Tensor Tensor::widen() const {
  return graph::isHalf(graph::elementOf(*this)) ? cast(DType::F32) : *this;
}

Tensor Tensor::toFloat() const {
  return isFloat(type()) ? widen() : cast(DType::F64);
}

Tensor matmul(Tensor a, Tensor b) {
  if (a.rank() == 1)
    return matmul(a.unsqueeze(0), b).squeeze(b.rank() == 1 ? -1 : -2);
  if (b.rank() == 1)
    return matmul(a, b.unsqueeze(1)).squeeze(-1);
  require(a.dim(-1) == b.dim(-2) && a.type() == b.type(),
          "{0} cannot be multiplied by {1}", a, b);
  Shape shape =
      join({broadcastShapes(a.shape().drop_back(2), b.shape().drop_back(2)),
            a.dim(-2), b.dim(-1)});
  return a.graph().create<graph::MatmulOp>(
      shape, a.type(), align(a, shape), align(b, shape), /*bias=*/Tensor(),
      /*residual=*/Tensor(), graph::Activation::None, /*slope=*/nullptr,
      /*gate=*/Tensor());
}

//===----------------------------------------------------------------------===//
// Views and copies
//===----------------------------------------------------------------------===//

Tensor Tensor::reshape(Ints sizes) const {
  return owner->create<graph::ReshapeOp>(completeSizes(sizes, size()), type(),
                                         *this);
}

Tensor Tensor::merge(int64_t begin, int64_t end) const {
  return reshape(splice(shape(), begin, end,
                        countElements(shape().slice(begin, end - begin))));
}

Tensor Tensor::split(int64_t index, Ints sizes) const {
  return reshape(splice(shape(), axis(index), axis(index) + 1,
                        completeSizes(sizes, dim(index))));
}

Tensor Tensor::squeeze(Ints indices) const {
  Shape sizes(shape()), sorted = axes(indices);
  for (int64_t index : reverse(sorted)) {
    require(sizes[index] == 1, "axis {0} of {1} is not of size 1", index,
            *this);
    sizes.erase(sizes.begin() + index);
  }
  return reshape(sizes);
}

Tensor Tensor::unsqueeze(Ints indices) const {
  Shape sizes(shape());
  for (int64_t index : normalizeAxes(indices, rank() + std::ssize(indices)))
    sizes.insert(sizes.begin() + index, 1);
  return reshape(sizes);
}

Tensor Tensor::along(int64_t index, int64_t newRank) const {
  if (rank() == 0)
    return *this;
  index = normalizeAxis(index, newRank);
  require(index + rank() <= newRank, "{0} has too many axes", *this);
  return reshape(splice(Shape(newRank, 1), index, index + rank(), shape()));
}

Tensor Tensor::transpose(Ints order) const {
  require(std::ssize(axes(order)) == rank(), "{0} does not permute {1}",
          describe(order), *this);
  Shape permutation, sizes;
  for (int64_t index : order) {
    permutation.push_back(axis(index));
    sizes.push_back(dim(index));
  }
  return owner->create<graph::TransposeOp>(sizes, type(), *this, permutation);
}

Tensor Tensor::moveAxis(int64_t from, int64_t to) const {
  Shape order = range(0, rank());
  order.erase(order.begin() + axis(from));
  order.insert(order.begin() + axis(to), axis(from));
  return transpose(order);
}

Tensor Tensor::broadcast(Ints sizes) const {
  require(Ints(broadcastShapes(shape(), sizes)) == sizes,
          "{0} does not broadcast to {1}", *this, describe(sizes));
  return owner->create<graph::BroadcastOp>(sizes, type(), align(*this, sizes));
}

Tensor Tensor::repeat(int64_t index, int64_t count) const {
  Tensor single = unsqueeze(index);
  return single.broadcast(splice(single.shape(), index, index + 1, count));
}

Tensor Tensor::slice(int64_t index, int64_t start, int64_t count,
                     int64_t step) const {
  index = axis(index);
  auto isInside = [&](int64_t at) { return at >= 0 && at < dim(index); };
  require(count == 0 || (count > 0 && count <= dim(index) && isInside(start) &&
                         isInside(start + ((count - 1) * step))),
          "axis {0} of {1} has no {2} elements from {3} on", index, *this,
          count, start);
  Shape starts(rank(), 0), steps(rank(), 1);
  starts[index] = start;
  steps[index] = step;
  return owner->create<graph::SliceOp>(splice(shape(), index, index + 1, count),
                                       type(), *this, starts, steps);
}

Tensor Tensor::at(int64_t index, int64_t position) const {
  return slice(index, position, 1).squeeze(index);
}

Tensor Tensor::flip(int64_t index) const {
  return slice(index, dim(index) - 1, dim(index), -1);
}

Tensor Tensor::pad(int64_t index, int64_t low, int64_t high,
                   Operand value) const {
  return pad(PadMode::Constant, index, low, high, value.like(*this));
}

Tensor Tensor::pad(PadMode mode, int64_t index, int64_t low, int64_t high,
                   Tensor value) const {
  index = axis(index);
  int64_t count = addSizes({low, dim(index), high});
  Shape before(rank(), 0), after(rank(), 0), sizes(shape());
  before[index] = std::max<int64_t>(low, 0);
  after[index] = std::max<int64_t>(high, 0);
  sizes[index] += before[index] + after[index];
  Tensor grown = Ints(sizes) == shape()
                     ? *this
                     : owner->create<graph::PadOp>(sizes, type(), mode, *this,
                                                   value, before, after);
  return grown.slice(index, before[index] - low, count);
}

Tensor concatenate(ArrayRef<Tensor> parts, int64_t axis) {
  require(!parts.empty(), "there is nothing to join");
  Tensor first = parts.front();
  axis = first.axis(axis);
  SmallVector<mlir::Value> inputs;
  int64_t total = 0;
  for (Tensor part : parts) {
    require(part.type() == first.type() &&
                part.shape() ==
                    Ints(splice(first.shape(), axis, axis + 1, part.dim(axis))),
            "{0} and {1} cannot be joined along axis {2}", first, part, axis);
    total = addSizes({total, part.dim(axis)});
    if (part.dim(axis) > 0)
      inputs.push_back(part);
  }
  if (inputs.empty())
    return first;
  return first.graph().create<graph::ConcatOp>(
      splice(first.shape(), axis, axis + 1, total), first.type(), inputs, axis);
}

Tensor stack(ArrayRef<Tensor> parts, int64_t axis) {
  return concatenate(
      map_to_vector(parts, [&](Tensor part) { return part.unsqueeze(axis); }),
      axis);
}

//===----------------------------------------------------------------------===//
// Indexing
//===----------------------------------------------------------------------===//

static Tensor toIndices(Tensor x) {
  require(!isFloat(x.type()), "{0} cannot serve as indices", x);
  return x.cast(DType::I64);
}

Tensor Tensor::gather(ArrayRef<Tensor> indices, Ints dims, Ints sizes) const {
  return owner->create<graph::GatherOp>(
      sizes, type(), *this,
      map_to_vector(indices,
                    [](Tensor x) -> mlir::Value { return toIndices(x); }),
      dims, /*clamped=*/false, /*windows=*/nullptr);
}

Tensor Tensor::take(int64_t index, Tensor indices) const {
  index = axis(index);
  Shape sizes = splice(shape(), index, index + 1, indices.shape());
  if (indices.size() == 1 && owner->find(indices)) {
    int64_t position = indices.toInt();
    return at(index, position < 0 ? position + dim(index) : position)
        .reshape(sizes);
  }
  int64_t newRank = std::ssize(sizes);
  return gather(
      indices.along(index, newRank),
      join({range(0, index), -1, range(index + indices.rank(), newRank)}),
      sizes);
}

Tensor Tensor::takeAlong(int64_t index, Tensor indices) const {
  Shape dims = range(0, rank());
  dims[axis(index)] = -1;
  return gather(indices.withRank(rank()), dims, indices.shape());
}

void Tensor::checkIndices(int64_t extent) const {
  if (size() == 0)
    return;
  Tensor wide = cast(DType::I64);
  Tensor holds = ((wide >= -extent) & (wide < extent))
                     .reduce(Reducer::Min, range(0, rank()))
                     .reshape({});
  if (!holds.isConstant(1))
    owner->create<graph::AssertOp>(
        {}, DType::Bool, holds,
        "an index is out of range for a dimension of size " +
            std::to_string(extent),
        /*ofIndex=*/true);
}

Tensor Tensor::scatter(Combiner combiner, int64_t index, Tensor indices,
                       Tensor updates) const {
  return owner->create<graph::ScatterOp>(shape(), type(), combiner, *this,
                                         toIndices(indices), updates,
                                         axis(index));
}

//===----------------------------------------------------------------------===//
// Along an axis
//===----------------------------------------------------------------------===//

static Number reduceNothing(Reducer reducer) {
  switch (reducer) {
  case Reducer::Sum:
    return 0;
  case Reducer::Product:
    return 1;
  case Reducer::Mean:
    return std::numeric_limits<Number>::quiet_NaN();
  case Reducer::Max:
    return -std::numeric_limits<Number>::infinity();
  case Reducer::Min:
    return std::numeric_limits<Number>::infinity();
  default:
    refuse("the axis is empty");
  }
}

Tensor Tensor::reduce(Reducer reducer, Ints indices) const {
  Shape dims = axes(indices);
  Shape sizes = graph::getReducedShape(reducer, shape(), dims);
  if (dims.empty())
    return *this;
  if (size() == 0 && countElements(sizes) > 0)
    return scalar(reduceNothing(reducer)).broadcast(sizes);
  bool givesIndex = reducer == Reducer::ArgMax || reducer == Reducer::ArgMin;
  return owner->create<graph::ReduceOp>(sizes, givesIndex ? DType::I64 : type(),
                                        reducer, *this, dims);
}

Tensor Tensor::scan(Combiner combiner, int64_t index) const {
  return owner->create<graph::ScanOp>(shape(), type(), combiner, *this,
                                      axis(index));
}

Tensor Tensor::argsort(int64_t index, bool descending) const {
  return owner->create<graph::ArgsortOp>(shape(), DType::I64, *this,
                                         axis(index), descending);
}

Tensor Tensor::softmax(int64_t index, bool log) const {
  return owner->create<graph::SoftmaxOp>(shape(), type(), *this, axis(index),
                                         log);
}

} // namespace autochunk::importer
