//===- ImageOps.cpp - Convolution, pooling and resampling -----------------===//
//
// ONNX's images are [batch, channel, spatial...].
//
//===----------------------------------------------------------------------===//

#include "Node.h"

#include <cmath>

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
      .create<graph::ConvOp>(join({x.dim(0), window.output, filter.dim(0)}),
                             x.type(), x.moveAxis(1, -1),
                             filter.moveAxis(1, -1), window.strides,
                             window.dilations, window.low, window.high,
                             /*bias=*/Tensor(), /*residual=*/Tensor())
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

//===----------------------------------------------------------------------===//
// Resampling
//===----------------------------------------------------------------------===//

/// An interpolation as a weighted sum, for what graph.resize cannot express.
struct Filter {
  /// The indices around each of the `positions`, along the axis `axis`.
  Tensor getTaps(Tensor positions, int64_t axis) const {
    double radius = mode == Interpolation::Cubic ? 2 : 1;
    auto reach = static_cast<int64_t>(std::ceil(radius / shrink));
    Tensor steps = positions.graph().iota(2 * reach) - (reach - 1);
    return positions.map(Function::Floor) +
           steps.cast(positions.type()).along(axis, positions.rank());
  }

  Tensor getWeights(Tensor offsets) const {
    Tensor d = offsets.map(Function::Abs) * shrink;
    if (mode == Interpolation::Linear)
      return max(1 - d, 0);
    return select(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1,
                  select(d < 2, (((d - 5) * d + 8) * d - 4) * a, 0));
  }

  Interpolation mode;
  /// The cubic coefficient.
  double a = -0.75;
  /// Below 1, the filter is widened by this factor's inverse, to antialias.
  double shrink = 1;
};

Interpolation toInterpolation(StringRef mode) {
  if (mode == "nearest")
    return Interpolation::Nearest;
  return mode.ends_with("linear") ? Interpolation::Linear
                                  : Interpolation::Cubic;
}

/// Element `i` of the `size` along `axis` samples at `(i + before) * step +
/// after`.
struct Sampling {
  double at(int64_t i) const {
    return ((static_cast<double>(i) + before) * step) + after;
  }

  Tensor apply(Interpolation mode, Tensor x) const {
    Shape shape(x.shape());
    shape[axis] = size;
    return x.graph().create<graph::ResizeOp>(shape, x.type(), mode, x, axis,
                                             APFloat(step), APFloat(before),
                                             APFloat(after));
  }

  Tensor getPositions(Graph &graph) const {
    return (graph.iota(size).cast(DType::F64) + before) * step + after;
  }

  int64_t axis, size;
  double step = 0, before = 0, after = 0;
};

/// Far more than the rounding error of a position, and far less than a step.
constexpr double kTieBreak = 1e-9;

Tensor sampleNearest(Node &node, Tensor x, Sampling sampling) {
  sampling.after +=
      StringSwitch<double>(node.getChoice("nearest_mode", {"round_prefer_floor",
                                                           "round_prefer_ceil",
                                                           "floor", "ceil"}))
          .Case("round_prefer_floor", 0.5 - kTieBreak)
          .Case("round_prefer_ceil", 0.5 + kTieBreak)
          .Case("floor", kTieBreak)
          .Default(1 - kTieBreak);

  // graph.resize computes in f32. Shift the positions as far from whole numbers
  // as they go, and use it if its rounding then cannot change an index.
  double least = 1, most = 0;
  for (int64_t i = 0; i < sampling.size; ++i) {
    double fraction = sampling.at(i) - std::floor(sampling.at(i));
    least = std::min(least, fraction);
    most = std::max(most, fraction);
  }
  int64_t extent = x.dim(sampling.axis);
  double margin = (1 - (most - least)) / 2;
  if (sampling.step >= 0 && margin > 0x1p-22 * static_cast<double>(extent)) {
    sampling.after += margin - least;
    return sampling.apply(Interpolation::Nearest, x);
  }
  Tensor index = clamp(sampling.getPositions(x.graph()), 0, extent - 1);
  return x.take(sampling.axis, index.cast(DType::I64));
}

