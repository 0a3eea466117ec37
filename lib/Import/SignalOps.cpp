//===- SignalOps.cpp - Fourier transforms, windows and mel filters --------===//
//
// ONNX's signals end in an axis of 1 if they are real, and of 2 if complex.
//
//===----------------------------------------------------------------------===//

#include "Node.h"

#include <cmath>
#include <numbers>

using namespace llvm;

namespace autochunk::importer {
namespace {

/// Cuts the axis short, or adds zeros.
Tensor fit(Tensor x, int64_t axis, int64_t size) {
  return x.pad(axis, 0, size - x.dim(axis), 0);
}

/// Transforms the axis before the last, to or from a signal of `length`.
Tensor transform(Tensor x, int64_t length, bool inverse, bool onesided) {
  require(isFloat(x.type()) && (x.dim(-1) == 1 || x.dim(-1) == 2),
          "{0} is neither a real nor a complex signal", x);
  require(length > 0, "the transform has a length of {0}", length);
  int64_t half = length / 2 + 1;
  bool isReal = onesided && (inverse || x.dim(-1) == 1);
  Tensor lines = fit(x.widen(), -2, isReal && inverse ? half : length);
  if (inverse || !isReal)
    lines = fit(lines, -1, 2);
  Shape line = {length, isReal ? 1 : 2};
  if (isReal && !inverse)
    line = {half, 2};
  Tensor y = x.graph().create<graph::FftOp>(
      join({x.shape().drop_back(2), line}), lines.type(), lines, inverse);
  return (inverse ? y / length : fit(y, -2, onesided ? half : length))
      .cast(x.type());
}

Tensor dft(Node &node) {
  Tensor x = node.input(0), length = node.optional(1);
  int64_t axis = -2;
  if (node.opset() < 20)
    axis = node.getInt("axis", 1);
  else if (Tensor given = node.optional(2))
    axis = given.toInt();
  axis = x.axis(axis);
  require(axis + 1 < x.rank(), "the last axis of {0} cannot be transformed", x);
  bool inverse = node.getFlag("inverse"), onesided = node.getFlag("onesided");
  int64_t usual = inverse && onesided ? 2 * (x.dim(axis) - 1) : x.dim(axis);
  return transform(x.moveAxis(axis, -2), length ? length.toInt() : usual,
                   inverse, onesided)
      .moveAxis(-2, axis);
}

Tensor stft(Node &node) {
  // PyTorch's exporter leaves out the last axis.
  Tensor x = node.input(0);
  x = (x.rank() == 2 ? x.unsqueeze(2) : x).withRank(3);
  Tensor window = node.optional(2), given = node.optional(3);
  require(window || given, "either a window or a frame length is needed");
  int64_t step = node.input(1).toInt();
  int64_t length = given ? given.toInt() : window.size();
  require(step > 0 && length > 0 && length <= x.dim(1),
          "{0} has no frames of {1} that are {2} apart", x, length, step);
  Graph &graph = node.graph();
  Tensor starts = graph.iota((x.dim(1) - length) / step + 1) * step;
  Tensor frames = x.take(1, starts.unsqueeze(1) + graph.iota(length)).widen();
  if (window)
    frames = frames * window.reshape({length, 1}).cast(frames.type());
  return transform(frames, length, /*inverse=*/false,
                   node.getFlag("onesided", true))
      .cast(x.type());
}

DType getOutputType(Node &node) {
  return node.findType("output_datatype").value_or(DType::F32);
}

/// `constant - first * cos(t) + second * cos(2 t)`, over one turn.
Tensor cosineWindow(Node &node, double constant, double first, double second) {
  int64_t size = node.input(0).toInt();
  double period = static_cast<double>(size) - !node.getFlag("periodic", true);
  Tensor angle = node.graph().iota(size).cast(DType::F64) *
                 (2 * std::numbers::pi / period);
  return (constant - first * angle.map(Function::Cos) +
          second * (2 * angle).map(Function::Cos))
      .cast(getOutputType(node));
}

/// Triangles whose corners are the bins that the specification rounds down to.
Tensor melWeightMatrix(Node &node) {
  constexpr double kKnee = 700;
  int64_t count = node.input(0).toInt(), length = node.input(1).toInt();
  int64_t rate = node.input(2).toInt();
  require(count >= 0 && length >= 0 && rate > 0 && count < (1 << 20),
          "there are no {0} filters for a length of {1} at a rate of {2}",
          count, length, rate);
  auto readPitch = [&](size_t index) {
    return std::log1p(static_cast<double>(node.input(index).toNumber()) /
                      kKnee);
  };
  double low = readPitch(3), step = (readPitch(4) - low) / (count + 2.0);
  Graph &graph = node.graph();
  auto corners = [&](int64_t first) {
    Tensor pitch = (graph.iota(count) + first).cast(DType::F64) * step + low;
    return (pitch.map(Function::Expm1) * kKnee * (length + 1.0) / rate)
        .map(Function::Floor);
  };
  Tensor left = corners(0), peak = corners(1), right = corners(2);
  Tensor bin = graph.iota(length / 2 + 1).cast(DType::F64).unsqueeze(1);
  Tensor slope = select(bin < peak, (bin - left) / max(peak - left, 1),
                        (right - bin) / max(right - peak, 1));
  return select(equal(bin, peak), 1, max(slope, 0)).cast(getOutputType(node));
}

constexpr Converter converters[] = {
    {"BlackmanWindow",
     [](Node &node) { return cosineWindow(node, 0.42, 0.5, 0.08); }},
    {"DFT", dft},
    {"HammingWindow",
     [](Node &node) { return cosineWindow(node, 25. / 46, 21. / 46, 0); }},
    {"HannWindow", [](Node &node) { return cosineWindow(node, 0.5, 0.5, 0); }},
    {"MelWeightMatrix", melWeightMatrix},
    {"STFT", stft},
};

} // namespace

ArrayRef<Converter> getSignalConverters() { return converters; }

} // namespace autochunk::importer
