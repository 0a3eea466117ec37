//===- ImageOps.cpp - Convolution and pooling -----------------------------===//
//
// ONNX's images are [batch, channel, spatial...].
//
//===----------------------------------------------------------------------===//

#include "Node.h"

using namespace llvm;

namespace autochunk::importer {
namespace {

Ints getSpatial(Tensor x) {
  require(x.rank() > 2, "{0} has no spatial axis", x);
  return x.shape().drop_front(2);
}

//===----------------------------------------------------------------------===//
// Sliding windows
//===----------------------------------------------------------------------===//

Shape getWindowList(Node &node, StringRef name, const Shape &fallback,
                    int64_t least) {
  Shape list = node.findInts(name).value_or(fallback);
  require(
      list.size() == fallback.size() &&
          all_of(list, [&](int64_t n) { return n >= least && isInt<24>(n); }),
      "{0} is {1}, not {2} sizes of at least {3}", name, describe(list),
      fallback.size(), least);
  return list;
}

/// The attributes that all operators with a window share.
struct Window {
  Window(Node &node, Tensor x, Ints filter = {}) : input(getSpatial(x)) {
    size_t rank = input.size();
    size = getWindowList(node, "kernel_shape",
                         filter.empty() ? Shape(rank, 0) : Shape(filter), 1);
    require(filter.empty() || filter == Ints(size),
            "kernel_shape disagrees with the filter");
    strides = getWindowList(node, "strides", Shape(rank, 1), 1);
    dilations = getWindowList(node, "dilations", Shape(rank, 1), 1);
    Shape pads = getWindowList(node, "pads", Shape(2 * rank, 0), 0);
    low.assign(Ints(pads).take_front(rank));
    high.assign(Ints(pads).take_back(rank));
    autoPad = node.getChoice("auto_pad",
                             {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"});
  }

  int64_t span(size_t i) const { return ((size[i] - 1) * dilations[i]) + 1; }
  bool keepsSize() const { return autoPad.starts_with("SAME"); }

  void sharePadding(size_t i, int64_t total) {
    total = std::max<int64_t>(total, 0);
    low[i] = (autoPad == "SAME_UPPER" ? total : total + 1) / 2;
    high[i] = total - low[i];
  }

  /// Settles the padding and `output` for a window that slides over the input.
  void slide(bool roundUp = false) {
    for (auto [i, extent, stride] : enumerate(input, strides)) {
      if (keepsSize())
        sharePadding(i, ((divideCeilSigned(extent, stride) - 1) * stride) +
                            span(i) - extent);
      int64_t room = low[i] + extent + high[i] - span(i);
      int64_t last = divideFloorSigned(room, stride);
      // A window may hang over the end, but not begin in the padding there.
      if (roundUp && autoPad == "NOTSET") {
        last = divideCeilSigned(room, stride);
        last -= last * stride >= low[i] + extent;
      }
      require(last >= 0, "the window {0} is larger than the image {1}",
              describe(size), describe(input));
      output.push_back(last + 1);
    }
  }

  Tensor pool(Reducer reducer, Tensor x) const {
    return x.graph().create<graph::PoolOp>(
        join({x.shape().take_front(2), output}),
        reducer == Reducer::ArgMax ? DType::I64 : x.type(), reducer, x,
        join({1, 1, size}), join({1, 1, strides}), join({1, 1, dilations}),
        join({0, 0, low}));
  }

  Shape input, output, size, strides, dilations, low, high;
  StringRef autoPad;
};

Tensor addBias(Tensor x, Tensor bias) {
  return bias ? x + bias.withRank(1).along(1, x.rank()) : x;
}

Tensor convolve(Node &node, Tensor x, Tensor filter) {
  Window window(node, x, getSpatial(filter.withRank(x.rank())));
  window.slide();
  require(
      filter.dim(1) > 0 && x.dim(1) / filter.dim(1) == node.getInt("group", 1),
      "the filter {0} does not fit {1} and the number of groups", filter, x);
  return x.graph()
      .create<graph::ConvOp>(
          join({x.dim(0), window.output, filter.dim(0)}), x.type(),
          x.moveAxis(1, -1), filter.moveAxis(1, -1), window.strides,
          window.dilations, window.low, window.high,
          /*bias=*/Tensor(), /*residual=*/Tensor(), graph::Activation::None,
          /*slope=*/nullptr, /*affine=*/Tensor())
      .moveAxis(-1, 1);
}

Tensor conv(Node &node) {
  return addBias(convolve(node, node.input(0), node.input(1)),
                 node.optional(2));
}

Tensor convTranspose(Node &node) {
  Tensor x = node.input(0), filter = node.input(1).withRank(x.rank());
  Window window(node, x, getSpatial(filter));
  size_t rank = window.input.size();
  Shape extra = getWindowList(node, "output_padding", Shape(rank, 0), 0);
  Shape wanted = node.findInts("output_shape").value_or(Shape());
  require(wanted.empty() || wanted.size() >= rank, "output_shape is too short");
  for (auto [i, extent, stride] : enumerate(window.input, window.strides)) {
    int64_t full =
        countElements({extent, stride}) - stride + window.span(i) + extra[i];
    if (wanted.empty() && !window.keepsSize()) {
      window.output.push_back(full - window.low[i] - window.high[i]);
      continue;
    }
    int64_t size = wanted.empty()
                       ? extent * stride
                       : countElements(Ints(wanted).take_back(rank)[i]);
    window.sharePadding(i, full - size);
    window.output.push_back(size);
  }
  int64_t channels = countElements({filter.dim(1), node.getInt("group", 1)});
  Tensor y = x.graph().create<graph::ConvTransposeOp>(
      join({x.dim(0), window.output, channels}), x.type(), x.moveAxis(1, -1),
      filter.moveAxis(1, -1), window.strides, window.dilations, window.low);
  return addBias(y.moveAxis(-1, 1), node.optional(2));
}

/// Sums of 8-bit products are exact in f64.
Tensor convolveIntegers(Node &node, Tensor x, Tensor xZero, Tensor filter,
                        Tensor filterZero) {
  return convolve(node, subtractZeroPoint(x, xZero, 1).cast(DType::F64),
                  subtractZeroPoint(filter, filterZero, 0).cast(DType::F64))
      .cast(DType::I32);
}

Tensor convInteger(Node &node) {
  return convolveIntegers(node, node.input(0), node.optional(2), node.input(1),
                          node.optional(3));
}

Tensor qLinearConv(Node &node) {
  Tensor sums = addBias(convolveIntegers(node, node.input(0), node.input(2),
                                         node.input(3), node.input(5)),
                        node.optional(8));
  Tensor scale = node.input(1) * node.input(4) / node.input(6);
  return quantize(sums.cast(scale.type()) * scale.along(1, sums.rank()),
                  node.input(7));
}

Tensors maxPool(Node &node) {
  Tensor x = node.input(0);
  Window window(node, x);
  window.slide(node.getFlag("ceil_mode"));
  bool columnMajor = node.getFlag("storage_order");
  Tensor y = window.pool(Reducer::Max, x);
  if (!node.wants(1))
    return {y};

  // From the tap's number in its window to the element's in the whole tensor.
  Tensor tap = window.pool(Reducer::ArgMax, x);
  Ints extents = window.input;
  Tensor index =
      (y.positions(0) * x.dim(1) + y.positions(1)) * countElements(extents);
  for (int64_t i : range(0, std::ssize(extents))) {
    Tensor step = map(Function::Rem,
                      tap / countElements(Ints(window.size).drop_front(i + 1)),
                      window.size[i]);
    Tensor position = y.positions(i + 2) * window.strides[i] +
                      step * window.dilations[i] - window.low[i];
    index = index + position * countElements(columnMajor
                                                 ? extents.take_front(i)
                                                 : extents.drop_front(i + 1));
  }
  return {y, index};
}

Tensor averagePool(Node &node) {
  Tensor x = node.input(0);
  Window window(node, x);
  window.slide(node.getFlag("ceil_mode"));
  bool countsPadding = node.getFlag("count_include_pad");
  Tensor sum = window.pool(Reducer::Sum, x.widen());

  // The divisor is the number of taps within these bounds.
  Shape bounds = window.input;
  bool isUniform = true;
  for (auto [i, bound, low] : enumerate(bounds, window.low)) {
    if (countsPadding)
      bound += std::exchange(low, 0) + window.high[i];
    isUniform &=
        low == 0 &&
        ((window.output[i] - 1) * window.strides[i]) + window.span(i) <= bound;
  }
  Tensor count =
      isUniform ? sum.scalar(countElements(window.size))
                : window.pool(Reducer::Sum,
                              sum.scalar(1).broadcast(join({1, 1, bounds})));
  return (sum / count).cast(x.type());
}

Tensor lpNorm(Node &node, function_ref<Tensor(Tensor)> sum) {
  Tensor x = node.input(0), size = x.widen().map(Function::Abs);
  auto order = static_cast<double>(node.getInt("p", 2));
  return map(Function::Pow, sum(map(Function::Pow, size, order)), 1 / order)
      .cast(x.type());
}

Tensor lpPool(Node &node) {
  Window window(node, node.input(0));
  window.slide(node.getFlag("ceil_mode"));
  return lpNorm(node, [&](Tensor x) { return window.pool(Reducer::Sum, x); });
}

template <Reducer reducer>
Tensor reduceSpace(Tensor x) {
  return x.reduce(reducer, range(2, x.rank()));
}

Tensor localResponseNorm(Node &node) {
  Tensor x = node.input(0), wide = x.widen();
  int64_t size = node.getInt("size");
  require(size > 0, "size is {0}", size);
  Shape ones(x.rank(), 1), window = ones, low(x.rank(), 0);
  window[x.axis(1)] = size;
  low[1] = (size - 1) / 2;
  Tensor squares =
      x.graph().create<graph::PoolOp>(x.shape(), wide.type(), Reducer::Sum,
                                      wide * wide, window, ones, ones, low);
  Tensor base =
      node.getFloat("bias", 1) + node.getFloat("alpha", 1e-4) * squares / size;
  return (wide / map(Function::Pow, base, node.getFloat("beta", 0.75)))
      .cast(x.type());
}

constexpr Converter converters[] = {
    {"AveragePool", averagePool},
    {"Conv", conv},
    {"ConvInteger", convInteger},
    {"ConvTranspose", convTranspose},
    {"GlobalAveragePool",
     [](Node &n) { return reduceSpace<Reducer::Mean>(n.input(0)); }},
    {"GlobalLpPool",
     [](Node &n) { return lpNorm(n, reduceSpace<Reducer::Sum>); }},
    {"GlobalMaxPool",
     [](Node &n) { return reduceSpace<Reducer::Max>(n.input(0)); }},
    {"LRN", localResponseNorm},
    {"LpPool", lpPool},
    {"MaxPool", maxPool},
    {"QLinearConv", qLinearConv},
};

} // namespace

ArrayRef<Converter> getImageConverters() { return converters; }

} // namespace autochunk::importer
