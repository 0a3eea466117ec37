//===- TensorCores.cuh - Warp-level matrix products, sm_80 and later ------===//
//
// A product is sums[16 x 8] += a[16 x depth] * b[depth x 8], where the depth is
// 32 bytes of elements. With row = lane / 4 and column = lane % 4 * 2, a lane's
// four sums are those at (row, column), (row, column + 1), and the same 8 rows
// down. Counted in bytes, operands have one layout for every type but f64.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_TENSORCORES_CUH
#define AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_TENSORCORES_CUH

#include "Elements.cuh"

namespace autochunk::rt::cuda {

__device__ inline uint32_t sharedAddress(const void *pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// Starts to copy `bytes` to 16 bytes of shared memory, and zeros the rest.
__device__ inline void copyAsync(void *to, const void *from, int bytes) {
  asm volatile(
      "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(sharedAddress(to)),
      "l"(from), "r"(bytes)
      : "memory");
}

/// Likewise for 4 bytes.
__device__ inline void copyWordAsync(void *to, const void *from, int bytes) {
  asm volatile(
      "cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(sharedAddress(to)),
      "l"(from), "r"(bytes)
      : "memory");
}

/// Waits for this thread's copies.
__device__ inline void awaitCopies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

/// Makes a batch of the copies that this thread has started since the last.
__device__ inline void commitCopies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

/// Waits until only the Pending latest batches still run.
template <int Pending>
__device__ void awaitCommitted() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

/// Loads four matrices of 8 rows of 16 bytes. Each lane names one row.
__device__ inline void loadMatrices(uint32_t (&r)[4], const void *row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(sharedAddress(row))
               : "memory");
}

__device__ inline void loadTransposedMatrices(uint32_t (&r)[4],
                                              const void *row) {
  asm volatile(
      "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
      : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
      : "r"(sharedAddress(row))
      : "memory");
}

/// Loads the left operand of a product from 16 rows of a tile.
template <int Pitch, typename T>
__device__ void loadLhs(uint32_t (&r)[4], const T *tile) {
  int lane = threadIdx.x % 32;
  if constexpr (std::is_same_v<T, double>) {
    tile += lane / 4 * Pitch + lane % 4;
    double pair[] = {tile[0], tile[8 * Pitch]};
    memcpy(r, pair, sizeof(pair));
  } else {
    loadMatrices(r, tile + lane % 16 * Pitch + lane / 16 * (16 / sizeof(T)));
  }
}

/// Loads the right operands of two products, transposed, from 16 rows of a
/// tile.
template <int Pitch, typename T>
__device__ void loadRhs(uint32_t (&r)[4], const T *tile) {
  int lane = threadIdx.x % 32;
  if constexpr (std::is_same_v<T, double>)
    loadLhs<Pitch>(r, tile);
  else
    loadMatrices(r, tile + (lane / 16 * 8 + lane % 8) * Pitch +
                        lane / 8 % 2 * (16 / sizeof(T)));
}

/// Likewise for half types, where the tile's rows run along the depth.
template <int Pitch, typename T>
__device__ void loadRhsByDepth(uint32_t (&r)[4], const T *tile) {
  loadTransposedMatrices(r, tile + threadIdx.x % 16 * Pitch +
                                threadIdx.x % 32 / 16 * 8);
}

__device__ inline float fastExp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// Tensor cores would truncate, which is biased.
__device__ inline float roundToTF32(float x) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return __uint_as_float(bits);
}

template <bool TF32>
__device__ void roundOperand(uint32_t (&operand)[4]) {
  if constexpr (TF32)
    for (uint32_t &bits : operand)
      bits = __float_as_uint(roundToTF32(__uint_as_float(bits)));
}

template <typename T>
__device__ uint32_t packHalves(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, __half>)
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

template <typename T>
__device__ float2 unpackHalves(uint32_t pair) {
  if constexpr (std::is_same_v<T, __half>)
    return __half22float2(reinterpret_cast<const __half2 &>(pair));
  else
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

/// Rounds two neighbouring groups of sums into the left operand of a product.
template <typename T>
__device__ void packWeights(uint32_t (&to)[4], const float (*groups)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i)
    to[i] =
        packHalves<T>(groups[i / 2][i % 2 * 2], groups[i / 2][i % 2 * 2 + 1]);
}

#define AUTOCHUNK_MMA(SHAPE, TYPE)                                             \
  asm("mma.sync.aligned." SHAPE ".row.col.f32." TYPE "." TYPE ".f32 "          \
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                  \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])             \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

/// One product, in TF32 if T is float.
template <typename T>
__device__ void multiplyAddOnce(float (&sums)[4], const uint32_t (&a)[4],
                                uint32_t b0, uint32_t b1) {
  if constexpr (std::is_same_v<T, __half>)
    AUTOCHUNK_MMA("m16n8k16", "f16");
  else if constexpr (std::is_same_v<T, __nv_bfloat16>)
    AUTOCHUNK_MMA("m16n8k16", "bf16");
  else
    AUTOCHUNK_MMA("m16n8k8", "tf32");
}

#undef AUTOCHUNK_MMA

