//===- Workspaces.h - The scratch memory granted to library calls ---------===//
//
// The compiler sizes each workspace with these functions, on a machine that may
// have no GPU. A backend must be able to solve a problem within its grant.
// Grants depend on sizes alone, not on strides, and shrink with the problem.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_RUNTIME_WORKSPACES_H
#define AUTOCHUNK_RUNTIME_WORKSPACES_H

#include "autochunk/Runtime/Cpu/Workspaces.h"
#include "autochunk/Runtime/Cuda/Workspaces.h"

namespace autochunk::rt {

template <typename Problem>
int64_t workspaceBytes(const Problem &problem, Device device) {
  return device == Device::Cuda ? cuda::workspaceBytes(problem)
                                : cpu::workspaceBytes(problem);
}

} // namespace autochunk::rt

#endif // AUTOCHUNK_RUNTIME_WORKSPACES_H
