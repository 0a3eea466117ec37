//===- Standalone.h - The host's side of a printed program ----------------===//

#ifndef AUTOCHUNK_RUNTIME_STANDALONE_H
#define AUTOCHUNK_RUNTIME_STANDALONE_H

#include "autochunk/Runtime/Program.h"
#include "autochunk/Runtime/autochunk.h"

#include <stdexcept>

/// Runs `program`, whose signature and device the `manifest` gives, for the
/// command line `WEIGHTS INPUTS OUTPUTS`. Each is a safetensors file. Returns
/// the exit code.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" AUTOCHUNK_API int autochunk_main(
    const char *manifest,
    void (*program)(autochunk::rt::Context &, const autochunk::rt::Arguments &),
    int argc, char **argv);

namespace autochunk::rt {

/// The tensor that begins `offset` bytes into the arena or an argument.
template <typename T>
T *tensorAt(const void *base, int64_t offset = 0) {
  return reinterpret_cast<T *>(static_cast<char *>(const_cast<void *>(base)) +
                               offset);
}

#ifdef __CUDACC__
template <typename Job>
void launch(Context &context, void (*kernel)(Job), const Geometry &geometry,
            const std::type_identity_t<Job> &job) {
  constexpr int kArchitectures[] = {__CUDA_ARCH_LIST__};
  cudaKernel_t handle = nullptr;
  if (cudaError_t status = cudaGetKernel(&handle, kernel))
    throw std::runtime_error(cudaGetErrorString(status));
  context.launch({handle, kArchitectures[0] >= 900}, geometry, &job);
}
#else
template <typename Job>
void launch(Context &context, void (*kernel)(const Job *, int64_t, int64_t),
            const Geometry &geometry, const std::type_identity_t<Job> &job) {
  context.launch({reinterpret_cast<const void *>(kernel)}, geometry, &job);
}
#endif

} // namespace autochunk::rt

#endif // AUTOCHUNK_RUNTIME_STANDALONE_H
