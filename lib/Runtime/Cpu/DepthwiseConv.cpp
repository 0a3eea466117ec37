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

/// Sums the terms for Width channels at a time, in registers, from `done` on.
/// It is inlined, so as to be compiled for each caller's vectors.
template <int Width, typename Real>
[[gnu::always_inline]] static inline int64_t
sumChannels(Real *sums, const Term<Real> *terms, int64_t taps, int64_t done,
            int64_t count) {
  for (; done + Width <= count; done += Width) {
    Real block[Width] = {};
    for (int64_t tap = 0; tap < taps; ++tap)
      for (int i = 0; i < Width; ++i)
        block[i] += terms[tap].values[done + i] * terms[tap].weights[done + i];
    __builtin_memcpy(sums + done, block, sizeof block);
  }
  return done;
}

AUTOCHUNK_VECTORIZED
static void sumFloats(float *sums, const Term<float> *terms, int64_t taps,
                      int64_t count) {
  int64_t done = sumChannels<32>(sums, terms, taps, 0, count);
  sumChannels<1>(sums, terms, taps,
                 sumChannels<8>(sums, terms, taps, done, count), count);
}

template <typename Real>
static void convolveTile(const ConvProblem &problem,
                         const ConvOperands &operands,
                         const std::vector<Window::Point> &taps, Range pixels,
                         Range channels) {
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
  Real *sums = getTile<Real>(TileSlot::Result, count);
  Real *widened = getTile<Real>(TileSlot::Lhs, std::ssize(taps) * count);
  std::vector<Term<Real>> terms;
  Window window(problem, pixels.begin);
  for (int64_t pixel = pixels.begin; pixel < pixels.end(); ++pixel) {
    terms.clear();
    for (int64_t i = 0; i < std::ssize(taps); ++i) {
      int64_t source = window.getSource(taps[i]);
      if (source < 0)
        continue;
      FloatPointer values = input + (source * problem.groups + channels.begin);
      if (problem.type != kTypeOf<Real>) {
        loadRow(widened + i * count, values, count);
        values.address = widened + i * count;
      }
      terms.push_back(
          {static_cast<const Real *>(values.address), weights + i * count});
    }
    if constexpr (std::is_same_v<Real, float>)
      sumFloats(sums, terms.data(), std::ssize(terms), count);
    else
      sumChannels<1>(sums, terms.data(), std::ssize(terms), 0, count);
    epilogue.apply(Block<Real>{sums, count, pixel, channels.begin, 1, count});
    window.advance();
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
