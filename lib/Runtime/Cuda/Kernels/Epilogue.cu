//===- Epilogue.cu - Bias, residual, activation and gate in one pass ------===//

#include "Activations.cuh"

#include <bit>

namespace autochunk::rt::cuda {
namespace {

/// The factors for the elements from this one on.
template <typename T, int Width>
__device__ void loadGate(Wide<T> (&factors)[Width], const Epilogue &e,
                         int64_t row, int64_t column) {
  auto load = [&]<typename Factor>(const Factor *gate) {
    gate += (e.gating.repeats == 1 ? row : row / e.gating.repeats) * e.columns +
            column;
    auto pack = *reinterpret_cast<const Vector<Factor, Width> *>(gate);
#pragma unroll
    for (int i = 0; i < Width; ++i)
      factors[i] = pack.at[i];
  };
  if (e.gating.type == e.type)
    load(static_cast<const T *>(e.gate));
  else
    load(static_cast<const Wide<T> *>(e.gate));
}

/// The result for the elements from `row` and `column` on.
template <typename T, int Width>
__device__ Vector<T, Width>
finish(Vector<T, Width> input, Vector<T, Width> bias, Vector<T, Width> residual,
       const Epilogue &e, int64_t row, int64_t column) {
  Wide<T> sums[Width], factors[Width];
  if (e.gate)
    loadGate<T>(factors, e, row, column);
#pragma unroll
  for (int i = 0; i < Width; ++i)
    sums[i] = Wide<T>(input.at[i]) + Wide<T>(bias.at[i]) +
              (e.gate ? 0 : Wide<T>(residual.at[i]));
  withActivation<T>(e.activator, [&](auto activate) {
    for (Wide<T> &sum : sums)
      sum = activate(sum);
  });
  Vector<T, Width> result;
#pragma unroll
  for (int i = 0; i < Width; ++i)
    result.at[i] =
        T(e.gate ? sums[i] * factors[i] + Wide<T>(residual.at[i]) : sums[i]);
  return result;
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
      residual[r] = load(e.residual, (first + r) * e.residualPitch);
    }
  }
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    if (first + r >= e.rows)
      return;
    storeVector(static_cast<T *>(e.output) + (first + r) * e.outputPitch +
                    column,
                finish(input[r], bias, residual[r], e, first + r, column));
  }
}

/// Loads a vector from any address, out of the aligned ones that it overlaps.
template <typename Pack>
__device__ Pack loadUnaligned(const void *from) {
  unsigned shift = reinterpret_cast<uintptr_t>(from) % kVectorBytes;
  auto *aligned =
      reinterpret_cast<const uint4 *>(static_cast<const char *>(from) - shift);
  uint4 low = aligned[0], high = aligned[shift != 0];
  uint32_t words[] = {low.x,  low.y,  low.z,  low.w,
                      high.x, high.y, high.z, high.w};
  // Constant indices keep the words in registers.
#pragma unroll
  for (int i = 0; i < 6; ++i)
    words[i] = shift & 8 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i)
    words[i] = shift & 4 ? words[i + 1] : words[i];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    words[i] = __funnelshift_r(words[i], words[i + 1], shift % 4 * 8);
  Pack pack;
  memcpy(&pack, words, sizeof(pack));
  return pack;
}

/// For long rows that start anywhere. Each thread takes an aligned vector of
/// the output, and goes by the element only at the ends of a row.
template <typename T>
__global__ void raggedEpilogue(Epilogue e, unsigned columnBlocks) {
  constexpr int kWidth = kVectorBytes / sizeof(T);
  int64_t row = blockIdx.x / columnBlocks;
  T *output = static_cast<T *>(e.output) + row * e.outputPitch;
  auto finishAt = [&](int64_t column, auto load) {
    auto term = [&](const void *matrix, int64_t pitch) {
      return matrix
                 ? load(static_cast<const T *>(matrix) + row * pitch + column)
                 : decltype(load(output)){};
    };
    storeVector(output + column,
                finish(term(e.input, e.inputPitch), term(e.bias, 0),
                       term(e.residual, e.residualPitch), e, row, column));
  };

  int64_t begin =
      (int64_t(blockIdx.x % columnBlocks) * blockDim.x + threadIdx.x) * kWidth -
      reinterpret_cast<uintptr_t>(output) % kVectorBytes / sizeof(T);
  int64_t end = begin + kWidth;
  if (begin >= 0 && end <= e.columns)
    return finishAt(begin, [](const T *from) {
      return loadUnaligned<Vector<T, kWidth>>(from);
    });
  for (int64_t i = max(begin, int64_t{0}); i < min(end, e.columns); ++i)
    finishAt(i, [](const T *from) { return Vector<T, 1>{*from}; });
}

template <typename T>
void launchRagged(const Epilogue &e, cudaStream_t stream) {
  unsigned columnBlocks =
      blocksFor(ceilDiv(e.columns * sizeof(T), kVectorBytes) + 1);
  raggedEpilogue<T>
      <<<columnBlocks * e.rows, kBlockThreads, 0, stream>>>(e, columnBlocks);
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
    int64_t alignment =
        commonAlignment(e.input, e.bias, e.residual, e.gate, e.output,
                        e.columns * sizeof(T), e.inputPitch * sizeof(T),
                        e.outputPitch * sizeof(T), e.residualPitch * sizeof(T));
    if (alignment == kVectorBytes)
      launch<T, kVectorBytes / sizeof(T)>(e, stream);
    else if (!e.gate &&
             e.columns * sizeof(T) >= kBlockThreads * kVectorBytes / 2)
      launchRagged<T>(e, stream);
    else
      launch<T, 1>(e, stream);
  });
}

} // namespace autochunk::rt::cuda
