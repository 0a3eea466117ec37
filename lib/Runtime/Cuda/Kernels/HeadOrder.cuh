//===- HeadOrder.cuh - The order of attention's blocks --------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_HEADORDER_CUH
#define AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_HEADORDER_CUH

#include "Elements.cuh"

namespace autochunk::rt::cuda {

/// Heads go in sections whose tokens fit the cache together. In each, every
/// head's first block comes before any second one, so if blocks get shorter, as
/// under a causal mask, the long ones start first.
class HeadOrder {
public:
  /// `heads` counts the whole batch, and each adds `bytes` to the cache.
  HeadOrder(int64_t heads, int64_t blocksPerHead, int64_t bytes)
      : heads(heads), blocksPerHead(blocksPerHead),
        section(std::min(ceilDiv(16 * kMiB, bytes), heads)) {}

  __host__ __device__ unsigned size() const { return heads * blocksPerHead; }

  struct Place {
    unsigned head, block;
  };
  __device__ Place operator[](unsigned index) const {
    unsigned first = index / (section * blocksPerHead) * section;
    unsigned count = min(section, heads - first);
    index -= first * blocksPerHead;
    return {first + index % count, index / count};
  }

  unsigned heads, blocksPerHead;

private:
  unsigned section;
};

} // namespace autochunk::rt::cuda

#endif // AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_HEADORDER_CUH
