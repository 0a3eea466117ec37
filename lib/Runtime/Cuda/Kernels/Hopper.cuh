//===- Hopper.cuh - The asynchronous instructions of sm_90a ---------------===//
//
// Addresses here are 32-bit offsets in shared memory.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_HOPPER_CUH
#define AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_HOPPER_CUH

#include "TensorCores.cuh"

#include <cuda.h>

namespace autochunk::rt::cuda {

/// The same place in the shared memory of another block of the cluster.
__device__ inline uint32_t inBlock(uint32_t address, uint32_t rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

__device__ inline void syncCluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

/// An mbarrier. A phase ends once all its arrivals, and all the bytes that they
/// announced, have come.
class Barrier {
public:
  __device__ uint32_t address() const { return sharedAddress(&state); }

  __device__ void initialize(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                 "fence.mbarrier_init.release.cluster;" ::"r"(address()),
                 "r"(arrivals)
                 : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address())
                 : "memory");
  }

  /// Arrives at this barrier's twin in another block.
  __device__ void arriveIn(uint32_t rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(
                     inBlock(address(), rank))
                 : "memory");
  }

  __device__ void arriveExpecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(
                     address()),
                 "r"(bytes)
                 : "memory");
  }

  /// Waits for the end of a phase, counted from 0. Phase -1 has always ended.
  __device__ void await(int phase) {
    asm volatile(
        "{ .reg .pred done;\n"
        "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra retry; }" ::"r"(address()),
        "r"(phase & 1)
        : "memory");
  }

private:
  uint64_t state;
};

/// Starts to copy a box of a 4-D tensor, whose bytes count towards `barrier`.
__device__ inline void copyBox(uint32_t to, const CUtensorMap &tensor, int4 at,
                               Barrier &barrier) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::"
               "complete_tx::bytes [%0], [%1, {%2,%3,%4,%5}], [%6];" ::"r"(to),
               "l"(&tensor), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w),
               "r"(barrier.address())
               : "memory");
}

/// Starts to store four floats in another block, towards a barrier there.
__device__ inline void sendFloats(uint32_t to, const float (&x)[4],
                                  uint32_t barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4."
               "f32 [%0], {%1,%2,%3,%4}, [%5];" ::"r"(to),
               "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]), "r"(barrier)
               : "memory");
}

/// An operand of a warpgroup's product in shared memory, within rows of 128
/// bytes that are swizzled as copyBox leaves them.
struct SwizzledMatrix {
  uint64_t descriptor;

  __device__ explicit SwizzledMatrix(uint32_t address) {
    constexpr uint64_t kEightRows = 1024 >> 4, kSwizzle128 = 1;
    descriptor = (address & 0x3ffff) >> 4 | kEightRows << 16 |
                 kEightRows << 32 | kSwizzle128 << 62;
  }

  __device__ SwizzledMatrix operator+(uint32_t bytes) const {
    SwizzledMatrix moved = *this;
    moved.descriptor += bytes >> 4;
    return moved;
  }
};

/// Products run between these two calls' fence and commit as one batch.
__device__ inline void beginProducts() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
__device__ inline void commitProducts() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits until only the Pending latest batches still run. The compiler may not
/// move a use of `results` before this.
template <int Pending, int Groups>
__device__ void awaitProducts(float (&results)[Groups][4]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
#pragma unroll
  for (int i = 0; i < 4 * Groups; ++i)
    asm volatile("" : "+f"(results[i / 4][i % 4])::"memory");
}

#define AUTOCHUNK_GROUP(G)                                                     \
  "+f"(sums[G][0]), "+f"(sums[G][1]), "+f"(sums[G][2]), "+f"(sums[G][3])
#define AUTOCHUNK_WGMMA_OF(TYPE, REST, ...)                                    \
  asm volatile(                                                                \
      "wgmma.mma_async.sync.aligned.m64n64k16.f32." TYPE "." TYPE              \
      " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,"           \
      "%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}," REST ";" \
      : AUTOCHUNK_GROUP(0), AUTOCHUNK_GROUP(1), AUTOCHUNK_GROUP(2),            \
        AUTOCHUNK_GROUP(3), AUTOCHUNK_GROUP(4), AUTOCHUNK_GROUP(5),            \
        AUTOCHUNK_GROUP(6), AUTOCHUNK_GROUP(7)                                 \
      : __VA_ARGS__)
#define AUTOCHUNK_WGMMA(...)                                                   \
  if constexpr (std::is_same_v<T, __half>)                                     \
    AUTOCHUNK_WGMMA_OF("f16", __VA_ARGS__);                                    \
  else                                                                         \
    AUTOCHUNK_WGMMA_OF("bf16", __VA_ARGS__)

/// Starts sums[64 x 64] = a[64 x 16] * b[64 x 16]' (+ sums), across four warps.
template <typename T, bool Accumulate>
__device__ void startProduct(float (*sums)[4], SwizzledMatrix a,
                             SwizzledMatrix b) {
  AUTOCHUNK_WGMMA("%32, %33, %34, 1, 1, 0, 0", "l"(a.descriptor),
                  "l"(b.descriptor), "n"(int(Accumulate)));
}

/// Starts sums[64 x 64] += a[64 x 16] * b[16 x 64], with `a` in registers.
template <typename T>
__device__ void startProduct(float (*sums)[4], const uint32_t (&a)[4],
                             SwizzledMatrix b) {
  AUTOCHUNK_WGMMA("{%32,%33,%34,%35}, %36, 1, 1, 1, 1", "r"(a[0]), "r"(a[1]),
                  "r"(a[2]), "r"(a[3]), "l"(b.descriptor));
}

#undef AUTOCHUNK_WGMMA
#undef AUTOCHUNK_WGMMA_OF
#undef AUTOCHUNK_GROUP

} // namespace autochunk::rt::cuda

#endif // AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_HOPPER_CUH
