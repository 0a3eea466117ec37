//===- DepthwiseConv.cpp - One filter for each channel --------------------===//
//
// As a product, each group would have a single column. Here the vectors run
// across the channels instead.
//
//===----------------------------------------------------------------------===//

#include "Operations.h"
#include "TiledProduct.h"
#include "Window.h"

#include <vector>

namespace autochunk::rt::cpu {

/// The values and the weights of one tap's channels.
template <typename Real>
struct Term {
  const Real *values, *weights;
};

/// Some pixels whose windows have the same terms, `step` values apart.
template <typename Real>
struct Run {
  const Term<Real> *terms;
  int64_t taps, pixels, channels, step;
};

/// Sums Width of a pixel's channels at a time, in registers, from `done` on. It
/// is inlined, so as to be compiled for each caller's vectors.
template <int Width, typename Real>
[[gnu::always_inline]] static inline int64_t
sumChannels(Real *sums, const Run<Real> &run, int64_t pixel, int64_t done) {
  for (; done + Width <= run.channels; done += Width) {
    Real block[Width] = {};
    for (const Term<Real> *term = run.terms; term < run.terms + run.taps;
         ++term)
      for (int i = 0; i < Width; ++i)
        block[i] +=
            term->values[pixel * run.step + done + i] * term->weights[done + i];
    __builtin_memcpy(sums + pixel * run.channels + done, block, sizeof block);
  }
  return done;
}

AUTOCHUNK_VECTORIZED
static void sumRun(float *sums, const Run<float> &run) {
  for (int64_t pixel = 0; pixel < run.pixels; ++pixel) {
    int64_t done = sumChannels<64>(sums, run, pixel, 0);
    done = sumChannels<32>(sums, run, pixel, done);
    sumChannels<1>(sums, run, pixel, sumChannels<8>(sums, run, pixel, done));
  }
}

static void sumRun(double *sums, const Run<double> &run) {
  for (int64_t pixel = 0; pixel < run.pixels; ++pixel)
    sumChannels<1>(sums, run, pixel, 0);
}

template <typename Real>
static void convolveTile(const ConvProblem &problem,
                         const ConvOperands &operands,
                         const std::vector<Window::Point> &taps, Range pixels,
                         Range channels) {
  constexpr int64_t kLongestRun = 16;
  const FloatPointer input{problem.type, operands.input};
  const FloatPointer filter{problem.type, operands.filter};
  const int64_t count = channels.size, stride = problem.filterStrides[0];
  Real *weights = getTile<Real>(TileSlot::Rhs, std::ssize(taps) * count);
  for (int64_t i = 0; i < std::ssize(taps); ++i)
    loadRow(weights + i * count,
            filter + (channels.begin * stride +
                      Window::getFilterOffset(problem, taps[i])),
            count, stride);

  const Epilogue epilogue(problem, operands);
  const bool widens = problem.type != kTypeOf<Real>;
  Real *sums = getTile<Real>(TileSlot::Result, kLongestRun * count);
  Real *widened = getTile<Real>(TileSlot::Lhs, std::ssize(taps) * count);
  std::vector<Term<Real>> terms;
  for (int64_t pixel = pixels.begin; pixel < pixels.end();) {
    Window window(problem, pixel);
    terms.clear();
    for (int64_t i = 0; i < std::ssize(taps); ++i) {
      int64_t source = window.getSource(taps[i]);
      if (source < 0)
        continue;
      FloatPointer values = input + (source * problem.groups + channels.begin);
      if (widens) {
        loadRow(widened + i * count, values, count);
        values.address = widened + i * count;
      }
      terms.push_back(
          {static_cast<const Real *>(values.address), weights + i * count});
    }
    Run<Real> run{terms.data(), std::ssize(terms),
                  widens ? 1
                         : std::min({window.countAlike(), kLongestRun,
                                     pixels.end() - pixel}),
                  count, problem.strides[problem.rank - 1] * problem.groups};
    sumRun(sums, run);
    epilogue.apply(
        Block<Real>{sums, count, pixel, channels.begin, run.pixels, count});
    pixel += run.pixels;
  }
}

void convDepthwise(const ConvProblem &problem, const ConvOperands &operands) {
  std::vector<Window::Point> taps(getProduct(problem.window, problem.rank));
  for (int64_t i = 0; i < std::ssize(taps); ++i)
    taps[i] = Window::getTap(problem, i);

  // A tile's weights stay in the first-level cache.
  constexpr int64_t kPixels = 256, kWeights = 4096;
  const int64_t width = ceilDiv(kWeights, std::ssize(taps) * 16) * 16;
  const int64_t pixels =
      problem.batch * getProduct(problem.output, problem.rank);
  const int64_t across = ceilDiv(problem.groups, width);
  auto *convolve =
      problem.type == DType::F64 ? convolveTile<double> : convolveTile<float>;
  parallelFor(ceilDiv(pixels, kPixels) * across, [&](int64_t job) {
    int64_t pixel = job / across * kPixels, channel = job % across * width;
    convolve(problem, operands, taps,
             {pixel, std::min(kPixels, pixels - pixel)},
             {channel, std::min(width, problem.groups - channel)});
  });
}

} // namespace autochunk::rt::cpu
