//===- FilterGradient.cpp - The gradient of a convolution's filter --------===//
//
// Each group is one product: a row for each output channel, a column for each
// tap and input channel, and an inner dimension over the output's pixels.
//
//===----------------------------------------------------------------------===//

#include "Operations.h"
#include "TiledProduct.h"
#include "Window.h"

namespace autochunk::rt::cpu {

static int64_t countPixels(const ConvProblem &conv) {
  return conv.batch * getProduct(conv.output, conv.rank);
}

namespace {

template <typename Real>
class FilterGradient final : public TiledProduct<Real> {
public:
  FilterGradient(const FilterGradientProblem &problem,
                 const FilterGradientOperands &operands)
      : TiledProduct<Real>(problem.conv.groups, getHeight(problem.conv),
                           getWidth(problem.conv), countPixels(problem.conv),
                           FilterGradient::kDepth),
        conv(problem.conv), input{conv.type, operands.input},
        gradient{conv.type, operands.gradient}, epilogue(problem, operands) {}

private:
  static int64_t getHeight(const ConvProblem &conv) {
    return conv.outChannels / conv.groups;
  }
  static int64_t getWidth(const ConvProblem &conv) {
    return getProduct(conv.window, conv.rank) * (conv.inChannels / conv.groups);
  }

  Matrix<Real> loadLhs(int64_t group, Range rows, Range pixels) const override {
    int64_t offset =
        pixels.begin * conv.outChannels + group * getHeight(conv) + rows.begin;
    return loadMatrix<Real>(TileSlot::Lhs, gradient + offset, pixels.size,
                            rows.size, conv.outChannels, 1)
        .transposed();
  }

  Matrix<Real> loadRhs(int64_t group, Range pixels,
                       Range columns) const override {
    const int64_t channels = conv.inChannels / conv.groups;
    Real *patches = getTile<Real>(TileSlot::Rhs, pixels.size * columns.size);
    for (int64_t column = columns.begin, count = 0; column < columns.end();
         column += count) {
      const Window::Point tap = Window::getTap(conv, column / channels);
      const int64_t channel = group * channels + column % channels;
      count = std::min(channels - column % channels, columns.end() - column);
      Window window(conv, pixels.begin);
      for (int64_t pixel = 0; pixel < pixels.size; ++pixel, window.advance()) {
        Real *to = patches + pixel * columns.size + (column - columns.begin);
        if (int64_t source = window.getSource(tap); source >= 0)
          loadRow(to, input + (source * conv.inChannels + channel), count);
        else
          std::fill_n(to, count, 0);
      }
    }
    return {patches, columns.size, 1};
  }

  void finish(int64_t group, Block<Real> block) const override {
    block.top += group * getHeight(conv);
    epilogue.apply(block);
  }

  const ConvProblem &conv;
  FloatPointer input, gradient;
  Epilogue epilogue;
};

} // namespace

/// With one channel to a group, the vectors run across the groups instead.
template <typename Real>
static void sumDepthwise(const FilterGradientProblem &problem,
                         const FilterGradientOperands &operands) {
  constexpr int64_t kChannels = 64;
  const ConvProblem &conv = problem.conv;
  const FloatPointer input{conv.type, operands.input},
      gradient{conv.type, operands.gradient};
  const int64_t taps = getProduct(conv.window, conv.rank),
                pixels = countPixels(conv);
  const Epilogue epilogue(problem, operands);
  parallelFor(ceilDiv(conv.groups, kChannels) * taps, [&](int64_t job) {
    const int64_t first = job / taps * kChannels;
    const int64_t count = std::min(kChannels, conv.groups - first);
    const Window::Point tap = Window::getTap(conv, job % taps);
    // One running sum over all pixels would lose too much in a float.
    std::array<double, kChannels> sums{};
    std::array<Real, kChannels> values{};
    Window window(conv, 0);
    for (int64_t pixel = 0; pixel < pixels; ++pixel, window.advance()) {
      int64_t source = window.getSource(tap);
      if (source < 0)
        continue;
      loadRow(values.data(), input + (source * conv.groups + first), count);
      const Real *factors =
          viewRow<Real>(gradient + (pixel * conv.groups + first), count);
      for (int64_t i = 0; i < count; ++i)
        sums[i] += values[i] * factors[i];
    }
    for (int64_t i = 0; i < count; ++i) {
      auto sum = static_cast<Real>(sums[i]);
      epilogue.apply(Block<Real>{&sum, 1, first + i, job % taps, 1, 1});
    }
  });
}

template <typename Real>
static void solve(const FilterGradientProblem &problem,
                  const FilterGradientOperands &operands) {
  const ConvProblem &conv = problem.conv;
  if (conv.groups == conv.inChannels && conv.groups == conv.outChannels)
    sumDepthwise<Real>(problem, operands);
  else
    FilterGradient<Real>(problem, operands).run();
}

void filterGradient(const FilterGradientProblem &problem,
                    const FilterGradientOperands &operands) {
  if (problem.conv.type == DType::F64)
    solve<double>(problem, operands);
  else
    solve<float>(problem, operands);
}

} // namespace autochunk::rt::cpu
