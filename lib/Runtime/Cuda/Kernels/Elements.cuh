//===- Elements.cuh - Element types on the device -------------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_ELEMENTS_CUH
#define AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_ELEMENTS_CUH

#include "Kernels.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

namespace autochunk::rt::cuda {

template <typename T>
constexpr bool kIsHalf =
    std::is_same_v<T, __half> || std::is_same_v<T, __nv_bfloat16>;

/// The type in which to compute on a T.
template <typename T>
using Wide = std::conditional_t<kIsHalf<T>, float, T>;

/// Adjacent elements that move in as few accesses as can be.
template <typename T, int Size>
struct alignas(Size * sizeof(T) < 16 ? Size * sizeof(T) : 16) Vector {
  T at[Size];
};

/// Stores in one access what the compiler might store by the element.
template <typename T, int Size>
__device__ void storeVector(T *to, const Vector<T, Size> &vector) {
  if constexpr (sizeof(vector) == kVectorBytes) {
    uint4 bits;
    memcpy(&bits, &vector, sizeof(bits));
    asm volatile("st.v4.b32 [%0], {%1,%2,%3,%4};" ::"l"(to), "r"(bits.x),
                 "r"(bits.y), "r"(bits.z), "r"(bits.w)
                 : "memory");
  } else {
    *reinterpret_cast<Vector<T, Size> *>(to) = vector;
  }
}

/// The shared memory that a block may have on every GPU, as sm_86, sm_89 and
/// sm_120 have no more, and on sm_90.
constexpr int kPortableSharedBytes = 99 << 10, kHopperSharedBytes = 227 << 10;

/// Lets a kernel have more than 48 KiB. A failure is left for cudaGetLastError.
template <int Bytes, int Most = kPortableSharedBytes, typename Kernel>
bool allowSharedBytes(Kernel kernel) {
  static_assert(Bytes <= Most, "some GPUs cannot launch this kernel");
  return cudaFuncSetAttribute(kernel,
                              cudaFuncAttributeMaxDynamicSharedMemorySize,
                              Bytes) == cudaSuccess;
}

/// Those of the current device.
inline unsigned countMultiprocessors() {
  int device = 0, count = 1;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device);
  return count;
}

/// Calls `launch` with a value of the float type that `type` names, and returns
/// the status of its launches.
template <typename Launch>
cudaError_t launchForFloat(DType type, Launch launch) {
  switch (type) {
  case DType::F16:
    launch(__half());
    break;
  case DType::BF16:
    launch(__nv_bfloat16());
    break;
  case DType::F32:
    launch(float());
    break;
  case DType::F64:
    launch(double());
    break;
  default:
    return cudaErrorInvalidValue;
  }
  return cudaGetLastError();
}

/// Likewise for any type.
template <typename Launch>
cudaError_t launchForType(DType type, Launch launch) {
  using Half = __half;
  using BFloat16 = __nv_bfloat16;
  auto with = [&](auto value) { return launch(value), cudaGetLastError(); };
  switch (type) {
#define AUTOCHUNK_ELEMENT_TYPE(Id, ID, KIND, bytes, Class, Cpp, ...)           \
  case DType::Id:                                                              \
    return with(Cpp());
#include "autochunk/Runtime/ElementTypes.def"
  }
  return cudaErrorInvalidValue;
}

constexpr int kBlockThreads = 256;

/// The blocks of kBlockThreads that give each of `count` items a thread.
inline unsigned blocksFor(int64_t count) {
  return static_cast<unsigned>(ceilDiv(count, kBlockThreads));
}

__device__ inline int64_t globalThread() {
  return int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
}

/// The sum of `value` over the lanes that are a multiple of `first` apart,
/// among each `end` neighbours. Both are powers of two.
template <typename Real>
__device__ Real sumLanes(Real value, int first, int end) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2)
    if (distance >= first && distance < end)
      value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

/// Removes the fastest coordinate from a flat index, and returns it.
__device__ inline int64_t peel(int64_t &index, int64_t size) {
  int64_t coordinate = index % size;
  index /= size;
  return coordinate;
}

} // namespace autochunk::rt::cuda

#endif // AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_ELEMENTS_CUH
