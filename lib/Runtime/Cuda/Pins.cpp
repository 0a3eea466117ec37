//===- Pins.cpp - Host memory that a GPU can copy by itself ---------------===//

#include "Pins.h"

#include "Driver.h"

#include <cuda.h>

#include <map>

namespace autochunk::rt::cuda {

std::optional<Mapping> findMapping(const char *address) {
  // The runtime's own query does not give the range.
  static auto *query = [] {
    void *entry = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuPointerGetAttributes", &entry,
                                           /*cudaVersion=*/12000,
                                           cudaEnableDefault),
          "query the driver");
    return reinterpret_cast<decltype(&cuPointerGetAttributes)>(entry);
  }();
  CUpointer_attribute attributes[] = {CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
                                      CU_POINTER_ATTRIBUTE_RANGE_SIZE,
                                      CU_POINTER_ATTRIBUTE_DEVICE_POINTER};
  uint64_t start = 0, size = 0, alias = 0;
  void *values[] = {&start, &size, &alias};
  auto pointer = reinterpret_cast<CUdeviceptr>(address);
  if (query(std::size(attributes), attributes, values, pointer) != CUDA_SUCCESS)
    return std::nullopt;
  // On some systems the device knows registered memory by another address.
  uint64_t offset = std::min<uint64_t>(pointer - start, alias - start);
  if (offset >= size)
    return std::nullopt;
  const char *begin = address - offset;
  return Mapping{begin, begin + size};
}

bool isPinned(const char *begin, int64_t bytes) {
  for (const char *end = begin + bytes; begin < end;) {
    std::optional<Mapping> mapping = findMapping(begin);
    if (!mapping)
      return false;
    begin = mapping->end;
  }
  return true;
}

/// Memory that cannot be written is refused. With cudaHostRegisterReadOnly, the
/// driver may never return from a large private mapping of a file.
static void registerRange(const char *begin, const char *end) {
  cudaError_t status = cudaHostRegister(const_cast<char *>(begin), end - begin,
                                        cudaHostRegisterPortable);
  if (status == cudaSuccess)
    return;
  cudaGetLastError();
  throw Error(AUTOCHUNK_UNAVAILABLE, "cannot pin ", end - begin,
              " bytes of host memory: ", cudaGetErrorString(status));
}

namespace {

/// The ranges that we have registered, which are disjoint.
struct Registry {
  static Registry &get() {
    // Never destroyed, as memory may be unpinned while the process exits.
    static auto &registry = *new Registry;
    return registry;
  }

  struct Range {
    const char *begin;
    int64_t holders = 0;
  };
  /// By their ends.
  using Ranges = std::map<const char *, Range>;

  std::mutex mutex;
  Ranges ranges;
};

/// A share in each of some ranges.
class Holder {
public:
  Holder() = default;
  Holder(const Holder &) = delete;
  ~Holder() {
    std::scoped_lock lock(registry.mutex);
    for (auto range : held) {
      if (--range->second.holders > 0)
        continue;
      if (cudaHostUnregister(const_cast<char *>(range->second.begin)))
        cudaGetLastError();
      registry.ranges.erase(range);
    }
  }

  void cover(const char *next, const char *end) {
    std::scoped_lock lock(registry.mutex);
    while (next < end) {
      auto ours = registry.ranges.upper_bound(next);
      const char *stop = ours == registry.ranges.end()
                             ? end
                             : std::min(end, ours->second.begin);
      if (stop <= next) {
        ++ours->second.holders;
        held.push_back(ours);
        next = ours->first;
      } else if (std::optional<Mapping> theirs = findMapping(next)) {
        next = theirs->end;
      } else {
        while (std::optional<Mapping> last = findMapping(stop - 1))
          stop = last->begin;
        registerRange(next, stop);
        registry.ranges[stop] = {next};
      }
    }
  }

private:
  Registry &registry = Registry::get();
  std::vector<Registry::Ranges::iterator> held;
};

} // namespace

Pin pin(const char *begin, int64_t bytes) {
  checkPinningIsAllowed();
  auto holder = std::make_shared<Holder>();
  holder->cover(begin, begin + bytes);
  return holder;
}

} // namespace autochunk::rt::cuda