/// One product to f32's accuracy, from three in TF32: each operand is the sum
/// of its leading bits and a remainder, and two remainders' product is tiny.
__device__ inline void multiplyAddSplit(float (&sums)[4],
                                        const uint32_t (&a)[4], uint32_t b0,
                                        uint32_t b1) {
  auto high = [](uint32_t x) { return x & 0xffffe000; };
  // A remainder has its number's sign and is zero only if that is, so all three
  // products with an infinity agree. That errs by 2^-24 at most.
  auto low = [&](uint32_t bits) {
    float x = __uint_as_float(bits);
    float rest = fmaf(__uint_as_float(high(bits)), 0x1p-24F - 1, x);
    return __float_as_uint(isinf(x) ? x : rest);
  };
  uint32_t aHigh[4] = {high(a[0]), high(a[1]), high(a[2]), high(a[3])};
  uint32_t aLow[4] = {low(a[0]), low(a[1]), low(a[2]), low(a[3])};
  multiplyAddOnce<float>(sums, aLow, high(b0), high(b1));
  multiplyAddOnce<float>(sums, aHigh, low(b0), low(b1));
  multiplyAddOnce<float>(sums, aHigh, high(b0), high(b1));
}

/// One product. Exact rules out the rounding of TF32.
template <typename T, bool Exact>
__device__ void multiplyAdd(Wide<T> (&sums)[4], const uint32_t (&a)[4],
                            uint32_t b0, uint32_t b1) {
  if constexpr (std::is_same_v<T, double>) {
#pragma unroll
    for (int i = 0; i < 4; i += 2)
      asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, "
          "{%3}, {%0,%1};"
          : "+d"(sums[i]), "+d"(sums[i + 1])
          : "d"(__hiloint2double(a[i + 1], a[i])),
            "d"(__hiloint2double(b1, b0)));
  } else if constexpr (std::is_same_v<T, float> && Exact) {
    multiplyAddSplit(sums, a, b0, b1);
  } else {
    multiplyAddOnce<T>(sums, a, b0, b1);
  }
}

/// The products of `a` with both operands that loadRhs gives.
template <typename T, bool Exact>
__device__ void multiplyAddTwice(Wide<T> (*sums)[4], const uint32_t (&a)[4],
                                 const uint32_t (&b)[4]) {
  multiplyAdd<T, Exact>(sums[0], a, b[0], b[1]);
  multiplyAdd<T, Exact>(sums[1], a, b[2], b[3]);
}

/// Calls `visit(row, column, first, second)` on each pair of neighbours that
/// this lane holds of a matrix of sums, which goes by band of 16 rows and then
/// by group of 8 columns.
template <typename T, int Bands, int Groups, typename Visit>
__device__ void forEachPair(T (&matrix)[Bands][Groups][4], Visit visit) {
  int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
#pragma unroll
  for (int half = 0; half < 2 * Bands; ++half)
#pragma unroll
    for (int group = 0; group < Groups; ++group) {
      T *pair = matrix[half / 2][group] + half % 2 * 2;
      visit(half * 8 + row, group * 8 + column, pair[0], pair[1]);
    }
}

/// Lane i of each four gets the i-th word of each of them.
__device__ inline uint4 transposeQuad(uint32_t (&words)[4]) {
#pragma unroll
  for (int gap = 1; gap <= 2; gap *= 2)
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (!(i & gap)) {
        bool isUpper = threadIdx.x & gap;
        uint32_t got =
            __shfl_xor_sync(~0u, isUpper ? words[i] : words[i + gap], gap);
        words[i] = isUpper ? got : words[i];
        words[i + gap] = isUpper ? words[i + gap] : got;
      }
  return {words[0], words[1], words[2], words[3]};
}

/// Writes the first `rows` and `columns` of a warp's sums to a matrix.
template <typename T, int Bands, int Groups>
__device__ void storeSums(float (&sums)[Bands][Groups][4], T *matrix,
                          int64_t pitch, int rows, int columns) {
  uint64_t bytes =
      reinterpret_cast<uintptr_t>(matrix) | (pitch | columns) * sizeof(T);
  if constexpr (kIsHalf<T> && Groups % 4 == 0) {
    if (bytes % kVectorBytes == 0) {
#pragma unroll
      for (int half = 0; half < 2 * Bands; ++half) {
        int row = half * 8 + threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 8;
        T *line = matrix + row * pitch + column;
#pragma unroll
        for (int group = 0; group < Groups; group += 4) {
          uint32_t words[4];
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const float *pair = sums[half / 2][group + i] + half % 2 * 2;
            words[i] = packHalves<T>(pair[0], pair[1]);
          }
          uint4 vector = transposeQuad(words);
          if (row < rows && 8 * group + column < columns)
            *reinterpret_cast<uint4 *>(line + 8 * group) = vector;
        }
      }
      return;
    }
  }
  forEachPair(sums, [&](int row, int column, float a, float b) {
    if (row >= rows || column >= columns)
      return;
    T *to = matrix + row * pitch + column;
    if (bytes % (2 * sizeof(T)) == 0)
      return storeVector(to, Vector<T, 2>{T(a), T(b)});
    to[0] = T(a);
    if (column + 1 < columns)
      to[1] = T(b);
  });
}

/// Calls `addProducts` on the sums. Tensor cores truncate what they add up,
/// which biases a long sum: if Rounded, it starts from zero and is added here.
template <bool Rounded, typename T, int Bands, int Groups, typename Add>
__device__ void accumulate(T (&sums)[Bands][Groups][4], Add addProducts) {
  if constexpr (Rounded) {
    T part[Bands][Groups][4] = {};
    addProducts(part);
#pragma unroll
    for (int band = 0; band < Bands; ++band)
#pragma unroll
      for (int i = 0; i < 4 * Groups; ++i)
        sums[band][i / 4][i % 4] += part[band][i / 4][i % 4];
  } else {
    addProducts(sums);
  }
}

} // namespace autochunk::rt::cuda

#endif // AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_TENSORCORES_CUH
