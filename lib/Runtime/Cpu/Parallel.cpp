//===- Parallel.cpp - Loops over OpenMP's threads -------------------------===//
//
// oneDNN, generated code and PyTorch all use libgomp, and a second OpenMP
// runtime would fight it for the cores. Clang cannot compile pragmas for
// libgomp, so this file calls it as GCC's code does.
//
//===----------------------------------------------------------------------===//

#include "Parallel.h"

#include <atomic>
#include <exception>
#include <mutex>

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {
void GOMP_parallel(void (*body)(void *), void *data, unsigned numThreads,
                   unsigned flags);
int omp_get_max_threads();
}
// NOLINTEND(readability-identifier-naming)

namespace autochunk::rt::cpu {

int getNumThreads() { return omp_get_max_threads(); }

void parallelFor(int64_t count, const std::function<void(int64_t)> &job) {
  if (count == 1)
    return job(0);
  std::atomic<int64_t> next = 0;
  std::exception_ptr failure;
  std::mutex mutex;
  auto work = [&] {
    try {
      for (int64_t index = next++; index < count; index = next++)
        job(index);
    } catch (...) {
      std::scoped_lock lock(mutex);
      failure = std::current_exception();
    }
  };
  GOMP_parallel([](void *data) { (*static_cast<decltype(work) *>(data))(); },
                &work, /*numThreads=*/0, /*flags=*/0);
  if (failure)
    std::rethrow_exception(failure);
}

void parallelFor(int64_t count, int64_t grain,
                 const std::function<void(int64_t, int64_t)> &job) {
  parallelFor(ceilDiv(count, grain), [&](int64_t index) {
    job(index * grain, std::min(count, (index + 1) * grain));
  });
}

} // namespace autochunk::rt::cpu
