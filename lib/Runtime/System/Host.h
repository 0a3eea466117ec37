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

} // namespace autochunk::rt

#endif // AUTOCHUNK_LIB_RUNTIME_SYSTEM_HOST_H
