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

#include <cstring>

namespace autochunk::rt::cpu {

/// The pixels that are gathered together: a cache line of floats.
static constexpr int64_t kBand = 16;

/// to[channel * stride + pixel] = pixels[pixel][channel], in 4 x 4 blocks.
template <typename Real>
static void transposeBand(Real *to, int64_t stride,
                          const std::array<const Real *, kBand> &pixels,
                          int64_t channels) {
  using Quad [[gnu::vector_size(4 * sizeof(Real))]] = Real;
  int64_t channel = 0;
  for (; channel + 4 <= channels; channel += 4) {
    for (int64_t pixel = 0; pixel < kBand; pixel += 4) {
      Quad in[4];
      for (int i = 0; i < 4; ++i)
        std::memcpy(&in[i], pixels[pixel + i] + channel, sizeof(Quad));
      for (int i = 0; i < 4; ++i) {
        Quad out = {in[0][i], in[1][i], in[2][i], in[3][i]};
        std::memcpy(to + (channel + i) * stride + pixel, &out, sizeof(Quad));
      }
    }
  }
  for (; channel < channels; ++channel)
    for (int64_t pixel = 0; pixel < kBand; ++pixel)
      to[channel * stride + pixel] = pixels[pixel][channel];
}

namespace {

/// A problem's spatial dimensions and the layout of its filter.
struct Geometry {
  explicit Geometry(const ConvProblem &problem)
      : channels(problem.inChannels / problem.groups),
        pitch(problem.getPitches().input),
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

  int64_t channels, pitch, channelStride, taps = 1, pixels = 1;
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
        filter{problem.type, operands.filter}, epilogue(problem, operands) {}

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
          TileSlot::Lhs, first + (rows.begin * geometry.pitch + inner.begin),
          rows.size, inner.size, geometry.pitch, 1);

    return geometry.channelsFirst ? gatherColumns(first, rows, inner)
                                  : gatherRows(first, rows, inner);
  }

  /// Calls `visit(sources, band, channels, position)` for each tap and each
  /// band of rows. A source is null in the padding.
  template <typename Visit>
  void forEachBand(FloatPointer first, Range rows, Range inner,
                   Visit &&visit) const {
    for (int64_t begin = 0; begin < rows.size; begin += kBand) {
      const Range band{begin, std::min(kBand, rows.size - begin)};
      const Window start(problem, rows.begin + begin);
      forEachTap(
          inner, [&](const Point &tap, Range channels, int64_t position) {
            std::array<const void *, kBand> sources{};
            Window window = start;
            for (int64_t row = 0; row < band.size; ++row, window.advance())
              if (int64_t pixel = window.getSource(tap); pixel >= 0)
                sources[row] =
                    (first + (pixel * geometry.pitch + channels.begin)).address;
            visit(sources, band, channels.size, position);
          });
    }
  }

  void loadChannels(Real *to, const void *source, int64_t count) const {
    if (source)
      loadRow(to, {problem.type, source}, count);
    else
      std::fill_n(to, count, 0);
  }

  /// In [tap, channel] order, a pixel's channels are a run of one row.
  Matrix<Real> gatherRows(FloatPointer first, Range rows, Range inner) const {
    Real *tile = getTile<Real>(TileSlot::Lhs, rows.size * inner.size);
    forEachBand(
        first, rows, inner,
        [&](const auto &sources, Range band, int64_t count, int64_t position) {
          for (int64_t row = 0; row < band.size; ++row)
            loadChannels(tile + (band.begin + row) * inner.size + position,
                         sources[row], count);
        });
    return {tile, inner.size, 1};
  }

  /// In [channel, tap] order they lie apart, so the tile is stored by columns,
  /// which vectors can fill.
  Matrix<Real> gatherColumns(FloatPointer first, Range rows,
                             Range inner) const {
    // An odd number of cache lines keeps the columns in different cache sets.
    const int64_t stride = (ceilDiv(rows.size, kBand) | 1) * kBand;
    Real *tile = getTile<Real>(TileSlot::Lhs, stride * inner.size);
    Real *copies =
        getTile<Real>(TileSlot::Row, kBand * inner.size / geometry.taps);
    forEachBand(
        first, rows, inner,
        [&](const auto &sources, Range band, int64_t count, int64_t tap) {
          std::array<const Real *, kBand> pixels;
          for (int64_t row = 0; row < kBand; ++row) {
            bool isUsable = sources[row] && problem.type == kTypeOf<Real>;
            if (!isUsable)
              loadChannels(copies + row * count, sources[row], count);
            pixels[row] = isUsable ? static_cast<const Real *>(sources[row])
                                   : copies + row * count;
          }
          transposeBand(tile + tap * stride + band.begin,
                        geometry.taps * stride, pixels, count);
        });
    return {tile, 1, stride};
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

  void finish(int64_t group, Block<Real> block) const override {
    block.left = getChannel(group, {block.left, block.columns});
    epilogue.apply(block);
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
