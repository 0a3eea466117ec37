//===- Buffers.h - Memory for the tensors of calls ------------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_MODEL_BUFFERS_H
#define AUTOCHUNK_LIB_RUNTIME_MODEL_BUFFERS_H

#include "Manifest.h"
#include "Runtime/Backend/Backend.h"

namespace autochunk::rt {

/// One block of device memory, cut into aligned buffers.
class DeviceBuffers {
public:
  DeviceBuffers(Backend &backend, std::span<const int64_t> sizes);

  const std::vector<void *> &getPointers() const { return pointers; }
  int64_t getBytes() const { return bytes; }

private:
  struct Deallocate {
    void operator()(void *memory) const { backend->deallocate(memory); }
    Backend *backend;
  };
  std::unique_ptr<void, Deallocate> block;
  int64_t bytes = 0;
  std::vector<void *> pointers;
};

/// The tensors of some slots. Those on the device lie in one block. Those on
/// the host are borrowed, and are pinned in place if they can be.
class SlotBuffers {
public:
  SlotBuffers(Backend &backend, std::span<const TensorSlot> slots);

  /// Gives a slot its bytes, which must outlive this if it is on the host.
  void put(size_t slot, const void *data);

  /// Has what calls write to each slot end up in its tensor: at once for one on
  /// the host, and otherwise at `fetch`.
  void collectIn(std::span<HostTensor> tensors);
  void fetch();

  const std::vector<void *> &getPointers() const { return pointers; }
  const DeviceBuffers &getDeviceBuffers() const { return device; }
  /// Why some are not pinned; or empty.
  const std::string &getPinningRefusal() const { return refusal; }

private:
  Backend &backend;
  std::span<const TensorSlot> slots;
  DeviceBuffers device;
  std::vector<void *> pointers;
  std::vector<Pin> pins;
  std::span<HostTensor> results;
  std::string refusal;
};

/// Zeros, for each slot.
std::vector<HostTensor> allocateTensors(std::span<const TensorSlot> slots);

} // namespace autochunk::rt

#endif // AUTOCHUNK_LIB_RUNTIME_MODEL_BUFFERS_H
