//===- Libraries.cpp - The shared libraries that the core opens -----------===//

#include "Libraries.h"

#include "Runtime/Model/Manifest.h"
#include "Runtime/System/Files.h"

#include <dlfcn.h>
#include <map>
#include <mutex>

namespace autochunk::rt {

static const char *getInstallAdvice(Device device) {
  if (device == Device::Cpu)
    return "The CPU target needs oneDNN and OpenMP; on Debian, `apt install "
           "libdnnl2 libgomp1`";
  return "The CUDA target needs the NVIDIA driver, cuBLAS 13 and cuDNN 9. "
         "A PyTorch for CUDA 13 brings both libraries, and one for CUDA 12 "
         "does "
         "not. Without PyTorch, `pip install nvidia-cublas "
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

} // namespace autochunk::rt
