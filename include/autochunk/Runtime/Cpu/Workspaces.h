#ifndef AUTOCHUNK_RUNTIME_CPU_WORKSPACES_H
#define AUTOCHUNK_RUNTIME_CPU_WORKSPACES_H

#include "autochunk/Runtime/Problems.h"

namespace autochunk::rt::cpu {

template <typename Problem>
int64_t workspaceBytes(const Problem &) {
  return 0;
}

} // namespace autochunk::rt::cpu

#endif // AUTOCHUNK_RUNTIME_CPU_WORKSPACES_H
