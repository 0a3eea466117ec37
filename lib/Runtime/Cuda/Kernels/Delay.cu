//===- Delay.cu - A kernel that only takes time ---------------------------===//

#include "Kernels.h"

#include <cuda/ptx>

namespace autochunk::rt::cuda {

static __global__ void delay(uint64_t nanoseconds) {
  uint64_t start = ::cuda::ptx::get_sreg_globaltimer();
  while (::cuda::ptx::get_sreg_globaltimer() - start < nanoseconds)
    ;
}

cudaError_t launchDelay(int microseconds, cudaStream_t stream) {
  delay<<<1, 1, 0, stream>>>(microseconds * uint64_t{1000});
  return cudaGetLastError();
}

} // namespace autochunk::rt::cuda
