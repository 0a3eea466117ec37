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

  const Epilogue epilogue(problem, operands, problem.type);
  Real *sums = getTile<Real>(TileSlot::Result, count);
  Window window(problem, pixels.begin);
  for (int64_t pixel = pixels.begin; pixel < pixels.end(); ++pixel) {
    std::fill_n(sums, count, 0);
    for (int64_t i = 0; i < std::ssize(taps); ++i) {
      int64_t source = window.getSource(taps[i]);
      if (source < 0)
        continue;
      const Real *values = viewRow<Real>(
          input + (source * problem.groups + channels.begin), count);
      for (int64_t channel = 0; channel < count; ++channel)
        sums[channel] += values[channel] * weights[i * count + channel];
    }
    epilogue.apply(sums, count, pixel * problem.groups + channels.begin,
                   channels.begin);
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
