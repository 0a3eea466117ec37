//===- Moments.cuh - The count, mean and spread of some numbers -----------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_MOMENTS_CUH
#define AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_MOMENTS_CUH

#include "Elements.cuh"

namespace autochunk::rt::cuda {

struct Moments {
  /// Some more numbers, by their distances from the mean so far. If there is
  /// none yet, `mean` is first set to one of them.
  struct Batch {
    __device__ void add(float distance) {
      sum += distance;
      squares = fmaf(distance, distance, squares);
    }
    float sum = 0, squares = 0;
  };

  __device__ void add(Batch batch, float size) {
    count += size;
    float shift = __fdividef(batch.sum, count),
          spread = batch.squares - shift * batch.sum;
    mean += shift;
    squares += spread < 0 ? 0 : spread;
  }

  __device__ void merge(Moments other) {
    float total = count + other.count, distance = other.mean - mean,
          share = __fdividef(other.count, fmaxf(total, 1));
    squares += other.squares + distance * count * share * distance;
    mean += distance * share;
    count = total;
  }

  __device__ static Moments read(const float *from, int64_t pitch) {
    return {from[0], from[pitch], from[2 * pitch]};
  }
  __device__ void write(float *to, int64_t pitch) const {
    to[0] = count, to[pitch] = mean, to[2 * pitch] = squares;
  }

  float count, mean, squares;
};

} // namespace autochunk::rt::cuda

#endif // AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_MOMENTS_CUH
