//===- Buffers.cpp - Memory for the tensors of calls ----------------------===//

#include "Buffers.h"

namespace autochunk::rt {

static int64_t alignForOutput(int64_t bytes) {
  return (bytes + AUTOCHUNK_OUTPUT_ALIGNMENT - 1) &
         -int64_t{AUTOCHUNK_OUTPUT_ALIGNMENT};
}

DeviceBuffers::DeviceBuffers(Backend &backend, std::span<const int64_t> sizes)
    : block(nullptr, Deallocate{&backend}) {
  for (int64_t size : sizes) {
    if (size > INT64_MAX - AUTOCHUNK_OUTPUT_ALIGNMENT - bytes)
      throw Error(AUTOCHUNK_OUT_OF_MEMORY, "the tensors' total size overflows");
    bytes += alignForOutput(size);
  }
  if (bytes > 0)
    block.reset(backend.allocate(bytes));
  auto *next = static_cast<std::byte *>(block.get());
  for (int64_t size : sizes) {
    pointers.push_back(next);
    next += alignForOutput(size);
  }
}

static std::vector<int64_t> getDeviceSizes(std::span<const TensorSlot> slots) {
  std::vector<int64_t> sizes;
  for (const TensorSlot &slot : slots)
    sizes.push_back(slot.isOnHost ? 0 : slot.type.getBytes());
  return sizes;
}

SlotBuffers::SlotBuffers(Backend &backend, std::span<const TensorSlot> slots)
    : backend(backend), slots(slots), device(backend, getDeviceSizes(slots)),
      pointers(device.getPointers()) {}

void SlotBuffers::put(size_t slot, const void *data) {
  int64_t bytes = slots[slot].type.getBytes();
  if (bytes == 0)
    return;
  if (!slots[slot].isOnHost)
    return backend.upload(pointers[slot], data, bytes);
  pointers[slot] = const_cast<void *>(data);
  try {
    pins.push_back(backend.pin(data, bytes));
  } catch (const Error &error) {
    if (error.getStatus() != AUTOCHUNK_UNAVAILABLE)
      throw;
    refusal = error.what();
  }
}

void SlotBuffers::collectIn(std::span<HostTensor> tensors) {
  results = tensors;
  for (size_t i = 0; i < results.size(); ++i)
    if (slots[i].isOnHost)
      put(i, results[i].data.data());
}

void SlotBuffers::fetch() {
  for (size_t i = 0; i < results.size(); ++i)
    if (!slots[i].isOnHost && !results[i].data.empty())
      backend.download(results[i].data.data(), pointers[i],
                       slots[i].type.getBytes());
}

std::vector<HostTensor> allocateTensors(std::span<const TensorSlot> slots) {
  std::vector<HostTensor> tensors;
  for (const TensorSlot &slot : slots)
    tensors.emplace_back(slot.type);
  return tensors;
}

} // namespace autochunk::rt
