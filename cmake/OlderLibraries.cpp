//===- OlderLibraries.cpp - What LLVM takes from libraries too new for us -===//
//
// Linked into the wheel's tools, so that Debian's archives of LLVM find these
// here, and not in glibc 2.35, glibc 2.36 and the C++ library of GCC 12.
//
//===----------------------------------------------------------------------===//

#include <cmath>
#include <condition_variable>
#include <cstdint>
#include <random>

extern "C" double hypot(double x, double y) noexcept {
  return static_cast<double>(hypotl(x, y));
}

extern "C" uint32_t arc4random() noexcept { return std::random_device()(); }

void std::condition_variable::wait(std::unique_lock<std::mutex> &lock) {
  pthread_cond_wait(native_handle(), lock.mutex()->native_handle());
}
