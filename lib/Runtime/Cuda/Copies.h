//===- Copies.h - Copies between slices of host memory and packed bytes ---===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CUDA_COPIES_H
#define AUTOCHUNK_LIB_RUNTIME_CUDA_COPIES_H

#include "Driver.h"
#include "Runtime/Backend/Slices.h"

namespace autochunk::rt::cuda {

enum class Direction : uint8_t { Up, Down };

/// The two sides of a transfer. Only its target is written.
struct Sides {
  Direction direction;
  char *host, *packed;
  Rows rows;
};

/// Has the copy engines do it, in as few commands as their limits and the
/// host's mappings allow. `packed` is on the device.
void enqueueCopy(const Sides &copy, cudaStream_t stream);

/// Has the host's threads do the part from byte `begin` up to `end`, which
/// `packed`, on the host, holds alone.
void copyOnHost(const Sides &copy, int64_t begin, int64_t end);

} // namespace autochunk::rt::cuda

#endif // AUTOCHUNK_LIB_RUNTIME_CUDA_COPIES_H
