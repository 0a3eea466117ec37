//===- Generated.cpp - Loads and launches generated kernels ---------------===//

#include "Generated.h"

namespace autochunk::rt::cuda {

namespace {
struct LoadedKernel : Kernel {
  LoadedKernel() = default;
  LoadedKernel(const LoadedKernel &) = delete;
  ~LoadedKernel() {
    RelaxedCapture relaxed;
    if (library)
      cudaLibraryUnload(library);
  }

  cudaLibrary_t library = nullptr;
};
} // namespace

std::shared_ptr<const Kernel> loadKernel(std::string_view image,
                                         const std::string &symbol,
                                         int64_t builtFor) {
  size_t endOfPtx = image.find('\0');
  if (endOfPtx == std::string_view::npos)
    throw Error(AUTOCHUNK_INVALID_FILE, symbol, " is not code for a GPU");
  // Machine code runs within one major version. For a later one, the driver
  // compiles the PTX.
  std::string code(getComputeCapability() / 10 == builtFor / 10
                       ? image.substr(endOfPtx + 1)
                       : image.substr(0, endOfPtx));

  RelaxedCapture relaxed;
  auto kernel = std::make_shared<LoadedKernel>();
  check(cudaLibraryLoadData(&kernel->library, code.c_str(), nullptr, nullptr, 0,
                            nullptr, nullptr, 0),
        "load " + symbol);
  cudaKernel_t handle = nullptr;
  check(cudaLibraryGetKernel(&handle, kernel->library, symbol.c_str()),
        "find " + symbol);
  kernel->entry = handle;
  kernel->awaitsTurn = builtFor >= 90;
  return kernel;
}

void launchKernel(Kernel kernel, const Geometry &geometry,
                  const void *arguments, cudaStream_t stream) {
  auto toDim = [](const int64_t *sizes) { return dim3(sizes[0], sizes[1]); };
  // Starting early hides most of a launch's latency.
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{
      toDim(geometry.grid),       toDim(geometry.block), 0, stream, &early,
      kernel.awaitsTurn ? 1U : 0U};
  void *parameter = const_cast<void *>(arguments);
  check(cudaLaunchKernelExC(&config, kernel.entry, &parameter),
        "launch a kernel");
}

} // namespace autochunk::rt::cuda
