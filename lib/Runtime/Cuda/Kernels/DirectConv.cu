//===- DirectConv.cu - Convolution by its definition ----------------------===//
//
// The last resort, for a problem that no library engine solves within its
// grant. A thread computes one element of the output.
//
//===----------------------------------------------------------------------===//

#include "Elements.cuh"

namespace autochunk::rt::cuda {

/// The problem's spatial arrays are filled to three entries.
template <typename T>
static __global__ void directConv(ConvProblem p, ConvOperands operands,
                                  int64_t count) {
  int64_t index = globalThread(), rest = index;
  if (index >= count)
    return;
  int64_t channel = peel(rest, p.outChannels), origin[3];
  for (int i = 2; i >= 0; --i)
    origin[i] = peel(rest, p.output[i]) * p.strides[i] - p.padLow[i];
  int64_t batch = rest, depth = p.inChannels / p.groups;
  int64_t group = channel / (p.outChannels / p.groups);

  const T *input = static_cast<const T *>(operands.input) + group * depth;
  const T *filter = static_cast<const T *>(operands.filter) +
                    channel * p.window[0] * p.window[1] * p.window[2] * depth;
  auto inside = [&](int i, int64_t at) { return at >= 0 && at < p.input[i]; };
  Wide<T> sum = 0;
  for (int64_t i = 0; i < p.window[0]; ++i) {
    for (int64_t j = 0; j < p.window[1]; ++j) {
      for (int64_t k = 0; k < p.window[2]; ++k, filter += depth) {
        int64_t z = origin[0] + i * p.dilations[0];
        int64_t y = origin[1] + j * p.dilations[1];
        int64_t x = origin[2] + k * p.dilations[2];
        if (!inside(0, z) || !inside(1, y) || !inside(2, x))
          continue;
        const T *pixel =
            input +
            (((batch * p.input[0] + z) * p.input[1] + y) * p.input[2] + x) *
                p.inChannels;
        for (int64_t c = 0; c < depth; ++c)
          sum += Wide<T>(pixel[c]) * Wide<T>(filter[c]);
      }
    }
  }
  if (p.hasBias)
    sum += Wide<T>(static_cast<const T *>(operands.bias)[channel]);
  if (p.hasResidual)
    sum += Wide<T>(static_cast<const T *>(operands.residual)[index]);
  static_cast<T *>(operands.output)[index] = T(activate(sum, p.activation));
}

cudaError_t launchDirectConv(const ConvProblem &problem,
                             const ConvOperands &operands,
                             cudaStream_t stream) {
  ConvProblem p = problem;
  for (int i = p.rank; i < 3; ++i) {
    p.input[i] = p.output[i] = p.window[i] = p.strides[i] = p.dilations[i] = 1;
    p.padLow[i] = p.padHigh[i] = 0;
  }
  int64_t count =
      p.batch * p.output[0] * p.output[1] * p.output[2] * p.outChannels;
  return launchForFloat(p.type, [&]<typename T>(T) {
    directConv<T>
        <<<blocksFor(count), kBlockThreads, 0, stream>>>(p, operands, count);
  });
}

} // namespace autochunk::rt::cuda
