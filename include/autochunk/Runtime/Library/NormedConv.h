//===- NormedConv.h - A convolution with the norms around it --------------===//

#ifndef AUTOCHUNK_RUNTIME_LIBRARY_NORMEDCONV_H
#define AUTOCHUNK_RUNTIME_LIBRARY_NORMEDCONV_H

#include "autochunk/Runtime/Library/Conv.h"

namespace autochunk::rt {

struct NormedConvOperands {
  const void *input, *filter, *bias, *residual, *affine, *accumulator;
  void *output, *moments;
  static constexpr size_t kResults = 2;

  ConvOperands getPlain() const {
    return {input, filter, bias, residual, output};
  }
};

/// A convolution of prologue(input * scale + shift), which is rounded to the
/// input's type and only then padded. That is a half type, and there is one
/// group.
///
/// `affine` holds the scales and then the shifts of the channels, in f32.
///
/// `moments` are those of each channel of each image of the output, merged with
/// an `accumulator` of the same kind: all the counts, the means, and the sums
/// of squared distances from those, in f32. They may lie over anything but the
/// output.
struct NormedConvProblem {
  ConvProblem conv;
  /// None, Relu or Silu.
  Activation prologue;
  /// Whether `affine` holds those of each image of the batch in turn.
  bool isPerImage;
  bool hasMoments, hasAccumulator;

  constexpr int64_t getMomentsBytes() const {
    return 3 * conv.batch * conv.outChannels * byteWidth(DType::F32);
  }

  AUTOCHUNK_FIELDS(conv, prologue, isPerImage, hasMoments, hasAccumulator)
  static constexpr std::string_view kName = "normedConv";
  using Operands = NormedConvOperands;
};

constexpr Arithmetic getArithmetic(const NormedConvProblem &p) {
  return getArithmetic(p.conv);
}

/// A backend with no fused kernel normalises a strip of the input at a time, at
/// the start of the workspace. It is large enough to keep a GPU busy, and holds
/// the windows of one row at least.
constexpr int64_t stripBytes(const NormedConvProblem &problem) {
  const ConvProblem &p = problem.conv;
  int64_t row =
      product(p.input + 1, p.rank - 1) * p.inChannels * byteWidth(p.type);
  int64_t whole = p.batch * p.input[0] * row;
  int64_t strip =
      std::clamp(whole / 4, 4 * kMiB, 32 * kMiB) + p.getReach(0) * row;
  return roundUp(std::min(whole, strip), 256);
}

constexpr int64_t workspaceBytes(const NormedConvProblem &p, Device device) {
  return stripBytes(p) + workspaceBytes(p.conv, device);
}

/// Whether a call may have moments. Its workspace must hold a part of them, on
/// one side or the other of where they go.
constexpr bool hasRoomForMoments(const NormedConvProblem &p) {
  return 4 * p.getMomentsBytes() <= stripBytes(p);
}

} // namespace autochunk::rt

#endif // AUTOCHUNK_RUNTIME_LIBRARY_NORMEDCONV_H
