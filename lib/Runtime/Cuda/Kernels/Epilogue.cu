//===- Epilogue.cu - Bias, residual and activation in one pass ------------===//

#include "Elements.cuh"

#include <bit>

namespace autochunk::rt::cuda {
namespace {

template <typename T, int Width>
__device__ void activate(T (&values)[Width], Activation activation) {
  if (activation == Activation::Relu) {
    for (T &x : values)
      x = x < 0 ? T(0) : x;
  } else if (activation == Activation::GeluTanh) {
    for (T &x : values)
      x *= T(0.5) *
           (1 + tanh(T(0.7978845608028654) * (x + T(0.044715) * x * x * x)));
  }
}

/// The rows that a thread loads before it stores any.
template <int Width>
constexpr int kRowsInFlight = Width == 1 ? 8 : 2;

template <typename T, int Width>
__global__ void epilogue(Epilogue e, unsigned columnBlocks) {
  using Pack = Vector<T, Width>;
  constexpr int kRows = kRowsInFlight<Width>;
  int64_t column =
      (int64_t(blockIdx.x % columnBlocks) * blockDim.x + threadIdx.x) * Width;
  int64_t first =
      (int64_t(blockIdx.x / columnBlocks) * blockDim.y + threadIdx.y) * kRows;
  if (column >= e.columns)
    return;

  auto load = [&](const void *matrix, int64_t offset) {
    return matrix ? *reinterpret_cast<const Pack *>(
                        static_cast<const T *>(matrix) + offset + column)
                  : Pack{};
  };
  Pack bias = load(e.bias, 0), input[kRows], residual[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if (first + r < e.rows) {
      input[r] = load(e.input, (first + r) * e.inputPitch);
      residual[r] = load(e.residual, (first + r) * e.outputPitch);
    }
  }
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if (first + r >= e.rows)
      return;
    Wide<T> sums[Width];
#pragma unroll
    for (int i = 0; i < Width; ++i)
      sums[i] = Wide<T>(input[r].at[i]) + Wide<T>(bias.at[i]) +
                Wide<T>(residual[r].at[i]);
    activate(sums, e.activation);
    Pack result;
#pragma unroll
    for (int i = 0; i < Width; ++i)
      result.at[i] = T(sums[i]);
    storeVector(static_cast<T *>(e.output) + (first + r) * e.outputPitch +
                    column,
                result);
  }
}

template <typename T, int Width>
void launch(const Epilogue &e, cudaStream_t stream) {
  int64_t packs = e.columns / Width;
  unsigned across = std::bit_ceil<unsigned>(std::min<int64_t>(packs, 128));
  dim3 block(across, kBlockThreads / across);
  unsigned columnBlocks = ceilDiv(packs, block.x);
  unsigned rowBlocks = ceilDiv(e.rows, block.y * kRowsInFlight<Width>);
  epilogue<T, Width>
      <<<columnBlocks * rowBlocks, block, 0, stream>>>(e, columnBlocks);
}

} // namespace

cudaError_t launchEpilogue(const Epilogue &e, cudaStream_t stream) {
  return launchForFloat(e.type, [&]<typename T>(T) {
    int64_t alignment = commonAlignment(
        e.input, e.bias, e.residual, e.output, e.columns * sizeof(T),
        e.inputPitch * sizeof(T), e.outputPitch * sizeof(T));
    if (alignment == kVectorBytes)
      launch<T, kVectorBytes / sizeof(T)>(e, stream);
    else
      launch<T, 1>(e, stream);
  });
}

} // namespace autochunk::rt::cuda