Tensor interpolate(Tensor x, const Sampling &sampling, const Filter &filter,
                   bool excludeOutside) {
  if (!excludeOutside && filter.shrink == 1 && filter.a == Filter().a &&
      sampling.step >= 0)
    return sampling.apply(filter.mode, x);
  int64_t axis = sampling.axis, last = x.dim(axis) - 1;
  Tensor positions = sampling.getPositions(x.graph()).unsqueeze(1);
  Tensor taps = filter.getTaps(positions, 1);
  Tensor weights = filter.getWeights(taps - positions);
  if (excludeOutside)
    weights = select((taps >= 0) & (taps <= last), weights, 0);
  weights = (weights / weights.sum(1)).cast(x.widen().type());
  Tensor samples = x.take(axis, clamp(taps, 0, last).cast(DType::I64)).widen();
  return (samples * weights.along(axis, samples.rank()))
      .sum(axis + 1)
      .squeeze(axis + 1)
      .cast(x.type());
}

struct Scaling {
  int64_t size;
  double scale;
};

/// Completes the input `scales` or `sizes`, whichever is given, with the other.
SmallVector<Scaling> getScalings(Node &node, Ints extents) {
  auto read = [&](size_t index) {
    Tensor list = node.optional(index);
    return list ? list.toNumbers() : ArrayRef<Number>();
  };
  ArrayRef<Number> scales = read(2), sizes = read(3);
  require(scales.empty() != sizes.empty() &&
              scales.size() + sizes.size() == extents.size(),
          "either scales or sizes must have {0} entries", extents.size());
  StringRef policy = node.getChoice("keep_aspect_ratio_policy",
                                    {"stretch", "not_larger", "not_smaller"});
  SmallVector<double> ratios(scales);
  for (auto [size, extent] : zip(sizes, extents))
    ratios.push_back(static_cast<double>(size / extent));
  if (policy != "stretch" && scales.empty())
    fill(ratios, double{policy == "not_larger" ? *min_element(ratios)
                                               : *max_element(ratios)});

  SmallVector<Scaling> scalings;
  for (auto [ratio, extent] : zip(ratios, extents)) {
    double size = ratio * static_cast<double>(extent);
    require(size >= 0 && size < 0x1p24,
            "an axis of {0} cannot be scaled by {1}", extent, ratio);
    // Scales are f32, and so is their product, lest 10 * 0.7 give 6.
    scalings.push_back({scales.empty()
                            ? std::llround(size)
                            : static_cast<int64_t>(static_cast<float>(size)),
                        ratio});
  }
  return scalings;
}

