//===- PatchConv.cpp - Convolutions as products of patches ----------------===//
//
// Each group is one product: a row for each output pixel, a column for each
// output channel, and an inner dimension over the window's taps and the input
// channels. The patches of the left operand are gathered a tile at a time, in
// the order in which the filter lies. So a packed filter, channels first or
// last, is the right operand as it is.
//
//===----------------------------------------------------------------------===//

#include "Operations.h"
#include "TiledProduct.h"
#include "Window.h"

namespace autochunk::rt::cpu {
namespace {

/// A problem's spatial dimensions and the layout of its filter.
struct Geometry {
  explicit Geometry(const ConvProblem &problem)
      : channels(problem.inChannels / problem.groups),
        channelStride(problem.filterStrides[problem.rank + 1]) {
    for (int dim = 0; dim < problem.rank; ++dim) {
      taps *= problem.window[dim];
      pixels *= problem.output[dim];
      isPointwise &= problem.window[dim] == 1 && problem.strides[dim] == 1;
    }
    // Whether the filter is packed if its last tap dimension has this stride.
    auto hasPackedTaps = [&](int64_t stride) {
      for (int dim = problem.rank - 1; dim >= 0; --dim) {
        if (problem.window[dim] > 1 && problem.filterStrides[dim + 1] != stride)
          return false;
        stride *= problem.window[dim];
      }
      return true;
    };
    channelsFirst =
        taps > 1 && channels > 1 && channelStride == taps && hasPackedTaps(1);
    isPacked = channelsFirst || ((channels == 1 || channelStride == 1) &&
                                 hasPackedTaps(channels));
  }

  int64_t channels, channelStride, taps = 1, pixels = 1;
  /// Whether the input is its own matrix of patches.
  bool isPointwise = true;
  /// Whether the inner dimension is [channel, tap], and not [tap, channel].
  bool channelsFirst;
  bool isPacked;
};

template <typename Real>
class PatchConv final : public TiledProduct<Real> {
public:
  PatchConv(const ConvProblem &problem, const ConvOperands &operands,
            const Geometry &geometry)
      : TiledProduct<Real>(problem.groups, problem.batch * geometry.pixels,
                           problem.outChannels / problem.groups,
                           geometry.taps * geometry.channels,
                           getStep(geometry)),
        problem(problem), geometry(geometry),
        input{problem.type, operands.input},
        filter{problem.type, operands.filter},
        epilogue(problem, operands, problem.type) {}

private:
  using Point = Window::Point;

  /// A channels-first tile holds whole windows.
  static int64_t getStep(const Geometry &geometry) {
    if (!geometry.channelsFirst)
      return PatchConv::kDepth;
    return ceilDiv(PatchConv::kDepth, geometry.taps * 8) * geometry.taps * 8;
  }

  /// Calls `visit(tap, channels, position)` for each tap that `inner` covers.
  /// Its first channel lies at `position` within `inner`.
  template <typename Visit>
  void forEachTap(Range inner, Visit &&visit) const {
    auto getTap = [&](int64_t index) { return Window::getTap(problem, index); };
    const int64_t taps = geometry.taps, channels = geometry.channels;
    if (geometry.channelsFirst) {
      for (int64_t tap = 0; tap < taps; ++tap)
        visit(getTap(tap), Range{inner.begin / taps, inner.size / taps}, tap);
      return;
    }
    for (int64_t at = inner.begin; at < inner.end();) {
      int64_t first = at % channels;
      int64_t count = std::min(channels - first, inner.end() - at);
      visit(getTap(at / channels), Range{first, count}, at - inner.begin);
      at += count;
    }
  }

  Matrix<Real> loadLhs(int64_t group, Range rows, Range inner) const override {
    FloatPointer first = input + group * geometry.channels;
    if (geometry.isPointwise)
      return loadMatrix<Real>(
          TileSlot::Lhs,
          first + (rows.begin * problem.inChannels + inner.begin), rows.size,
          inner.size, problem.inChannels, 1);

    Real *tile = getTile<Real>(TileSlot::Lhs, rows.size * inner.size);
    // A few rows at a time, which stay in the first-level cache over all taps.
    constexpr int64_t kBand = 8;
    for (int64_t band = 0; band < rows.size; band += kBand) {
      const Window start(problem, rows.begin + band);
      forEachTap(inner,
                 [&](const Point &tap, Range channels, int64_t position) {
                   Window window = start;
                   for (int64_t row = band;
                        row < std::min(band + kBand, rows.size); ++row) {
                     copyChannels(tile + row * inner.size + position, first,
                                  window.getSource(tap), channels);
                     window.advance();
                   }
                 });
    }
    return {tile, inner.size, 1};
  }

  void copyChannels(Real *to, FloatPointer first, int64_t source,
                    Range channels) const {
    const int64_t stride = geometry.channelsFirst ? geometry.taps : 1;
    if (source < 0) {
      for (int64_t i = 0; i < channels.size; ++i)
        to[i * stride] = 0;
      return;
    }
    FloatPointer from = first + (source * problem.inChannels + channels.begin);
    if (stride == 1)
      return loadRow(to, from, channels.size);
    const Real *values = viewRow<Real>(from, channels.size);
    for (int64_t i = 0; i < channels.size; ++i)
      to[i * stride] = values[i];
  }

  int64_t getChannel(int64_t group, Range columns) const {
    return group * (problem.outChannels / problem.groups) + columns.begin;
  }

  Matrix<Real> loadRhs(int64_t group, Range inner,
                       Range columns) const override {
    const int64_t stride = problem.filterStrides[0];
    FloatPointer first = filter + getChannel(group, columns) * stride;
    if (geometry.isPacked)
      return loadMatrix<Real>(TileSlot::Rhs, first + inner.begin, columns.size,
                              inner.size, stride, 1)
          .transposed();

    Real *tile = getTile<Real>(TileSlot::Rhs, columns.size * inner.size);
    forEachTap(inner, [&](const Point &tap, Range channels, int64_t position) {
      int64_t offset = channels.begin * geometry.channelStride +
                       Window::getFilterOffset(problem, tap);
      for (int64_t column = 0; column < columns.size; ++column)
        loadRow(tile + column * inner.size + position,
                first + (offset + column * stride), channels.size,
                geometry.channelStride);
    });
    return {tile, 1, inner.size};
  }

  void finishRow(Real *values, int64_t group, int64_t row,
                 Range columns) const override {
    int64_t channel = getChannel(group, columns);
    epilogue.apply(values, columns.size, row * problem.outChannels + channel,
                   channel);
  }

  const ConvProblem &problem;
  Geometry geometry;
  FloatPointer input, filter;
  Epilogue epilogue;
};

} // namespace

void convByPatches(const ConvProblem &problem, const ConvOperands &operands) {
  Geometry geometry(problem);
  if (problem.type == DType::F64)
    PatchConv<double>(problem, operands, geometry).run();
  else
    PatchConv<float>(problem, operands, geometry).run();
}

} // namespace autochunk::rt::cpu
