//===- Libraries.cpp - The shared libraries that the core opens -----------===//

#include "Libraries.h"

#include <atomic>
#include <dlfcn.h>
#include <map>
#include <mutex>
#include <sys/mman.h>

namespace autochunk::rt {

static const char *getInstallAdvice(Device device) {
  if (device == Device::Cpu)
    return "The CPU target needs oneDNN and OpenMP; on Debian, `apt install "
           "libdnnl2 libgomp1`";
  return "The CUDA target needs the NVIDIA driver, cuBLAS 13 and cuDNN 9. "
         "Install the CUDA toolkit and cuDNN, or `pip install nvidia-cublas "
         "nvidia-cudnn-cu13` and add their lib folders to LD_LIBRARY_PATH";
}

CaptureGate &getCaptureGate() {
  // Never destroyed, as a model may be in use while the process exits.
  static auto &gate = *new CaptureGate;
  return gate;
}

static Backend *createBackend(Device device, int index) {
  Path path = getInstallPrefix() / "lib" /
              ("libautochunk_" + std::string(spell(device)) + ".so");
  if (!std::filesystem::exists(path))
    throw Error(AUTOCHUNK_UNAVAILABLE, "this build of AutoChunk has no ",
                spell(device), " backend (", path.string(), ")",
                device == Device::Cuda
                    ? ". Install the CUDA toolkit and cuDNN 9, and build again"
                    : "");
  void *library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void *create = library ? dlsym(library, "autochunkCreateBackend") : nullptr;
  if (!create)
    throw Error(AUTOCHUNK_UNAVAILABLE, dlerror(), ". ",
                getInstallAdvice(device));
  return reinterpret_cast<decltype(&autochunkCreateBackend)>(create)(
      index, getCaptureGate());
}

Backend &getBackend(Device device, int index) {
  // Never destroyed: a model may be closed after static destructors have run.
  static auto &backends = *new std::map<std::pair<Device, int>, Backend *>;
  static std::mutex mutex;
  std::scoped_lock lock(mutex);
  Backend *&backend = backends[{device, index}];
  if (!backend)
    backend = createBackend(device, index);
  return *backend;
}

/// Spells `path` as this process has not done before. The dynamic loader knows
/// a library by its name, so a model would otherwise get the code of an earlier
/// one that is still loaded.
static std::string makeUniqueAlias(const Path &path) {
  static std::atomic<uint64_t> uses;
  std::string alias = std::filesystem::absolute(path).parent_path() / "";
  for (uint64_t bits = ++uses; bits != 0; bits >>= 1)
    alias += bits & 1 ? "./" : ".//";
  return alias + path.filename().string();
}

void ProgramLibrary::Close::operator()(void *library) const {
  dlclose(library);
}

ProgramLibrary::ProgramLibrary(const Path &path, const Fingerprint &expected) {
  // The loader maps a copy, since the file may be changed while it is in use.
  Descriptor memory(memfd_create(path.filename().c_str(), MFD_CLOEXEC), path);
  Path copy = "/proc/self/fd/" + std::to_string(memory.get());
  if (!writeAll(memory.get(), MappedFile(path).getBytes()))
    throwSystemError("load", path);
  if (Fingerprint::of(MappedFile(copy).getBytes()) != expected)
    throw Error(AUTOCHUNK_INVALID_FILE, path.string(),
                " is truncated, or does not belong with its manifest");
  handle.reset(dlopen(makeUniqueAlias(copy).c_str(), RTLD_NOW | RTLD_LOCAL));
  if (!handle)
    throw Error(AUTOCHUNK_INCOMPATIBLE, "cannot load ", path.string(), ": ",
                dlerror());
  program =
      reinterpret_cast<Program *>(dlsym(handle.get(), "autochunk_program"));
  if (!program)
    throw Error(AUTOCHUNK_INVALID_FILE, path.string(),
                " does not export autochunk_program");
}

} // namespace autochunk::rt
