//===- Layouts.cpp - Which memory views describe, and steps accept --------===//

#include "Graph/Library.h"

#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

Layout Layout::packed(ArrayRef<int64_t> shape) {
  Layout layout{Shape(shape.size(), 1)};
  for (int64_t dim = std::ssize(shape) - 1; dim > 0; --dim)
    layout.strides[dim - 1] = layout.strides[dim] * shape[dim];
  return layout;
}

bool graph::isPacked(ArrayRef<int64_t> shape, ArrayRef<int64_t> strides) {
  int64_t expected = 1;
  for (int64_t dim = std::ssize(shape) - 1; dim >= 0; --dim) {
    if (shape[dim] != 1 && strides[dim] != expected)
      return false;
    expected *= shape[dim];
  }
  return true;
}

std::optional<int64_t> graph::getMergedStride(ArrayRef<int64_t> shape,
                                              ArrayRef<int64_t> strides) {
  int64_t innermost = 0, inside = 1;
  for (int64_t dim = std::ssize(shape) - 1; dim >= 0; inside *= shape[dim--]) {
    if (inside == 1)
      innermost = strides[dim];
    if (shape[dim] != 1 && strides[dim] != innermost * inside)
      return std::nullopt;
  }
  return innermost;
}

SmallVector<ReshapeGroup> graph::getReshapeGroups(ArrayRef<int64_t> from,
                                                  ArrayRef<int64_t> to) {
  SmallVector<ReshapeGroup> groups;
  if (llvm::is_contained(from, 0))
    return groups;
  int64_t i = 0, j = 0;
  while (true) {
    while (i < std::ssize(from) && from[i] == 1)
      ++i;
    while (j < std::ssize(to) && to[j] == 1)
      ++j;
    if (i == std::ssize(from))
      return groups;
    int64_t fromBegin = i, toBegin = j, left = from[i++], right = to[j++];
    while (left != right) {
      if (left < right)
        left *= from[i++];
      else
        right *= to[j++];
    }
    groups.push_back({{fromBegin, i}, {toBegin, j}});
  }
}

//===----------------------------------------------------------------------===//
// Views
//===----------------------------------------------------------------------===//

Value graph::skipViews(Value value) {
  while (auto view = value.getDefiningOp<ViewOpInterface>())
    value = view->getOperand(0);
  return value;
}

std::optional<Layout> graph::getLayoutThrough(ArrayRef<Operation *> views,
                                              ArrayRef<int64_t> shape) {
  std::optional<Layout> layout = Layout::packed(shape);
  for (Operation *view : llvm::reverse(views))
    if (layout)
      layout = cast<ViewOpInterface>(view).getLayout(*layout);
  return layout;
}

std::optional<Layout> ReshapeOp::getLayout(const Layout &source) {
  ArrayRef<int64_t> from = shapeOf(getInput()), to = shapeOf(*this);
  Layout layout{Shape(to.size(), 0), source.offset};
  for (ReshapeGroup group : getReshapeGroups(from, to)) {
    auto [begin, end] = group.from;
    std::optional<int64_t> merged =
        getMergedStride(from.slice(begin, end - begin),
                        ArrayRef(source.strides).slice(begin, end - begin));
    if (!merged)
      return std::nullopt;
    int64_t stride = *merged;
    for (int64_t dim = group.to.end - 1; dim >= group.to.begin; --dim) {
      layout.strides[dim] = stride;
      stride *= to[dim];
    }
  }
  return layout;
}

std::optional<Layout> TransposeOp::getLayout(const Layout &source) {
  return Layout{
      Shape(applyPermutation(ArrayRef(source.strides), getPermutation())),
      source.offset};
}

std::optional<Layout> BroadcastOp::getLayout(const Layout &source) {
  Layout layout{Shape(rankOf(*this), 0), source.offset};
  for (auto [dim, size] : llvm::enumerate(shapeOf(getInput())))
    if (size != 1)
      layout.strides[dim] = source.strides[dim];
  return layout;
}

std::optional<Layout> SliceOp::getLayout(const Layout &source) {
  Layout layout = source;
  for (auto [stride, start, step] :
       llvm::zip(layout.strides, getStarts(), getSteps())) {
    layout.offset += start * stride;
    stride *= step;
  }
  return layout;
}

//===----------------------------------------------------------------------===//
// Steps
//===----------------------------------------------------------------------===//

static bool isPackedOperand(Operation *op, unsigned operand,
                            ArrayRef<int64_t> strides) {
  return isPacked(shapeOf(op->getOperand(operand)), strides);
}

static bool runsForward(ArrayRef<int64_t> strides) {
  return llvm::all_of(strides, [](int64_t stride) { return stride >= 0; });
}

template <typename OpT>
static bool isResidual(OpT op, unsigned operand) {
  return op.getResidual() && operand == (op.getBias() ? 3 : 2);
}

