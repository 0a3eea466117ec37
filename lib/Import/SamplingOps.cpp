//===- SamplingOps.cpp - Resize and GridSample ----------------------------===//
//
// Positions are found as the specification's formulas give them in f32, which
// is how onnxruntime finds them. That decides which element is the nearest
// after scaling by 1/3.
//
//===----------------------------------------------------------------------===//

#include "Node.h"

#include "llvm/ADT/StringSwitch.h"

#include <cmath>

using namespace llvm;

namespace autochunk::importer {
namespace {

using graph::Rounding;

Interpolation toInterpolation(StringRef mode) {
  if (mode == "nearest")
    return Interpolation::Nearest;
  return mode.ends_with("linear") ? Interpolation::Linear
                                  : Interpolation::Cubic;
}

/// What happens to one axis.
struct Scaling {
  int64_t extent, size;
  double scale;
  /// The part that tf_crop_and_resize samples.
  double from = 0, to = 1;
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
    ratios.push_back(size == extent ? 1 : static_cast<double>(size / extent));
  if (policy != "stretch" && scales.empty())
    fill(ratios, double{policy == "not_larger" ? *min_element(ratios)
                                               : *max_element(ratios)});

  SmallVector<Scaling> scalings;
  for (auto [ratio, extent] : zip(ratios, extents)) {
    double size = ratio * static_cast<double>(extent);
    require(size >= 0 && size < 0x1p24,
            "an axis of {0} cannot be scaled by {1}", extent, ratio);
    // Scales are f32, and so is their product, lest 10 * 0.7 give 6.
    scalings.push_back({extent,
                        scales.empty()
                            ? std::llround(size)
                            : static_cast<int64_t>(static_cast<float>(size)),
                        ratio});
  }
  return scalings;
}

/// Element `i` samples at `(i + before) * scale / divisor + after`.
struct Positions {
  double before = 0, scale = 1, divisor = 1, after = 0;
};

Positions getPositions(StringRef mapping, const Scaling &it) {
  auto extent = static_cast<double>(it.extent), last = extent - 1;
  auto size = static_cast<double>(it.size);
  if (mapping == "tf_crop_and_resize" && it.size == 1)
    return {.scale = 0, .after = (it.from + it.to) / 2 * last};
  if (mapping == "tf_crop_and_resize" || mapping == "align_corners")
    return {0, (it.to - it.from) * last, std::max(size - 1, 1.0),
            it.from * last};
  if (mapping == "asymmetric" ||
      (mapping == "pytorch_half_pixel" && it.size == 1))
    return {.divisor = it.scale};
  if (mapping == "tf_half_pixel_for_nn")
    return {.before = 0.5, .divisor = it.scale};
  Positions positions{0.5, 1, it.scale, -0.5};
  if (mapping == "half_pixel_symmetric") {
    float exact = static_cast<float>(extent) * static_cast<float>(it.scale);
    positions.after += extent / 2 * (1 - (static_cast<float>(size) / exact));
  }
  return positions;
}

/// Which elements of a crop lie within the input.
Tensor isInside(Graph &graph, const Scaling &it, const Positions &at) {
  constexpr double kRoundingError = 1e-9;
  Tensor position =
      graph.iota(it.size).cast(DType::F64) * at.scale / at.divisor + at.after;
  return (position > -kRoundingError) &
         (position < static_cast<double>(it.extent - 1) + kRoundingError);
}

Tensor resize(Node &node) {
  Tensor x = node.input(0), roi = node.optional(1);
  Shape axes = node.findInts("axes").value_or(range(0, x.rank()));
  Interpolation mode =
      toInterpolation(node.getChoice("mode", {"nearest", "linear", "cubic"}));
  StringRef mapping =
      node.getChoice("coordinate_transformation_mode",
                     {"half_pixel", "half_pixel_symmetric",
                      "pytorch_half_pixel", "align_corners", "asymmetric",
                      "tf_half_pixel_for_nn", "tf_crop_and_resize"});
  Rounding rounding = StringSwitch<Rounding>(
                          node.getChoice("nearest_mode", {"round_prefer_floor",
                                                          "round_prefer_ceil",
                                                          "floor", "ceil"}))
                          .Case("round_prefer_floor", Rounding::HalfDown)
                          .Case("round_prefer_ceil", Rounding::HalfUp)
                          .Case("floor", Rounding::Floor)
                          .Default(Rounding::Ceil);
  double coefficient = node.getFloat("cubic_coeff_a", -0.75);
  bool crops = mapping == "tf_crop_and_resize";
  bool antialias = node.getFlag("antialias");
  bool excludeOutside = node.getFlag("exclude_outside");
  double outside = node.getFloat("extrapolation_value", 0);
  if (mode != Interpolation::Nearest && !isFloat(x.type()))
    unsupported("interpolation of integers");
  require(!crops || (roi && roi.size() == 2 * std::ssize(axes)),
          "roi does not fit the axes");

  SmallVector<Scaling> scalings = getScalings(
      node, map_to_vector(axes, [&](int64_t axis) { return x.dim(axis); }));
  if (!crops && all_of(scalings, [](auto it) { return it.size == it.extent; }))
    return x;
  Tensor inside = node.graph().scalar(DType::Bool, 1);
  for (auto [i, axis, it] : enumerate(axes, scalings)) {
    if (crops) {
      it.from = static_cast<double>(roi.toNumbers()[i]);
      it.to = static_cast<double>(roi.toNumbers()[axes.size() + i]);
    }
    bool isKept = antialias ? it.size == it.extent : it.scale == 1;
    if (isKept && it.from == 0 && it.to == 1)
      continue;
    require(it.size > 0, "an axis of {0} is resized to 0", it.extent);
    Positions at = getPositions(mapping, it);
    Shape shape(x.shape());
    shape[x.axis(axis)] = it.size;
    x = x.graph().create<graph::ResampleOp>(
        shape, x.type(), mode, x, x.axis(axis), APFloat(at.scale),
        APFloat(at.before), APFloat(at.after), APFloat(at.divisor), rounding,
        APFloat(coefficient),
        APFloat(antialias ? std::max(1 / it.scale, 1.0) : 1), excludeOutside);
    if (crops)
      inside = inside & isInside(node.graph(), it, at).along(axis, x.rank());
  }
  return crops ? select(inside, x, outside) : x;
}

Tensor gridSample(Node &node) {
  Tensor x = node.input(0), grid = node.input(1).withRank(x.rank());
  require(x.rank() > 2, "{0} has no spatial axis", x);
  Interpolation mode = toInterpolation(node.getChoice(
      "mode", {"linear", "bilinear", "nearest", "cubic", "bicubic"}));
  PadMode padding =
      StringSwitch<PadMode>(
          node.getChoice("padding_mode", {"zeros", "border", "reflection"}))
          .Case("zeros", PadMode::Constant)
          .Case("border", PadMode::Replicate)
          .Default(PadMode::Reflect);
  Tensor image = x.toFloat();
  return x.graph()
      .create<graph::GridSampleOp>(
          join(
              {x.shape().take_front(2), grid.shape().drop_front().drop_back()}),
          image.type(), mode, image, grid, padding,
          node.getFlag("align_corners"), /*slope=*/nullptr)
      .cast(x.type());
}

constexpr Converter converters[] = {
    {"GridSample", gridSample},
    {"Resize", resize, /*since=*/11},
};

} // namespace

ArrayRef<Converter> getSamplingConverters() { return converters; }

} // namespace autochunk::importer
