//===- Conv.h - A convolution, and the gradient of its filter -------------===//

#ifndef AUTOCHUNK_RUNTIME_LIBRARY_CONV_H
#define AUTOCHUNK_RUNTIME_LIBRARY_CONV_H

#include "autochunk/Runtime/Library/Common.h"

namespace autochunk::rt {

struct ConvOperands {
  const void *input, *filter, *bias, *residual;
  void *output;
  static constexpr size_t kResults = 1;
};

/// The elements from one pixel to the next.
struct Pitches {
  int64_t input, residual, output;

  AUTOCHUNK_FIELDS(input, residual, output)
  auto operator<=>(const Pitches &) const = default;
};

/// output = activation(convolve(input, filter) + bias + residual), on floats.
///
/// The input is [batch, spatial..., inChannels]; the output and the residual
/// are [batch, spatial..., outChannels] and may be one buffer.
/// Only the first `rank` entries of each spatial array count. Padding is at
/// least zero and less than the dilated window.
struct ConvProblem {
  DType type;
  int32_t rank;
  int64_t batch, inChannels, outChannels, groups;
  int64_t input[3], output[3], window[3];
  int64_t strides[3], dilations[3], padLow[3], padHigh[3];
  /// The strides of [outChannels, window..., inChannels / groups]. Always
  /// packed on CUDA.
  int64_t filterStrides[5];
  bool hasBias, hasResidual;
  Activation activation;
  bool allowTF32;
  std::optional<double> slope;
  /// Unless all three are packed. With one group, each may be some of the
  /// channels of a wider tensor.
  std::optional<Pitches> pitches;

  constexpr Activator getActivator() const {
    return {activation, slope.value_or(0)};
  }
  constexpr Pitches getPitches() const {
    return pitches.value_or(Pitches{inChannels, outChannels, outChannels});
  }
  /// The input elements that one output element spans along a dimension.
  constexpr int64_t getReach(int dim) const {
    return (window[dim] - 1) * dilations[dim] + 1;
  }

  AUTOCHUNK_FIELDS(type, rank, batch, inChannels, outChannels, groups, input,
                   output, window, strides, dilations, padLow, padHigh,
                   filterStrides, hasBias, hasResidual, activation, allowTF32,
                   slope, pitches)
  static constexpr std::string_view kName = "conv";
  using Operands = ConvOperands;
  auto operator<=>(const ConvProblem &) const = default;
};

struct FilterGradientOperands {
  const void *input, *gradient, *accumulator;
  void *output;
  static constexpr size_t kResults = 1;
};

/// output = accumulator + the gradient of a convolution's filter, given its
/// input and the gradient of its output.
///
/// The output and the accumulator are packed
/// [outChannels, window..., inChannels / groups] of `outputType`, and may be
/// one buffer.
struct FilterGradientProblem {
  /// It has no epilogue or pitches, and its filter's strides mean nothing.
  ConvProblem conv;
  /// The convolution's type, or F32 for a half type.
  DType outputType;
  bool hasAccumulator;

  AUTOCHUNK_FIELDS(conv, outputType, hasAccumulator)
  static constexpr std::string_view kName = "filterGradient";
  using Operands = FilterGradientOperands;
};

constexpr Arithmetic getArithmetic(const ConvProblem &p) {
  return {p.groups,
          p.batch * product(p.output, p.rank),
          p.outChannels / p.groups,
          p.inChannels / p.groups * product(p.window, p.rank),
          p.type,
          p.allowTF32};
}

constexpr Arithmetic getArithmetic(const FilterGradientProblem &p) {
  return getArithmetic(p.conv);
}

namespace cuda {

/// The bytes of a convolution's input and output.
constexpr int64_t activationBytes(const ConvProblem &p) {
  return p.batch * byteWidth(p.type) *
         (product(p.input, p.rank) * p.inChannels +
          product(p.output, p.rank) * p.outChannels);
}

constexpr int64_t filterElements(const ConvProblem &p) {
  return p.outChannels * product(p.window, p.rank) * (p.inChannels / p.groups);
}

constexpr int64_t workspaceBytes(const ConvProblem &p) {
  int64_t inPixels = p.batch * product(p.input, p.rank);
  int64_t outPixels = p.batch * product(p.output, p.rank);
  int64_t taps = product(p.window, p.rank), tensors = activationBytes(p);
  int64_t inRow = p.inChannels * byteWidth(p.type);
  int64_t outRow = p.outChannels * byteWidth(p.type);

  // To use tensor cores on a few channels, cuDNN makes padded copies. They are
  // granted where they are small, as at the ends of an image model.
  int64_t copies = 0;
  if (inRow % kVectorBytes != 0)
    copies += inPixels * roundUp(inRow, kVectorBytes);
  if (outRow % kVectorBytes != 0)
    copies += outPixels * roundUp(outRow, kVectorBytes);
  if (copies > 0)
    copies += roundUp(p.outChannels, 8) * taps * roundUp(inRow, kVectorBytes);
  if (copies > tensors / 8 || p.groups > 1)
    copies = 0;
  return std::max(engineBytes(tensors),
                  roundUp(copies, 256) + kBookkeepingBytes);
}

/// The room for one sum of a filter's gradient, in f32 or wider.
constexpr int64_t partialSumBytes(const ConvProblem &p) {
  return roundUp(filterElements(p) * std::max<int64_t>(byteWidth(p.type), 4),
                 256);
}

/// A filter is too small to keep a GPU busy, unless its sums are split.
constexpr int64_t workspaceBytes(const FilterGradientProblem &p) {
  return partialSumBytes(p.conv) +
         std::clamp(roundUp(activationBytes(p.conv) / 8, 256),
                    kBookkeepingBytes, 64 * kMiB);
}

} // namespace cuda

constexpr int64_t workspaceBytes(const ConvProblem &p, Device device) {
  return device == Device::Cuda ? cuda::workspaceBytes(p) : 0;
}

constexpr int64_t workspaceBytes(const FilterGradientProblem &p,
                                 Device device) {
  return device == Device::Cuda ? cuda::workspaceBytes(p) : 0;
}

} // namespace autochunk::rt

#endif // AUTOCHUNK_RUNTIME_LIBRARY_CONV_H
