//===- Depthwise.cu - Convolution with one input channel to a group -------===//
//
// There is too little arithmetic for tensor cores, so time goes to memory.
// Threads lie across the channels, and each computes a short run of pixels and
// their epilogue. The windows of a run overlap in the L1 cache.
//
//===----------------------------------------------------------------------===//

#include "Activations.cuh"
#include "Geometry.cuh"

namespace autochunk::rt::cuda {
namespace {

constexpr int kRun = 4;
/// The bytes of each pixel that a block takes.
constexpr int kSpanBytes = 256;
static_assert(kSpanBytes * kMaxDepthwiseTaps <= 48 << 10);

template <typename T, int Width>
__global__ void __launch_bounds__(kBlockThreads)
    depthwise(const __grid_constant__ Geometry g, ConvOperands o,
              unsigned spans, unsigned runs) {
  using Pack = Vector<T, Width>;
  auto load = [](const void *tensor, int64_t offset) {
    return *reinterpret_cast<const Pack *>(static_cast<const T *>(tensor) +
                                           offset);
  };

  // The block's filters, transposed to [tap, channel].
  extern __shared__ uint4 shared[];
  int span = blockDim.x * Width, firstChannel = blockIdx.x % spans * span;
  int count = min(span, int(g.outPitch) - firstChannel) * g.depth;
  for (int i = threadIdx.y * blockDim.x + threadIdx.x; i < count;
       i += blockDim.x * blockDim.y)
    reinterpret_cast<T *>(shared)[i % g.depth * span + i / g.depth] =
        static_cast<const T *>(o.filter)[int64_t(firstChannel) * g.depth + i];
  __syncthreads();

  int channel = firstChannel + threadIdx.x * Width;
  unsigned run = blockIdx.x / spans * blockDim.y + threadIdx.y;
  if (channel >= g.outPitch || run >= runs)
    return;
  unsigned runsOfRow = (g.output[2] + kRun - 1) / kRun, row = run / runsOfRow;
  unsigned plane = row / g.output[1];
  int64_t image = plane / g.output[0];
  int column = run % runsOfRow * kRun, source = channel / g.outChannels;
  int front = plane % g.output[0] * g.strides[0] - g.padding[0];
  int top = row % g.output[1] * g.strides[1] - g.padding[1];
  int left = column * g.strides[2] - g.padding[2];

  Wide<T> sums[kRun][Width] = {};
  const Pack *filter = reinterpret_cast<const Pack *>(shared) + threadIdx.x;
  for (int i = 0; i < g.window[0]; ++i)
    for (int j = 0; j < g.window[1]; ++j, filter += g.window[2] * blockDim.x) {
      unsigned z = front + i * g.dilations[0], y = top + j * g.dilations[1];
      if (z >= g.input[0] || y >= g.input[1])
        continue;
      int64_t line = ((image * g.input[0] + z) * g.input[1] + y) * g.input[2];
      for (int k = 0; k < g.window[2]; ++k) {
        Pack weights = filter[k * blockDim.x], values[kRun];
#pragma unroll
        for (int r = 0; r < kRun; ++r) {
          unsigned x = left + r * g.strides[2] + k * g.dilations[2];
          values[r] = x < g.input[2]
                          ? load(o.input, (line + x) * g.inPitch + source)
                          : Pack{};
        }
#pragma unroll
        for (int r = 0; r < kRun; ++r)
#pragma unroll
          for (int lane = 0; lane < Width; ++lane)
            sums[r][lane] +=
                Wide<T>(values[r].at[lane]) * Wide<T>(weights.at[lane]);
      }
    }

  Pack bias = o.bias ? load(o.bias, channel) : Pack{};
#pragma unroll
  for (int r = 0; r < kRun && column + r < g.output[2]; ++r) {
    int64_t index =
        (int64_t(row) * g.output[2] + column + r) * g.outPitch + channel;
    Pack result = o.residual ? load(o.residual, index) : Pack{};
#pragma unroll
    for (int lane = 0; lane < Width; ++lane)
      sums[r][lane] += Wide<T>(bias.at[lane]) + Wide<T>(result.at[lane]);
    withActivation<T>(g.activator, [&](auto activate) {
      for (Wide<T> &sum : sums[r])
        sum = activate(sum);
    });
#pragma unroll
    for (int lane = 0; lane < Width; ++lane)
      result.at[lane] = T(sums[r][lane]);
    storeVector(static_cast<T *>(o.output) + index, result);
  }
}

template <typename T, int Width>
void launch(const Geometry &g, const ConvOperands &o, cudaStream_t stream) {
  int64_t packs = g.outPitch / Width;
  unsigned spans = ceilDiv(g.outPitch * sizeof(T), kSpanBytes);
  unsigned across = ceilDiv(packs, spans);
  dim3 block(across, kBlockThreads / across);
  unsigned runs = g.pixels / g.output[2] * ceilDiv(g.output[2], kRun);
  depthwise<T, Width><<<spans * ceilDiv(runs, block.y), block,
                        g.depth * across * sizeof(Vector<T, Width>), stream>>>(
      g, o, spans, runs);
}

} // namespace

cudaError_t launchDepthwise(const ConvProblem &p, const ConvOperands &o,
                            cudaStream_t stream) {
  Geometry g = getGeometry(p, o);
  return launchForFloat(p.type, [&]<typename T>(T) {
    // Output channels that share an input channel go one at a time.
    int64_t bytes = g.outChannels > 1
                        ? sizeof(T)
                        : commonAlignment(o.input, o.bias, o.residual, o.output,
                                          g.outPitch * sizeof(T));
    if (bytes == kVectorBytes)
      launch<T, kVectorBytes / sizeof(T)>(g, o, stream);
    else if (bytes > sizeof(T))
      launch<T, 2>(g, o, stream);
    else
      launch<T, 1>(g, o, stream);
  });
}

} // namespace autochunk::rt::cuda
