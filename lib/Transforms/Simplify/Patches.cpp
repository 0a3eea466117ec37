//===- Patches.cpp - Convolutions of an image's few channels --------------===//
//
// Three channels are too few for tensor cores. So the taps along some
// dimensions become channels, in the kernel that makes the image channels-last
// anyway. A patch embedding is then a plain product.
//
//===----------------------------------------------------------------------===//

#include "Rewrites.h"

#include "autochunk/Analysis/Target.h"
#include "autochunk/Runtime/Library/Common.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

static bool isOfImage(ConvOp op) {
  constexpr int64_t kMostChannels = 7, kLeastSize = 1 << 16;
  return shapeOf(op.getInput()).back() <= kMostChannels &&
         op.getGroups() == 1 && sizeOf(op) >= kLeastSize &&
         llvm::product_of(op.getDilations()) == 1;
}

/// A copy of `op` whose last `count` spatial dimensions have a window of 1, as
/// their taps lie before the channels of `patches`.
static Value convolvePatches(ConvOp op, Value patches, int64_t count,
                             GraphBuilder &b) {
  Shape input(shapeOf(op.getInput())), filter(shapeOf(op.getFilter()));
  Shape strides(op.getStrides()), low(op.getLow()), high(op.getHigh());
  for (int64_t i = std::ssize(low) - count; i < std::ssize(low); ++i) {
    input[i + 1] = shapeOf(op)[i + 1];
    input.back() = filter.back() *= std::exchange(filter[i + 1], 1);
    strides[i] = 1;
    low[i] = high[i] = 0;
  }
  auto align = [&](Value value, ArrayRef<int64_t> shape) {
    Shape none(shape.size(), 0), after = none;
    after.back() = llvm::mod(-shape.back(),
                             rt::cuda::kVectorBytes / byteWidth(elementOf(op)));
    return b.pad(b.reshape(value, shape), none, after);
  };
  patches = align(patches, input);
  Value weights = align(op.getFilter(), filter);
  return b.create<ConvOp>(shapeOf(op), elementOf(op), patches, weights, strides,
                          op.getDilations(), low, high, op.getBias(),
                          op.getResidual(), op.getActivation(),
                          op.getSlopeAttr(), /*affine=*/Value());
}

/// Windows that tile the image need only a transpose.
static Value embedPatches(ConvOp op, GraphBuilder &b) {
  ArrayRef<int64_t> window = shapeOf(op.getFilter()).drop_front().drop_back();
  if (!isOfImage(op) || window != op.getStrides() ||
      llvm::product_of(window) == 1)
    return {};
  Shape split = {shapeOf(op).front()}, order = {0}, taps;
  for (auto [i, size] : llvm::enumerate(window)) {
    if (op.getLow()[i] != 0 ||
        shapeOf(op.getInput())[i + 1] != shapeOf(op)[i + 1] * size)
      return {};
    order.push_back(std::ssize(split));
    taps.push_back(std::ssize(split) + 1);
    split.append({shapeOf(op)[i + 1], size});
  }
  order.append(taps);
  order.push_back(std::ssize(split));
  split.push_back(shapeOf(op.getInput()).back());
  return convolvePatches(op,
                         b.transpose(b.reshape(op.getInput(), split), order),
                         std::ssize(window), b);
}

/// Windows that overlap are gathered along a row, if that is at most twice the
/// result.
static Value gatherRows(ConvOp op, GraphBuilder &b) {
  int64_t dim = rankOf(op) - 2, window = shapeOf(op.getFilter())[dim];
  Shape shape(shapeOf(op.getInput()));
  shape[dim] = shapeOf(op)[dim];
  shape.insert(shape.end() - 1, window);
  if (!isOfImage(op) || !isHalf(elementOf(op)) ||
      window <= op.getStrides().back() ||
      llvm::product_of(shape) > 2 * sizeOf(op) ||
      !Target::of(op->getParentOfType<ModuleOp>()).isCuda())
    return {};
  Shape low(rankOf(op), 0), high = low;
  low[dim] = op.getLow().back();
  high[dim] = op.getHigh().back();
  Type index = b.builder.getI64Type();
  auto count = [&](int64_t along) {
    Shape line(shape.size(), 1);
    line[along] = shape[along];
    return b.iota(line, along, index);
  };
  Value columns =
      b.add(b.mul(count(dim),
                  b.scalar(static_cast<double>(op.getStrides().back()), index)),
            count(dim + 1));
  Shape dims = llvm::to_vector<5>(llvm::seq(dim));
  dims.append({-1, dim + 2});
  Value padded = b.pad(op.getInput(), low, high);
  Value patches = b.create<GatherOp>(shape, elementOf(op), padded,
                                     ValueRange(columns), dims,
                                     /*clamped=*/true, nullptr);
  return convolvePatches(op, patches, 1, b);
}

void autochunk::addPatchRewrites(RewritePatternSet &patterns) {
  addRewrite(patterns, embedPatches);
  addRewrite(patterns, gatherRows);
}
