//===- TensorCores.cuh - Warp-level matrix products, sm_80 and later ------===//
//
// A product is sums[16 x 8] += a[16 x depth] * b[depth x 8], where the depth is
// 32 bytes of elements. With row = lane / 4 and column = lane % 4 * 2, a lane's
// four sums are those at (row, column), (row, column + 1), and the same 8 rows
// down. Counted in bytes, operands have one layout for every element type.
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

/// Waits for this thread's copies.
__device__ inline void awaitCopies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

/// Loads four matrices of 8 rows of 16 bytes. Each lane names one row.
__device__ inline void loadMatrices(uint32_t (&r)[4], const void *row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(sharedAddress(row))
               : "memory");
}

__device__ inline void loadTransposed(uint32_t (&r)[4], const void *row) {
  asm volatile(
      "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
      : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
      : "r"(sharedAddress(row))
      : "memory");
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

template <typename T>
__device__ uint32_t packHalves(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, __half>)
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

#define AUTOCHUNK_MMA(SHAPE, TYPE)                                             \
  asm("mma.sync.aligned." SHAPE ".row.col.f32." TYPE "." TYPE ".f32 "          \
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                  \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])             \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

/// One product, in TF32 if T is float.
template <typename T>
__device__ void multiplyAdd(float (&sums)[4], const uint32_t (&a)[4],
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
  auto low = [&](uint32_t x) {
    return __float_as_uint(__uint_as_float(x) - __uint_as_float(high(x)));
  };
  uint32_t aHigh[4] = {high(a[0]), high(a[1]), high(a[2]), high(a[3])};
  uint32_t aLow[4] = {low(a[0]), low(a[1]), low(a[2]), low(a[3])};
  multiplyAdd<float>(sums, aLow, high(b0), high(b1));
  multiplyAdd<float>(sums, aHigh, low(b0), low(b1));
  multiplyAdd<float>(sums, aHigh, high(b0), high(b1));
}

} // namespace autochunk::rt::cuda

#endif // AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_TENSORCORES_CUH
