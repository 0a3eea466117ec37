#ifndef AUTOCHUNK_RUNTIME_CUDA_WORKSPACES_H
#define AUTOCHUNK_RUNTIME_CUDA_WORKSPACES_H

#include "autochunk/Runtime/Problems.h"

namespace autochunk::rt::cuda {

template <typename Problem>
int64_t workspaceBytes(const Problem &) {
  return 0;
}

} // namespace autochunk::rt::cuda

#endif // AUTOCHUNK_RUNTIME_CUDA_WORKSPACES_H
