//===- FilterGradient.cu - A filter's gradient, summed directly -----------===//
//
// Blocks take shares of the output's pixels, and a second kernel adds their
// sums in a fixed order. With few channels to a group, a thread sums one
// element of the filter. With more, a block sums a tile of gradient' * patches.
//
//===----------------------------------------------------------------------===//

#include "Geometry.cuh"

namespace autochunk::rt::cuda {
namespace {

template <typename T>
__global__ void sumRows(ConvProblem p, const T *input, const T *gradient,
                        int64_t rows, int64_t taps, Wide<T> *partials) {
  // Neighbouring threads read neighbouring channels, even with one to a group.
  int64_t index = globalThread(), channels = p.inChannels / p.groups;
  int64_t channel = peel(index, channels), filter = peel(index, p.outChannels);
  if (index >= taps)
    return;
  partials +=
      ((blockIdx.y * p.outChannels + filter) * taps + index) * channels +
      channel;
  input += filter / (p.outChannels / p.groups) * channels + channel;
  gradient += filter;

  int last = p.rank - 1;
  int64_t shifts[3] = {};
  for (int dim = last; dim >= 0; --dim)
    shifts[dim] = peel(index, p.window[dim]) * p.dilations[dim] - p.padLow[dim];

  // The pixels of a row whose tap lies in the input.
  int64_t stride = p.strides[last], width = p.output[last];
  int64_t begin = (max(-shifts[last], int64_t{0}) + stride - 1) / stride;
  int64_t end =
      min((p.input[last] - shifts[last] + stride - 1) / stride, width);

  Wide<T> total = 0;
  for (int64_t row = blockIdx.y; row < rows; row += gridDim.y) {
    int64_t image = row, source = shifts[last], pitch = p.input[last];
    bool isInside = true;
    for (int dim = last - 1; dim >= 0; pitch *= p.input[dim--]) {
      int64_t at = peel(image, p.output[dim]) * p.strides[dim] + shifts[dim];
      isInside &= at >= 0 && at < p.input[dim];
      source += at * pitch;
    }
    if (!isInside)
      continue;
    source += image * pitch;
    Wide<T> sum = 0;
#pragma unroll 4
    for (int64_t x = begin; x < end; ++x)
      sum += Wide<T>(input[(source + x * stride) * p.inChannels]) *
             Wide<T>(gradient[(row * width + x) * p.outChannels]);
    total += sum;
  }
  *partials = total;
}

/// A block's threads form a square, and each sums 4 x 4 elements of the tile.
constexpr int kSide = 16, kEach = 4, kTile = kSide * kEach;

template <typename T>
__global__ void __launch_bounds__(kSide *kSide)
    sumTiles(const __grid_constant__ Geometry g, const T *input,
             const T *gradient, Wide<T> *partials) {
  int64_t rest = blockIdx.x;
  int firstColumn = peel(rest, (g.depth + kTile - 1) / kTile) * kTile;
  int firstRow = peel(rest, (g.outChannels + kTile - 1) / kTile) * kTile;
  int group = rest, x = threadIdx.x, y = threadIdx.y;
  input += int64_t(group) * g.inChannels;
  gradient += int64_t(group) * g.outChannels;

  // Each thread fetches the same columns of one pixel in every kSide.
  int channels[kEach], shifts[kEach][3];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    int64_t column = min(firstColumn + x + i * kSide, g.depth - 1);
    channels[i] = peel(column, g.inChannels);
#pragma unroll
    for (int dim = 2; dim >= 0; --dim)
      shifts[i][dim] =
          peel(column, g.window[dim]) * g.dilations[dim] - g.padding[dim];
  }
  T nextGradients[kEach], nextPatch[kEach];
  auto fetch = [&](int64_t pixel) {
    unsigned image = pixel, at[3];
#pragma unroll
    for (int dim = 2; dim >= 0; image /= g.output[dim--])
      at[dim] = image % g.output[dim] * g.strides[dim];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      int row = min(firstRow + x + i * kSide, g.outChannels - 1);
      bool inside = pixel < g.pixels;
      nextGradients[i] = inside ? gradient[pixel * g.outPitch + row] : T(0.0f);
      int64_t source = image;
#pragma unroll
      for (int dim = 0; dim < 3; ++dim) {
        unsigned position = at[dim] + shifts[i][dim];
        inside &= position < g.input[dim];
        source = source * g.input[dim] + position;
      }
      nextPatch[i] = inside ? input[source * g.inPitch + channels[i]] : T(0.0f);
    }
  };

  __shared__ Wide<T> gradients[kSide][kTile], patches[kSide][kTile];
  Wide<T> totals[kEach][kEach] = {};
  int64_t stride = gridDim.y * kSide;
  fetch(blockIdx.y * kSide + y);
  for (int64_t first = blockIdx.y * kSide; first < g.pixels; first += stride) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      gradients[y][x + i * kSide] = Wide<T>(nextGradients[i]);
      patches[y][x + i * kSide] = Wide<T>(nextPatch[i]);
    }
    __syncthreads();
    fetch(first + stride + y);
    Wide<T> sums[kEach][kEach] = {};
