//===- HostMemory.cpp - The host memory of one program's calls ------------===//

#include "HostMemory.h"

#include "Pins.h"
#include "Runtime/System/Workers.h"

#include <sys/mman.h>

namespace autochunk::rt::cuda {

bool HostMemory::isUsed() const {
  return needs.arenaBytes > 0 || !needs.inputs.empty() ||
         !needs.weights.empty() || !needs.outputs.empty();
}

/// Most of what cudaHostAlloc costs is for one thread to clear small pages.
void HostMemory::allocateArena() {
  Stopwatch stopwatch("allocating the host arena");
  constexpr int64_t kPage = 4096;
  char *memory = arena.emplace(needs.arenaBytes, "the host arena").get();
  // A child process would be given a copy of every pinned page.
  madvise(memory, needs.arenaBytes, MADV_DONTFORK);
  shareWork(needs.arenaBytes, 32 * kMiB, [&](int64_t begin, int64_t end) {
    for (; begin < end; begin += kPage)
      memory[begin] = 0;
  });
  try {
    arenaPin = pin(memory, needs.arenaBytes);
    refusal.clear();
  } catch (const Error &error) {
    refusal = error.what();
  }
}

void HostMemory::prepare(Arguments &arguments) {
  hasPageable = false;
  auto add = [&](const void *memory, int64_t bytes) {
    // One pass of a training step leaves out some tensors.
    hasPageable =
        hasPageable ||
        (memory && !cuda::isPinned(static_cast<const char *>(memory), bytes));
  };
  for (auto [number, bytes] : needs.inputs)
    add(arguments.inputs[number], bytes);
  for (auto [number, bytes] : needs.weights)
    add(arguments.weights[number], bytes);
  for (auto [number, bytes] : needs.outputs)
    add(arguments.outputs[number], bytes);
  if (needs.arenaBytes > 0) {
    if (!arena)
      allocateArena();
    add(arguments.hostArena = arena->get(), needs.arenaBytes);
  }

  // With less, the driver's own staging is as fast.
  constexpr int64_t kLeastStaging = 64 << 10;
  if (hasPageable && !staging && needs.stagingBytes >= kLeastStaging) {
    void *memory = nullptr;
    if (cudaMallocHost(&memory, needs.stagingBytes) == cudaSuccess)
      staging.reset(memory);
    else
      cudaGetLastError();
  }
}

std::shared_ptr<void> HostMemory::takeTurn(cudaStream_t stream) {
  if (!arena && !hasPageable)
    return nullptr;
  if (!endOfTurn)
    endOfTurn = createMarker();
  // A caller's graph takes its turn each time that it runs.
  bool isExternal = isCapturing(stream);
  check(cudaStreamWaitEvent(stream, endOfTurn.get(),
                            isExternal ? cudaEventWaitExternal : 0),
        "wait for the host arena");
  return {endOfTurn.get(), [=](cudaEvent_t end) {
            cudaEventRecordWithFlags(end, stream,
                                     isExternal ? cudaEventRecordExternal : 0);
          }};
}

Staging HostMemory::getStaging() const {
  std::span all(static_cast<char *>(staging.get()),
                staging ? needs.stagingBytes : 0);
  bool downloads = needs.arenaBytes > 0 || !needs.outputs.empty();
  size_t split = downloads ? all.size() / 8192 * 4096 : all.size();
  return {all.first(split), all.subspan(split)};
}

void HostMemory::release() {
  arenaPin.reset();
  arena.reset();
  staging.reset();
}

} // namespace autochunk::rt::cuda
