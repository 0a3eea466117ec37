//===- Fft.cpp - Fourier transforms, on KISS FFT --------------------------===//

#include "Operations.h"
#include "Parallel.h"

#include <kissfft/kissfft.hh>
#include <numbers>

namespace autochunk::rt::cpu {
namespace {

using Complex = std::complex<double>;

/// One thread's forward transform of lines of one length.
///
/// KISS FFT takes time in proportion to the length's largest factor. Where that
/// is large, Bluestein's algorithm restates the transform as a convolution with
/// a chirp, which may be padded to a power of two.
class Transform {
public:
  Transform(int64_t length, Complex *memory)
      : length(length), padded(getFftLength(length)), library(padded, false),
        line(memory), result(line + padded), chirp(result + padded),
        filter(chirp + length) {
    if (padded == length)
      return;
    std::fill_n(line, padded, 0);
    // The squares are reduced exactly, as the angles would lose their digits.
    for (int64_t i = 0, square = 0; i < length;
         square = (square + 2 * i++ + 1) % (2 * length)) {
      chirp[i] = std::polar(1.0, -std::numbers::pi * square / length);
      line[i] = line[(padded - i) % padded] = conj(chirp[i]) / (1.0 * padded);
    }
    library.transform(line, filter);
  }

  /// Where the next line is to be put.
  Complex *getLine() const { return line; }

  const Complex *run() {
    if (padded == length) {
      library.transform(line, result);
      return result;
    }
    for (int64_t i = 0; i < padded; ++i)
      line[i] = i < length ? line[i] * chirp[i] : 0;
    library.transform(line, result);
    for (int64_t i = 0; i < padded; ++i)
      line[i] = conj(result[i] * filter[i]);
    library.transform(line, result);
    for (int64_t i = 0; i < length; ++i)
      result[i] = conj(result[i]) * chirp[i];
    return result;
  }

private:
  int64_t length, padded;
  kissfft<double> library;
  Complex *line, *result, *chirp, *filter;
};

} // namespace

/// An inverse transform is the forward one between two conjugations.
template <typename T>
static void transformLine(const FftProblem &p, Transform &transform,
                          const T *input, T *output) {
  double sign = p.inverse ? -1 : 1;
  int64_t n = p.length, frequencies = p.getFrequencies();
  Complex *line = transform.getLine();
  if (p.isReal && !p.inverse) {
    std::copy_n(input, n, line);
  } else {
    for (int64_t i = 0; i < frequencies; ++i) {
      bool isOwnMirror = p.isReal && (i == 0 || 2 * i == n);
      line[i] = {input[2 * i], isOwnMirror ? 0 : sign * input[2 * i + 1]};
    }
    for (int64_t i = frequencies; i < n; ++i)
      line[i] = conj(line[n - i]);
  }

  const Complex *result = transform.run();
  if (p.isReal && p.inverse) {
    for (int64_t i = 0; i < n; ++i)
      output[i] = result[i].real();
    return;
  }
  for (int64_t i = 0; i < frequencies; ++i) {
    // The sign of an exact zero decides between the angles pi and -pi.
    bool isOwnMirror = p.isReal && (i == 0 || 2 * i == n);
    output[2 * i] = result[i].real();
    output[2 * i + 1] = isOwnMirror ? 0 : sign * result[i].imag();
  }
}

template <typename T>
static void transformLines(const FftProblem &p, const T *input, T *output,
                           Workspace workspace) {
  int64_t share = fftThreadBytes(p.length);
  int64_t threads = std::min<int64_t>(workspace.bytes / share, getNumThreads());
  int64_t grain = ceilDiv(p.lines, threads);
  parallelFor(p.lines, grain, [&](int64_t begin, int64_t end) {
    void *memory = static_cast<char *>(workspace.data) + begin / grain * share;
    Transform transform(p.length, static_cast<Complex *>(memory));
    for (int64_t i = begin; i < end; ++i)
      transformLine(p, transform, input + i * p.getInputSize(),
                    output + i * p.getOutputSize());
  });
}

void fft(const FftProblem &p, const LineOperands &o, Workspace workspace) {
  if (p.type == DType::F64)
    transformLines(p, static_cast<const double *>(o.input),
                   static_cast<double *>(o.output), workspace);
  else
    transformLines(p, static_cast<const float *>(o.input),
                   static_cast<float *>(o.output), workspace);
}

} // namespace autochunk::rt::cpu
