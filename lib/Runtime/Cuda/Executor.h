//===- Executor.h - Runs one program on a GPU -----------------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CUDA_EXECUTOR_H
#define AUTOCHUNK_LIB_RUNTIME_CUDA_EXECUTOR_H

#include "Runtime/Backend/Backend.h"

namespace autochunk::rt::cuda {

/// `platform` names the device and the libraries.
std::unique_ptr<Executor> createExecutor(Program program, HostNeeds needs,
                                         int device, std::string platform,
                                         CaptureGate &gate);

} // namespace autochunk::rt::cuda

#endif // AUTOCHUNK_LIB_RUNTIME_CUDA_EXECUTOR_H
