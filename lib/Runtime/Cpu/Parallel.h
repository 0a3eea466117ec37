//===- Parallel.h - Loops over OpenMP's threads ---------------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CPU_PARALLEL_H
#define AUTOCHUNK_LIB_RUNTIME_CPU_PARALLEL_H

#include "autochunk/Runtime/Library/Common.h"

#include <functional>

namespace autochunk::rt::cpu {

int getNumThreads();

/// Calls `job` with each number below `count`, in no order, on whichever thread
/// is free. If jobs throw, so does this.
void parallelFor(int64_t count, const std::function<void(int64_t)> &job);

/// Calls `job(begin, end)` on ranges of `grain` numbers that cover `count`.
void parallelFor(int64_t count, int64_t grain,
                 const std::function<void(int64_t, int64_t)> &job);

} // namespace autochunk::rt::cpu

#endif // AUTOCHUNK_LIB_RUNTIME_CPU_PARALLEL_H
