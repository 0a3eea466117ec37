//===- Workers.h - Threads that share a short job -------------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_SYSTEM_WORKERS_H
#define AUTOCHUNK_LIB_RUNTIME_SYSTEM_WORKERS_H

#include <cstdint>
#include <functional>

namespace autochunk::rt {

/// Calls `job(begin, end)`, which must not throw, on ranges of `grain` numbers
/// that cover `count`. Enough threads help to saturate the host's memory. They
/// start at the first job that has work for them, and never end.
void shareWork(int64_t count, int64_t grain,
               const std::function<void(int64_t, int64_t)> &job);

} // namespace autochunk::rt

#endif // AUTOCHUNK_LIB_RUNTIME_SYSTEM_WORKERS_H
