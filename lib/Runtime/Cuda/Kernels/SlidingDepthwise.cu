//===- SlidingDepthwise.cu - Depthwise convolution in registers -----------===//
//
// A thread keeps the filter of a few channels, and slides down a strip of the
// image that is a few pixels wide. Each row that it reads adds to all the rows
// of results whose windows hold it, and completes the first of them. So it
// reads each element once, and nearly all its instructions are multiply-adds.
//
//===----------------------------------------------------------------------===//

#include "Activations.cuh"
#include "Geometry.cuh"

namespace autochunk::rt::cuda {
namespace {

constexpr int kThreads = 128;
/// The pixels across a strip. The widest window then leaves no register over.
constexpr int kRun = 7;

/// A small window leaves registers for two channels to a thread, and for more
/// blocks on a multiprocessor, which it needs to keep memory busy.
__host__ __device__ constexpr int getWidth(int64_t side) {
  return side < 7 ? 2 : 1;
}
template <int Side>
constexpr int kBlocksAtOnce = Side == 3 ? 5 : 3;

/// The strips of all images, each of so many `rows`.
struct Strips {
  unsigned count, down, across, rows;
};

template <typename T, int Side, int Stride>
class Slider {
  static constexpr int kWidth = getWidth(Side);
  /// The bits of a thread's channels.
  using Pack = std::conditional_t<kWidth == 2, uint32_t, uint16_t>;
  static constexpr int kReach = (kRun - 1) * Stride + Side;
  /// The rows of results that have had a part of their windows.
  static constexpr int kOpen = (Side - 1) / Stride;

public:
  __device__ Slider(const Geometry &g, const ConvOperands &o, int channel)
      : g(g), o(o), channel(channel) {
    const T *filter = static_cast<const T *>(o.filter) + channel * Side * Side;
#pragma unroll
    for (int lane = 0; lane < kWidth; ++lane) {
      bias[lane] =
          o.bias ? float(static_cast<const T *>(o.bias)[channel + lane]) : 0;
#pragma unroll
      for (int tap = 0; tap < Side * Side; ++tap)
        weights[tap / Side][tap % Side][lane] =
            filter[lane * Side * Side + tap];
    }
  }

  /// Computes the rows from `top` up to `bottom`, from column `left` on.
  __device__ void slide(int64_t image, int top, int bottom, int left) {
    int pitch = g.inPitch, column = left * Stride - g.padding[2];
    int y = max(top * Stride - g.padding[1], 0),
        end = (bottom - 1) * Stride - g.padding[1] + Side;
    int lastRead = min(end, g.input[1]) - 1;
    const T *line = static_cast<const T *>(o.input) + channel +
                    ((image * g.input[1] + y) * g.input[2] + column) * pitch;
    Pack next[kReach];
    auto fetch = [&] {
#pragma unroll
      for (int x = 0; x < kReach; ++x)
        next[x] = unsigned(column + x) < g.input[2]
                      ? *reinterpret_cast<const Pack *>(line + x * pitch)
                      : Pack{};
      line += int64_t(g.input[2]) * pitch;
    };

    fetch();
    float sums[kOpen][kRun][kWidth], done[kRun][kWidth];
    forEachElement([&](int x, int lane) {
      for (auto &row : sums)
        row[x][lane] = bias[lane];
    });
    for (; y < end; ++y) {
      // Windows begin and end on the rows that the stride divides.
      bool isBorder = (y + g.padding[1]) % Stride == 0;
      if (y <= lastRead) {
        float values[kReach][kWidth];
#pragma unroll
        for (int i = 0; i < kReach * kWidth; ++i) {
          float2 pair = unpackHalves<T>(next[i / kWidth]);
          values[i / kWidth][i % kWidth] = i % kWidth ? pair.y : pair.x;
        }
        if (y < lastRead)
          fetch();
        auto add = [&](float sum, int row, int x, int lane) {
#pragma unroll
          for (int tap = 0; tap < Side; ++tap)
            sum = fmaf(values[x * Stride + tap][lane], weights[row][tap][lane],
                       sum);
          return sum;
        };
        if (isBorder)
          advance(sums, done, add);
        else
          addBetweenBorders(sums, add);
      } else if (isBorder) {
        advance(sums, done, [](float sum, int, int, int) { return sum; });
      }
      if (int row = unsigned(y + g.padding[1]) / Stride - kOpen;
          isBorder && row >= top)
        store(done, (image * g.output[1] + row) * g.output[2] + left,
              g.output[2] - left);
    }
  }

private:
  template <typename Visit>
  __device__ static void forEachElement(Visit visit) {
#pragma unroll
    for (int i = 0; i < kRun * kWidth; ++i)
      visit(i / kWidth, i % kWidth);
  }

  /// Moves each sum on by a row of its window, which `add` adds to it.
  template <typename Add>
  __device__ void advance(float (&sums)[kOpen][kRun][kWidth],
                          float (&done)[kRun][kWidth], Add add) const {
#pragma unroll
    for (int row = kOpen; row >= 0; --row)
      forEachElement([&](int x, int lane) {
        (row == kOpen ? done : sums[row])[x][lane] =
            add(row == 0 ? bias[lane] : sums[row - 1][x][lane], row * Stride, x,
                lane);
      });
  }

