//===- SharedLibrary.cpp - Native code, loaded from memory ----------------===//

#include "SharedLibrary.h"

#include "Files.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/stat.h>

namespace autochunk::rt {

/// The dynamic loader knows a library by its name, and descriptors are used
/// again. So the name also spells the file's inode, which lasts while it is
/// mapped.
static std::string getUniqueName(const Descriptor &file) {
  struct stat status = {};
  fstat(file.get(), &status);
  std::string name = "/proc/self/fd/";
  for (uint64_t bits = status.st_ino; bits != 0; bits >>= 1)
    name += bits & 1 ? "./" : ".//";
  return name + std::to_string(file.get());
}

SharedLibrary::SharedLibrary(std::string_view bytes) {
  const Path kName = "a copy of the code";
  Descriptor memory(memfd_create("autochunk", MFD_CLOEXEC), kName);
  if (!writeAll(memory.get(), bytes))
    throwSystemError("write", kName);
  handle = dlopen(getUniqueName(memory).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!handle)
    throw Error(AUTOCHUNK_INCOMPATIBLE, "cannot load the code: ", dlerror());
}

SharedLibrary::~SharedLibrary() { dlclose(handle); }

void *SharedLibrary::find(const std::string &symbol) const {
  void *address = dlsym(handle, symbol.c_str());
  if (!address)
    throw Error(AUTOCHUNK_INVALID_FILE, "the code does not export ", symbol);
  return address;
}

} // namespace autochunk::rt
