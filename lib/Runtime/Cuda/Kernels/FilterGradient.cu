//===- FilterGradient.cu - A filter's gradient, summed directly -----------===//
//
// A thread sums one element of the filter over a share of the output's rows.
// That suits groups of few channels; for the rest it is only what always works.
//
//===----------------------------------------------------------------------===//

#include "Elements.cuh"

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
  constexpr int64_t kEnoughBlocks = 2048, kMostSplits = 1024;
  const ConvProblem &p = problem.conv;
  int64_t rows = p.batch * product(p.output, p.rank - 1);
  unsigned blocks = blocksFor(filterElements(p));
  int64_t splits = std::min({rows, workspace.bytes / partialSumBytes(p),
                             ceilDiv(kEnoughBlocks, blocks), kMostSplits});
  return launchForFloat(p.type, [&]<typename T>(T) {
    auto *partials = static_cast<Wide<T> *>(workspace.data);
    sumRows<<<dim3(blocks, splits), kBlockThreads, 0, stream>>>(
        p, static_cast<const T *>(o.input), static_cast<const T *>(o.gradient),
        rows, product(p.window, p.rank), partials);
    launchAdd<T>(problem, o, partials, splits, stream);
  });
}

} // namespace autochunk::rt::cuda
