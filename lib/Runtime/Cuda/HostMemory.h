//===- HostMemory.h - The host memory of one program's calls --------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CUDA_HOSTMEMORY_H
#define AUTOCHUNK_LIB_RUNTIME_CUDA_HOSTMEMORY_H

#include "Driver.h"
#include "Runtime/Backend/Backend.h"

#include <optional>

namespace autochunk::rt::cuda {

/// Pinned memory through which pageable memory is copied, each way. Where it is
/// empty, that is left to the driver.
struct Staging {
  std::span<char> up, down;
};

/// The host arena and the staging memory, each allocated by the first call that
/// needs it. Not thread-safe.
class HostMemory {
public:
  explicit HostMemory(HostNeeds needs) : needs(std::move(needs)) {}

  /// Whether the program can have transfers.
  bool isUsed() const;

  /// Sets `arguments.hostArena`, and allocates what the call needs.
  void prepare(Arguments &arguments);
  /// Whether all the host memory of that call is pinned.
  bool isPinned() const { return !hasPageable; }

  /// If the call needs what is here, has `stream` wait for the last that did.
  /// Its own turn ends where the stream has got to when the result is
  /// destroyed.
  std::shared_ptr<void> takeTurn(cudaStream_t stream);

  Staging getStaging() const;
  const std::string &getPinningRefusal() const { return refusal; }

  /// No call may be in flight.
  void release();

private:
  void allocateArena();

  HostNeeds needs;
  std::optional<HostPages> arena;
  Pin arenaPin;
  std::string refusal;
  bool hasPageable = false;
  Owned<void *, cudaFreeHost> staging;
  Event endOfTurn;
};

} // namespace autochunk::rt::cuda

#endif // AUTOCHUNK_LIB_RUNTIME_CUDA_HOSTMEMORY_H
