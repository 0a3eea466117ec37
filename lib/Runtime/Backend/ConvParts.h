//===- ConvParts.h - A convolution, cut into smaller ones -----------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_BACKEND_CONVPARTS_H
#define AUTOCHUNK_LIB_RUNTIME_BACKEND_CONVPARTS_H

#include "autochunk/Runtime/Library/NormedConv.h"

namespace autochunk::rt {

struct ConvPart {
  /// The operands of this part, given those of the whole.
  ConvOperands locate(const ConvOperands &whole) const {
    auto move = [&](const void *images, int64_t elements) {
      return static_cast<const char *>(images) +
             elements * byteWidth(problem.type);
    };
    Pitches pitches = problem.getPitches();
    return {
        move(whole.input, firstInput * pitches.input), whole.filter,
        problem.hasBias ? whole.bias : nullptr,
        problem.hasResidual
            ? move(whole.residual, firstOutput * pitches.residual)
            : nullptr,
        const_cast<char *>(move(whole.output, firstOutput * pitches.output))};
  }

  ConvProblem problem;
  /// The pixels of the whole's input and output at which it begins.
  int64_t firstInput = 0, firstOutput = 0;
};

constexpr int64_t countInputPixels(const ConvProblem &p) {
  return p.batch * product(p.input, p.rank);
}

constexpr int64_t countOutputPixels(const ConvProblem &p) {
  return p.batch * product(p.output, p.rank);
}

/// Halves a problem, by batch and then by rows, until it `fits` or is one row.
template <typename Fits, typename Visit>
void splitConv(const ConvPart &whole, const Fits &fits, const Visit &visit) {
  const ConvProblem &p = whole.problem;
  int64_t count = p.batch > 1 ? p.batch : p.output[0];
  if (count == 1 || fits(p))
    return visit(whole);
  for (auto [begin, end] :
       {std::pair(int64_t{0}, count / 2), std::pair(count / 2, count)}) {
    ConvPart part = whole;
    ConvProblem &half = part.problem;
    int64_t inRow = begin * p.input[0], outRow = begin * p.output[0];
    if (p.batch > 1) {
      half.batch = end - begin;
    } else {
      int64_t low = begin * p.strides[0] - p.padLow[0];
      int64_t high = (end - 1) * p.strides[0] - p.padLow[0] + p.getReach(0);
      half.padLow[0] = std::max<int64_t>(-low, 0);
      half.padHigh[0] = std::max<int64_t>(high - p.input[0], 0);
      half.input[0] = high - low - half.padLow[0] - half.padHigh[0];
      half.output[0] = end - begin;
      inRow = low + half.padLow[0];
      outRow = begin;
    }
    part.firstInput += inRow * product(p.input + 1, p.rank - 1);
    part.firstOutput += outRow * product(p.output + 1, p.rank - 1);
    splitConv(part, fits, visit);
  }
}

/// Some pixels of a NormedConvProblem's input, and where they go once they are
/// normalised, packed.
struct Strip {
  DType type;
  Activation prologue;
  int64_t images, pixelsPerImage, channels, pitch;
  /// The floats from one image's scales to the next one's.
  int64_t affineStride;
  const void *input;
  const float *affine;
  void *output;
};

/// Solves a problem, but for its moments, by calls of `normalize(strip)` and of
/// `convolve(problem, operands, workspace)`.
template <typename Normalize, typename Convolve>
void convolveInStrips(const NormedConvProblem &whole,
                      const NormedConvOperands &operands, Workspace workspace,
                      const Normalize &normalize, const Convolve &convolve) {
  const ConvProblem &p = whole.conv;
  int64_t room = stripBytes(whole),
          affineStride = whole.isPerImage ? 2 * p.inChannels : 0;
  auto fits = [&](const ConvProblem &part) {
    return countInputPixels(part) * p.inChannels * byteWidth(p.type) <= room;
  };
  splitConv({p}, fits, [&](const ConvPart &part) {
    ConvProblem strip = part.problem;
    ConvOperands o = part.locate(operands.getPlain());
    int64_t image = part.firstInput / product(p.input, p.rank);
    normalize(Strip{
        p.type, whole.prologue, strip.batch, product(strip.input, p.rank),
        p.inChannels, p.getPitches().input, affineStride, o.input,
        static_cast<const float *>(operands.affine) + image * affineStride,
        workspace.data});
    o.input = workspace.data;
    Pitches pitches = std::exchange(strip.pitches, {}).value_or(p.getPitches());
    pitches.input = p.inChannels;
    if (pitches != strip.getPitches())
      strip.pitches = pitches;
    convolve(strip, o,
             Workspace{static_cast<char *>(workspace.data) + room,
                       workspace.bytes - room});
  });
}

} // namespace autochunk::rt

#endif // AUTOCHUNK_LIB_RUNTIME_BACKEND_CONVPARTS_H
