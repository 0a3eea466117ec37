//===- Host.h - Facts about this machine ----------------------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_SYSTEM_HOST_H
#define AUTOCHUNK_LIB_RUNTIME_SYSTEM_HOST_H

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

namespace autochunk::rt {

/// The optional instruction sets that compilers use unasked, by the names of
/// `-m` options, and whether this processor has each.
const std::map<std::string, bool> &getCpuFeatures();

std::string getCpuName();

/// The value of an environment variable; empty if it is not set.
std::string_view getSetting(const char *name);

/// The memory that this process can still take without swapping, within the
/// limit of its container.
int64_t getHostFreeBytes();

/// The memory that this process has in use.
int64_t getResidentBytes();

/// Whole pages of memory, huge ones where the system has them.
class HostPages {
public:
  /// Throws AUTOCHUNK_OUT_OF_MEMORY, and names the `purpose`, if that much is
  /// not free. The system would grant it, and kill the process later.
  HostPages(int64_t bytes, std::string_view purpose);
  HostPages(const HostPages &) = delete;
  ~HostPages();

  char *get() const { return memory; }

private:
  char *memory;
  int64_t bytes;
};

} // namespace autochunk::rt

#endif // AUTOCHUNK_LIB_RUNTIME_SYSTEM_HOST_H