  template <typename Add>
  __device__ static void addBetweenBorders(float (&sums)[kOpen][kRun][kWidth],
                                           Add add) {
#pragma unroll
    for (int row = 0; row < kOpen; ++row)
      forEachElement([&](int x, int lane) {
        sums[row][x][lane] = add(sums[row][x][lane], row * Stride + 1, x, lane);
      });
  }

  __device__ void store(float (&sums)[kRun][kWidth], int64_t pixel,
                        int count) const {
    int pitch = g.outPitch;
    int64_t offset = pixel * pitch + channel;
    if (o.residual) {
      const T *residual = static_cast<const T *>(o.residual) + offset;
      forEachElement([&](int x, int lane) {
        sums[x][lane] += x < count ? float(residual[x * pitch + lane]) : 0;
      });
    }
    withActivation<T>(g.activator, [&](auto activate) {
      forEachElement(
          [&](int x, int lane) { sums[x][lane] = activate(sums[x][lane]); });
    });
    T *output = static_cast<T *>(o.output) + offset;
#pragma unroll
    for (int x = 0; x < kRun; ++x)
      if (x < count)
        *reinterpret_cast<Pack *>(output + x * pitch) =
            Pack(packHalves<T>(sums[x][0], sums[x][kWidth - 1]));
  }

  const Geometry &g;
  const ConvOperands &o;
  int channel;
  float weights[Side][Side][kWidth], bias[kWidth];
};

/// A team has a thread for each pack of channels, and takes strips in turn.
template <typename T, int Side, int Stride>
__global__ void __launch_bounds__(kThreads, kBlocksAtOnce<Side>)
    slidingDepthwise(const __grid_constant__ Geometry g,
                     const __grid_constant__ ConvOperands o, Strips strips,
                     unsigned teams) {
  constexpr int kWidth = getWidth(Side);
  unsigned packs = g.outPitch / kWidth, thread = globalThread();
  if (thread >= teams * packs)
    return;
  Slider<T, Side, Stride> slider(g, o, thread % packs * kWidth);
  for (unsigned strip = thread / packs; strip < strips.count; strip += teams) {
    unsigned band = strip / strips.across,
             top = band % strips.down * strips.rows;
    slider.slide(band / strips.down, top, min(top + strips.rows, g.output[1]),
                 strip % strips.across * kRun);
  }
}

template <typename T, int Side, int Stride>
void launch(const Geometry &g, const ConvOperands &o, cudaStream_t stream) {
  constexpr int kWidth = getWidth(Side);
  int64_t packs = g.outPitch / kWidth, across = ceilDiv(g.output[2], kRun);
  int64_t columns = g.pixels / g.output[1] / g.output[2] * across;
  int64_t teams = std::max<int64_t>(
      countMultiprocessors() * kBlocksAtOnce<Side> * kThreads / packs, 1);
  // Short strips share the work more evenly, but each reads its halo again.
  auto time = [&](int64_t rows) {
    return ceilDiv(columns * ceilDiv(g.output[1], rows), teams) *
           std::min<int64_t>((rows - 1) * Stride + Side, g.input[1]);
  };
  int64_t rows = g.output[1];
  for (int64_t fewer = rows; fewer > 1;)
    if (fewer = ceilDiv(fewer, 2); time(fewer) < time(rows))
      rows = fewer;
  int64_t down = ceilDiv(g.output[1], rows);
  teams = std::min(teams, columns * down);
  Strips strips{unsigned(columns * down), unsigned(down), unsigned(across),
                unsigned(rows)};
  slidingDepthwise<T, Side, Stride>
      <<<ceilDiv(teams * packs, kThreads), kThreads, 0, stream>>>(g, o, strips,
                                                                  teams);
}

} // namespace

bool canSlideDepthwise(const ConvProblem &p, const ConvOperands &o) {
  int64_t side = p.window[0], bytes = getWidth(side) * byteWidth(p.type);
  return byteWidth(p.type) == 2 && p.rank == 2 &&
         p.outChannels == p.inChannels &&
         (side == 3 || side == 5 || side == 7) && p.window[1] == side &&
         p.strides[0] == p.strides[1] && p.strides[0] <= (side < 7 ? 2 : 1) &&
         p.dilations[0] * p.dilations[1] == 1 &&
         commonAlignment(o.input, o.output, p.inChannels * byteWidth(p.type)) >=
             bytes;
}

cudaError_t launchSlidingDepthwise(const ConvProblem &p, const ConvOperands &o,
                                   cudaStream_t stream) {
  auto choose = [&]<typename T>(T) {
    if (p.strides[0] == 2)
      return p.window[0] == 3 ? launch<T, 3, 2> : launch<T, 5, 2>;
    return p.window[0] == 3   ? launch<T, 3, 1>
           : p.window[0] == 5 ? launch<T, 5, 1>
                              : launch<T, 7, 1>;
  };
  (p.type == DType::F16 ? choose(__half()) : choose(__nv_bfloat16()))(
      getGeometry(p, o), o, stream);
  return cudaGetLastError();
}

} // namespace autochunk::rt::cuda
