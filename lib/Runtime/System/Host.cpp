//===- Host.cpp - Facts about this machine --------------------------------===//

#include "Host.h"

#include "Error.h"

#include <fstream>
#include <optional>
#include <sys/mman.h>

namespace autochunk::rt {

const std::map<std::string, bool> &getCpuFeatures() {
  // The builtin takes nothing but a literal.
#define HAS(name) {name, __builtin_cpu_supports(name) != 0}
  // clang-format off
  static const std::map<std::string, bool> features = {
#ifdef __x86_64__
      HAS("sse3"), HAS("ssse3"), HAS("sse4.1"), HAS("sse4.2"), HAS("sse4a"),
      HAS("popcnt"), HAS("lzcnt"), HAS("movbe"), HAS("bmi"), HAS("bmi2"),
      HAS("avx"), HAS("avx2"), HAS("fma"), HAS("f16c"), HAS("gfni"),
      HAS("avxvnni"), HAS("avx512f"), HAS("avx512vl"), HAS("avx512bw"),
      HAS("avx512dq"), HAS("avx512cd"), HAS("avx512vbmi"), HAS("avx512vbmi2"),
      HAS("avx512vnni"), HAS("avx512bitalg"), HAS("avx512vpopcntdq"),
      HAS("avx512bf16"), HAS("avx512fp16"),
#endif
  };
  // clang-format on
#undef HAS
  return features;
}

/// What follows `key` on the first line of `file` that starts with it.
static std::string readField(const std::string &file, std::string_view key) {
  std::ifstream stream(file);
  for (std::string line; std::getline(stream, line);)
    if (line.starts_with(key))
      return line.erase(0, line.find_first_not_of(" \t:", key.size()));
  return {};
}

static std::optional<int64_t> readNumber(const std::string &file,
                                         std::string_view key = "") {
  int64_t number = 0;
  if (std::istringstream(readField(file, key)) >> number)
    return number;
  return std::nullopt;
}

static int64_t readKibibytes(const std::string &file, std::string_view key) {
  if (auto number = readNumber(file, key))
    return *number * 1024;
  throw Error(AUTOCHUNK_UNAVAILABLE, "cannot read ", key, " from ", file);
}

std::string getCpuName() {
  std::string name = readField("/proc/cpuinfo", "model name");
  return name.empty() ? "CPU" : name;
}

std::string_view getSetting(const char *name) {
  const char *value = std::getenv(name);
  return value ? value : "";
}

int64_t getHostFreeBytes() {
  int64_t bytes = readKibibytes("/proc/meminfo", "MemAvailable");
  // Control groups of version 2, then 1. Cached files can be evicted, so only
  // anonymous memory counts as used.
  auto limitBy = [&](const std::string &group, const char *limitFile,
                     const char *usedKey) {
    if (auto limit = readNumber(group + limitFile))
      bytes = std::min(
          bytes,
          *limit - readNumber(group + "/memory.stat", usedKey).value_or(0));
  };
  const std::string root = "/sys/fs/cgroup";
  limitBy(root, "/memory.max", "anon ");
  limitBy(root + readField("/proc/self/cgroup", "0::"), "/memory.max", "anon ");
  limitBy(root + "/memory", "/memory.limit_in_bytes", "total_rss ");
  return std::max<int64_t>(bytes, 0);
}

int64_t getResidentBytes() {
  return readKibibytes("/proc/self/status", "VmRSS");
}

HostPages::HostPages(int64_t bytes, std::string_view purpose) : bytes(bytes) {
  int64_t free = getHostFreeBytes();
  void *pages = bytes > free ? MAP_FAILED
                             : mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                                    MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED)
    throw Error(AUTOCHUNK_OUT_OF_MEMORY, "cannot allocate ", bytes,
                " bytes for ", purpose, ": the host has ", free,
                " free. Compile with a lower limit on host memory");
  madvise(pages, bytes, MADV_HUGEPAGE);
  memory = static_cast<char *>(pages);
}

HostPages::~HostPages() { munmap(memory, bytes); }

} // namespace autochunk::rt