Tensor resize(Node &node) {
  Tensor x = node.input(0), roi = node.optional(1);
  Shape axes = node.findInts("axes").value_or(range(0, x.rank()));
  Shape extents = map_to_vector(axes, [&](int64_t a) { return x.dim(a); });
  Filter filter{
      toInterpolation(node.getChoice("mode", {"nearest", "linear", "cubic"})),
      node.getFloat("cubic_coeff_a", Filter().a)};
  StringRef mapping = node.getChoice("coordinate_transformation_mode",
                                     {"half_pixel", "half_pixel_symmetric",
                                      "pytorch_half_pixel", "align_corners",
                                      "asymmetric", "tf_crop_and_resize"});
  bool crops = mapping == "tf_crop_and_resize";
  bool antialias = node.getFlag("antialias");
  bool excludeOutside = node.getFlag("exclude_outside");
  double outside = node.getFloat("extrapolation_value", 0);
  node.ignore("nearest_mode");
  if (filter.mode != Interpolation::Nearest && !isFloat(x.type()))
    unsupported("interpolation of integers");
  require(!crops || (roi && roi.size() == 2 * std::ssize(axes)),
          "roi does not fit the axes");

  Tensor inside = node.graph().scalar(DType::Bool, 1);
  for (auto [i, scaling] : enumerate(getScalings(node, extents))) {
    auto extent = static_cast<double>(extents[i]);
    double exact = extent * scaling.scale, last = extent - 1;
    Sampling sampling{x.axis(axes[i]), scaling.size, 1 / scaling.scale};
    if (crops || mapping == "align_corners") {
      auto from = static_cast<double>(crops ? roi.toNumbers()[i] : 0);
      auto to =
          static_cast<double>(crops ? roi.toNumbers()[axes.size() + i] : 1);
      sampling.step = exact > 1 ? (to - from) * last / (exact - 1) : 0;
      sampling.after = (crops && exact <= 1 ? (from + to) / 2 : from) * last;
    } else if (mapping.contains("half_pixel") &&
               (scaling.size > 1 || mapping != "pytorch_half_pixel")) {
      sampling.before = 0.5;
      sampling.after = -0.5;
      if (mapping == "half_pixel_symmetric")
        sampling.after +=
            (exact - static_cast<double>(scaling.size)) * sampling.step / 2;
    }
    if (scaling.size == extents[i] && sampling.at(0) == 0 &&
        sampling.at(scaling.size - 1) == last)
      continue;

    require(scaling.size > 0, "an axis of {0} is resized to 0", extents[i]);
    filter.shrink = antialias ? std::min(scaling.scale, 1.0) : 1;
    x = filter.mode == Interpolation::Nearest
            ? sampleNearest(node, x, sampling)
            : interpolate(x, sampling, filter, excludeOutside);
    if (crops) {
      Tensor at = sampling.getPositions(node.graph()).along(axes[i], x.rank());
      inside = inside & (at > -kTieBreak) & (at < last + kTieBreak);
    }
  }
  return crops ? select(inside, x, outside) : x;
}

/// Gathers [batch, channel, output..., taps...], and sums over the taps.
Tensor gridSample(Node &node) {
  Tensor x = node.input(0), grid = node.input(1).withRank(x.rank()).widen();
  Ints extents = getSpatial(x);
  int64_t count = std::ssize(extents), rank = x.rank() + count;
  require(grid.dim(0) == x.dim(0) && grid.dim(-1) == count,
          "the grid {0} does not fit {1}", grid, x);
  Filter filter{toInterpolation(node.getChoice(
      "mode", {"linear", "bilinear", "nearest", "cubic", "bicubic"}))};
  StringRef padding =
      node.getChoice("padding_mode", {"zeros", "border", "reflection"});
  double border = node.getFlag("align_corners") ? 0 : 0.5;

  Tensors indices;
  Tensor weights = grid.scalar(1);
  Shape shape = join({x.shape().take_front(2), Shape(2 * count, 1)});
  for (int64_t i : range(0, count)) {
    auto last = static_cast<double>(extents[i] - 1);
    Tensor at = grid.at(-1, count - 1 - i).unsqueeze(1).along(0, rank);
    at = (at + 1) * ((last / 2) + border) - border;
    Tensor taps = at.map(Function::Round);
    if (filter.mode != Interpolation::Nearest) {
      taps = filter.getTaps(at, x.rank() + i);
      weights = weights * filter.getWeights(taps - at);
    }
    if (padding == "zeros")
      weights = select((taps >= 0) & (taps <= last), weights, 0);
    else if (padding == "reflection")
      taps = reflect(taps, -border, last + border);
    indices.push_back(select(taps > 0, min(taps, last), 0).cast(DType::I64));
    shape = broadcastShapes(shape, taps.shape());
  }
  Tensor samples = x.gather(indices, join({0, 1, Shape(count, -1)}), shape);
  samples = samples.toFloat();
  Shape tapAxes = range(x.rank(), rank);
  return (samples * weights.cast(samples.type()))
      .sum(tapAxes)
      .squeeze(tapAxes)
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
    {"GridSample", gridSample},
    {"LRN", localResponseNorm},
    {"LpPool", lpPool},
    {"MaxPool", maxPool},
    {"QLinearConv", qLinearConv},
    {"Resize", resize, /*since=*/11},
};

} // namespace

ArrayRef<Converter> getImageConverters() { return converters; }

} // namespace autochunk::importer
