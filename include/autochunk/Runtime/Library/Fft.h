//===- Fft.h - Fourier transforms of packed lines -------------------------===//

#ifndef AUTOCHUNK_RUNTIME_LIBRARY_FFT_H
#define AUTOCHUNK_RUNTIME_LIBRARY_FFT_H

#include "autochunk/Runtime/Library/Lines.h"

#include <bit>

namespace autochunk::rt {

/// The unscaled discrete Fourier transform of each line of a signal, or with
/// `inverse` of each line of a spectrum. A complex number is two elements, of
/// F32 or F64.
struct FftProblem {
  DType type;
  int64_t lines, length;
  bool inverse;
  /// Whether the signal is. Its spectrum then ends at half the length. The
  /// imaginary parts that symmetry makes zero are not read.
  bool isReal;

  constexpr int64_t getFrequencies() const {
    return isReal ? length / 2 + 1 : length;
  }
  /// The elements of one line.
  constexpr int64_t getSignalSize() const { return length * (isReal ? 1 : 2); }
  constexpr int64_t getInputSize() const {
    return inverse ? 2 * getFrequencies() : getSignalSize();
  }
  constexpr int64_t getOutputSize() const {
    return inverse ? getSignalSize() : 2 * getFrequencies();
  }

  AUTOCHUNK_FIELDS(type, lines, length, inverse, isReal)
  static constexpr std::string_view kName = "fft";
  using Operands = LineOperands;
};

constexpr Arithmetic getArithmetic(const FftProblem &) { return kNoArithmetic; }

constexpr bool hasFactorAbove(int64_t number, int64_t largest) {
  for (int64_t factor = 2; factor <= largest; ++factor)
    while (number % factor == 0)
      number /= factor;
  return number > 1;
}

namespace cpu {

/// A length with a large prime factor is transformed as a convolution of this
/// other length.
constexpr int64_t getFftLength(int64_t length) {
  return hasFactorAbove(length, 31)
             ? static_cast<int64_t>(
                   std::bit_ceil(static_cast<uint64_t>(2 * length - 1)))
             : length;
}

/// What each thread needs, in complex doubles: two lines and a table of that
/// size, and two more tables for a convolution.
constexpr int64_t fftThreadBytes(int64_t length) {
  int64_t padded = getFftLength(length);
  return (padded == length ? 3 : 5) * padded * 2 * byteWidth(DType::F64);
}

} // namespace cpu

/// cuFFT's needs cannot be known without a GPU. It has room for its worst case
/// on one line, beside copies of that line, and takes as many at a time as fit.
constexpr int64_t workspaceBytes(const FftProblem &p, Device device) {
  if (device == Device::Cpu)
    return std::clamp<int64_t>(p.lines / 32, 1, 64) *
           cpu::fftThreadBytes(p.length);
  int64_t number = 2 * byteWidth(p.type);
  int64_t oneLine = (hasFactorAbove(p.length, 7) ? 10 : 4) * p.length * number;
  return std::max(oneLine,
                  std::min(p.lines * p.getFrequencies() * number, 32 * kMiB)) +
         cuda::kBookkeepingBytes;
}

} // namespace autochunk::rt

#endif // AUTOCHUNK_RUNTIME_LIBRARY_FFT_H
