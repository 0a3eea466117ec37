//===- Nvrtc.cpp - Kernels for a GPU, compiled in this process ------------===//
//
// NVRTC is opened by name, so the compiler builds and runs where there is no
// CUDA. Kernels include no header of NVIDIA's.
//
//===----------------------------------------------------------------------===//

#include "Compilers.h"

#include "Runtime/Backend/Libraries.h"
#include "Runtime/System/Files.h"
#include "Runtime/System/Host.h"

#include <algorithm>
#include <charconv>
#include <dlfcn.h>
#include <link.h>

namespace autochunk {

using rt::Error;

/// The oldest GPU that the kernels support.
static constexpr int kOldestComputeCapability = 80;

static int parseComputeCapability(std::string_view arch) {
  int capability = 0;
  if (!arch.starts_with("sm_") ||
      std::from_chars(arch.begin() + 3, arch.end(), capability).ptr !=
          arch.end())
    throw Error(AUTOCHUNK_INVALID_ARGUMENT, "'", arch,
                "' is not a GPU architecture, such as sm_90");
  return capability;
}

static int findComputeCapability(int deviceIndex) {
  try {
    return rt::getBackend(rt::Device::Cuda, deviceIndex)
        .getInfo()
        .computeCapability;
  } catch (const Error &error) {
    if (error.getStatus() != AUTOCHUNK_UNAVAILABLE || deviceIndex != 0)
      throw;
    return kOldestComputeCapability;
  }
}

/// Tries the loader's own path, NVIDIA's wheel beside ours, and a toolkit.
static void *openLibrary() {
  const rt::Path kName = "libnvrtc.so.13";
  std::vector<rt::Path> folders = {
      "", rt::getInstallPrefix() / "../../nvidia/cu13/lib",
      "/usr/local/cuda/lib64"};
  if (rt::Path home = rt::getSetting("CUDA_HOME"); !home.empty())
    folders.insert(folders.end() - 1, home / "lib64");
  for (const rt::Path &folder : folders)
    if (void *library = dlopen((folder / kName).c_str(), RTLD_NOW | RTLD_LOCAL))
      return library;
  throw Error(AUTOCHUNK_UNAVAILABLE, "cannot find ", kName.string(),
              ". Install the CUDA toolkit, version 13, or `pip install "
              "nvidia-cuda-nvrtc` and add its lib folder to LD_LIBRARY_PATH");
}

namespace {

/// The part of nvrtc.h that we use. Each function returns 0 on success.
class Library {
public:
  using Program = struct Opaque *;

  Library() {
    // NVRTC opens its builtins by name, and does not look beside itself.
    get<int(int *, int *)>("nvrtcVersion")(&major, &minor);
    link_map *loaded = nullptr;
    dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void *>(&loaded));
    std::string name = "libnvrtc-builtins.so." + std::to_string(major) + '.' +
                       std::to_string(minor);
    dlopen(rt::Path(loaded->l_name).replace_filename(name).c_str(),
           RTLD_NOW | RTLD_LOCAL);
  }

  template <typename Function>
  Function *get(const std::string &name) const {
    void *function = dlsym(handle, name.c_str());
    if (!function)
      throw Error(AUTOCHUNK_UNAVAILABLE, "NVRTC lacks ", name);
    return reinterpret_cast<Function *>(function);
  }

  void checkSupports(int capability) const {
    int count = 0;
    get<int(int *)>("nvrtcGetNumSupportedArchs")(&count);
    std::vector<int> supported(count);
    get<int(int *)>("nvrtcGetSupportedArchs")(supported.data());
    if (std::ranges::count(supported, capability) == 0)
      throw Error(AUTOCHUNK_INCOMPATIBLE, "NVRTC ", major, '.', minor,
                  " does not know sm_", capability,
                  ". If that is a new GPU, install a later PyTorch or CUDA");
  }

  /// `part` is "PTX", "CUBIN" or "ProgramLog". A text keeps its final null.
  std::string read(Program program, const std::string &part) const {
    size_t size = 0;
    get<int(Program, size_t *)>("nvrtcGet" + part + "Size")(program, &size);
    std::string bytes(size, '\0');
    get<int(Program, char *)>("nvrtcGet" + part)(program, bytes.data());
    return bytes;
  }

private:
  void *handle = openLibrary();
  int major = 0, minor = 0;
};

class Nvrtc final : public KernelCompiler {
public:
  Nvrtc(const std::string &arch, int deviceIndex) {
    target.device = rt::Device::Cuda;
    target.computeCapability = arch.empty() ? findComputeCapability(deviceIndex)
                                            : parseComputeCapability(arch);
    if (target.computeCapability < kOldestComputeCapability)
      throw Error(AUTOCHUNK_INCOMPATIBLE, "AutoChunk needs sm_",
                  kOldestComputeCapability, " or later, not sm_",
                  target.computeCapability);
    // NVRTC's own cache would start the driver, which takes longer than
    // compiling.
    flags = {"-arch=sm_" + std::to_string(target.computeCapability),
             "-std=c++20",
             "--fmad=false",
             "-default-device",
             "--minimal",
             "--no-cache",
             "-w"};
    identity = "NVRTC 13";
    for (const std::string &flag : flags)
      identity += ' ' + flag;
    flags.push_back("-I" + (rt::getInstallPrefix() / "include").string());
  }

  std::string compile(const std::string &source) const override {
    using Program = Library::Program;
    using Strings = const char *const *;
    static const Library kNvrtc;
    kNvrtc.checkSupports(target.computeCapability);
    std::vector<const char *> options;
    options.reserve(flags.size());
    for (const std::string &flag : flags)
      options.push_back(flag.c_str());

    Program program = nullptr;
    int status = kNvrtc.get<int(Program *, const char *, const char *, int,
                                Strings, Strings)>("nvrtcCreateProgram")(
        &program, source.c_str(), "kernel.cu", 0, nullptr, nullptr);
    std::unique_ptr<Program, int (*)(Program *)> owner(
        &program, kNvrtc.get<int(Program *)>("nvrtcDestroyProgram"));
    if (status == 0)
      status = kNvrtc.get<int(Program, int, Strings)>("nvrtcCompileProgram")(
          program, static_cast<int>(options.size()), options.data());
    if (status != 0) {
      std::string log = kNvrtc.read(program, "ProgramLog");
      fail(kNvrtc.get<const char *(int)>("nvrtcGetErrorString")(status),
           std::string_view(log).substr(0, log.find('\0')));
    }
    return kNvrtc.read(program, "PTX") + kNvrtc.read(program, "CUBIN");
  }

private:
  std::vector<std::string> flags;
};

} // namespace

std::unique_ptr<KernelCompiler> createNvrtc(const std::string &arch,
                                            int deviceIndex) {
  return std::make_unique<Nvrtc>(arch, deviceIndex);
}

} // namespace autochunk
