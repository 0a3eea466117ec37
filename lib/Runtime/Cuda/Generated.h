//===- Generated.h - Loads and launches generated kernels -----------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CUDA_GENERATED_H
#define AUTOCHUNK_LIB_RUNTIME_CUDA_GENERATED_H

#include "Driver.h"
#include "autochunk/Runtime/Program.h"

namespace autochunk::rt::cuda {

/// An `image` is PTX, a null, and machine code for the compute capability
/// `builtFor`.
std::shared_ptr<const Kernel>
loadKernel(std::string_view image, const std::string &symbol, int64_t builtFor);

void launchKernel(Kernel kernel, const Geometry &geometry,
                  const void *arguments, cudaStream_t stream);

} // namespace autochunk::rt::cuda

#endif // AUTOCHUNK_LIB_RUNTIME_CUDA_GENERATED_H