#pragma unroll
    for (int pixel = 0; pixel < kSide; ++pixel)
#pragma unroll
      for (int i = 0; i < kEach * kEach; ++i)
        sums[i / kEach][i % kEach] += gradients[pixel][y * kEach + i / kEach] *
                                      patches[pixel][x + i % kEach * kSide];
#pragma unroll
    for (int i = 0; i < kEach * kEach; ++i)
      totals[i / kEach][i % kEach] += sums[i / kEach][i % kEach];
    __syncthreads();
  }

  partials += (blockIdx.y * g.outPitch + group * g.outChannels) * g.depth;
#pragma unroll
  for (int i = 0; i < kEach * kEach; ++i) {
    int row = firstRow + y * kEach + i / kEach;
    int column = firstColumn + x + i % kEach * kSide;
    if (row < g.outChannels && column < g.depth)
      partials[int64_t(row) * g.depth + column] = totals[i / kEach][i % kEach];
  }
}

template <typename Term, typename Output>
__global__ void addFilters(const Term *terms, int64_t count, int64_t size,
                           const Output *accumulator, Output *output) {
  int64_t index = globalThread();
  if (index >= size)
    return;
  Wide<Output> sum = accumulator ? Wide<Output>(accumulator[index]) : 0;
  for (int64_t term = 0; term < count; ++term)
    sum += Wide<Output>(terms[term * size + index]);
  output[index] = Output(sum);
}

/// For operands of the type T.
template <typename T, typename Term>
void launchAdd(const FilterGradientProblem &p, const FilterGradientOperands &o,
               const Term *terms, int64_t count, cudaStream_t stream) {
  int64_t size = filterElements(p.conv);
  auto launch = [&]<typename Output>(Output *output) {
    addFilters<<<blocksFor(size), kBlockThreads, 0, stream>>>(
        terms, count, size, static_cast<const Output *>(o.accumulator), output);
  };
  if (p.outputType == p.conv.type)
    launch(static_cast<T *>(o.output));
  else
    launch(static_cast<Wide<T> *>(o.output));
}

/// Into how many shares to split `parts`, for a kernel with `blocks` to each.
int64_t countSplits(const ConvProblem &p, int64_t parts, int64_t blocks,
                    Workspace workspace) {
  constexpr int64_t kEnoughBlocks = 2048, kMostSplits = 1024;
  return std::min({parts, workspace.bytes / partialSumBytes(p),
                   ceilDiv(kEnoughBlocks, blocks), kMostSplits});
}

} // namespace

cudaError_t launchAddFilters(const FilterGradientProblem &p,
                             const FilterGradientOperands &o, const void *term,
                             cudaStream_t stream) {
  return launchForFloat(p.conv.type, [&]<typename T>(T) {
    launchAdd<T>(p, o, static_cast<const T *>(term), 1, stream);
  });
}

cudaError_t launchFilterGradient(const FilterGradientProblem &problem,
                                 const FilterGradientOperands &o,
                                 Workspace workspace, cudaStream_t stream) {
  const ConvProblem &p = problem.conv;
  int64_t rows = p.batch * product(p.output, p.rank - 1);
  unsigned blocks = blocksFor(filterElements(p));
  int64_t splits = countSplits(p, rows, blocks, workspace);
  return launchForFloat(p.type, [&]<typename T>(T) {
    auto *partials = static_cast<Wide<T> *>(workspace.data);
    sumRows<<<dim3(blocks, splits), kBlockThreads, 0, stream>>>(
        p, static_cast<const T *>(o.input), static_cast<const T *>(o.gradient),
        rows, product(p.window, p.rank), partials);
    launchAdd<T>(problem, o, partials, splits, stream);
  });
}

cudaError_t launchTiledFilterGradient(const FilterGradientProblem &problem,
                                      const FilterGradientOperands &o,
                                      Workspace workspace,
                                      cudaStream_t stream) {
  constexpr int64_t kLeastPixels = 8 * kSide;
  Geometry g = getGeometry(problem.conv, {});
  unsigned blocks =
      g.groups * ceilDiv(g.outChannels, kTile) * ceilDiv(g.depth, kTile);
  int64_t splits = countSplits(problem.conv, ceilDiv(g.pixels, kLeastPixels),
                               blocks, workspace);
  return launchForFloat(problem.conv.type, [&]<typename T>(T) {
    auto *partials = static_cast<Wide<T> *>(workspace.data);
    sumTiles<<<dim3(blocks, splits), dim3(kSide, kSide), 0, stream>>>(
        g, static_cast<const T *>(o.input), static_cast<const T *>(o.gradient),
        partials);
    launchAdd<T>(problem, o, partials, splits, stream);
  });
}

} // namespace autochunk::rt::cuda