/// Whether it is as fast on some of the channels of wider tensors. Products
/// are. cuDNN is not, and our own kernels match it only where channels are few.
static bool takesPitches(ConvOp op) {
  constexpr int64_t kMostChannels = 128;
  return op.getGroups() == 1 && llvm::product_of(op.getStrides()) == 1 &&
         (op.isProduct() || (isHalf(elementOf(op)) && rankOf(op) <= 4 &&
                             shapeOf(op).back() <= kMostChannels));
}

/// Tensor cores need each pixel to start on a vector.
static bool liesAtPitch(ConvOp op, Value images, ArrayRef<int64_t> strides) {
  ArrayRef<int64_t> shape = shapeOf(images);
  int64_t pitch =
      getMergedStride(shape.drop_back(), strides.drop_back()).value_or(0);
  int64_t channels = pitch | shapeOf(op.getInput()).back() | shapeOf(op).back();
  return isPacked(shape, strides) ||
         (takesPitches(op) && strides.back() == 1 && pitch > shape.back() &&
          channels * byteWidth(elementOf(op)) % rt::cuda::kVectorBytes == 0);
}

bool ConvOp::acceptsStrides(unsigned operand, ArrayRef<int64_t> strides,
                            rt::Device device) {
  if (operand == 1 && device == rt::Device::Cpu) {
    auto dims = llvm::zip(shapeOf(getFilter()), strides);
    return llvm::all_of(dims, [](auto dim) {
      return std::get<0>(dim) == 1 || std::get<1>(dim) > 0;
    });
  }
  return operand == 0 || isResidual(*this, operand)
             ? liesAtPitch(*this, getOperand(operand), strides)
             : isPackedOperand(*this, operand, strides);
}

bool ConvOp::writesStrides(ArrayRef<int64_t> strides) {
  return liesAtPitch(*this, *this, strides);
}

bool ConvOp::canOverwrite(unsigned operand) {
  return isResidual(*this, operand);
}

bool FilterGradientOp::canOverwrite(unsigned operand) { return operand == 2; }

bool graph::areMatrices(ArrayRef<int64_t> shape, ArrayRef<int64_t> strides) {
  ArrayRef<int64_t> sizes = shape.take_back(2), steps = strides.take_back(2);
  auto isInnermost = [&](int dim) {
    return (sizes[dim] == 1 || steps[dim] == 1) &&
           (sizes[1 - dim] == 1 || steps[1 - dim] >= sizes[dim]);
  };
  return runsForward(strides) && (isInnermost(0) || isInnermost(1));
}

bool MatmulOp::acceptsStrides(unsigned operand, ArrayRef<int64_t> strides,
                              rt::Device) {
  ArrayRef<int64_t> shape = shapeOf(getOperand(operand));
  return operand > 1 ? isPacked(shape, strides) : areMatrices(shape, strides);
}

bool MatmulOp::canOverwrite(unsigned operand) {
  return !getGate() && isResidual(*this, operand);
}

bool ContractOp::canOverwrite(unsigned operand) { return operand == 2; }

bool ScatterOp::canOverwrite(unsigned operand) { return operand == 0; }

bool AttentionOp::acceptsStrides(unsigned operand, ArrayRef<int64_t> strides,
                                 rt::Device) {
  ArrayRef<int64_t> shape = shapeOf(getOperand(operand));
  return runsForward(strides) && (strides.back() == 1 || shape.back() == 1) &&
         getMergedStride(shape.drop_back(3), strides.drop_back(3));
}

bool AttentionGradientOp::acceptsStrides(unsigned operand,
                                         ArrayRef<int64_t> strides,
                                         rt::Device) {
  if (operand == 3 || operand == 4)
    return isPackedOperand(*this, operand, strides);
  return runsForward(strides) &&
         (strides.back() == 1 || shapeOf(getOperand(operand)).back() == 1);
}

bool KernelOp::acceptsStrides(unsigned operand, ArrayRef<int64_t> strides,
                              rt::Device) {
  return operand < getInputs().size() ||
         isPackedOperand(*this, operand, strides);
}

bool KernelOp::writesStrides(ArrayRef<int64_t> strides) {
  return !getReduction() || isPacked(shapeOf(*this), strides);
}

bool KernelOp::canOverwrite(unsigned operand) {
  if (operand >= getInputs().size())
    return getOperand(operand) == getAccumulator();
  Value input = getOperand(operand);
  if (sizeOf(input) != sizeOf(*this) || bytesOf(input) != bytesOf(*this))
    return false;
  // Whatever depends on the input must keep each element's row-major position.
  llvm::SmallDenseSet<Value> derived = {getBody()->getArgument(operand)};
  int64_t size = sizeOf(getBody()->getArgument(operand));
  for (Operation &op : getBody()->without_terminator()) {
    if (llvm::none_of(op.getOperands(),
                      [&](Value value) { return derived.contains(value); }))
      continue;
    if (!isa<MapOp, CastOp, ReshapeOp>(op) || sizeOf(op.getResult(0)) != size)
      return false;
    derived.insert(op.getResult(0));
  }
  return true;
}
