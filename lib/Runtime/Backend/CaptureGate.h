//===- CaptureGate.h - Keeps stream captures apart from device syncs ------===//
//
// CUDA forbids waiting for a whole device while any thread captures one of its
// streams, in any mode. The wait fails, and the driver may crash. A call that
// cannot pass this gate launches its kernels one by one instead of capturing.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_BACKEND_CAPTUREGATE_H
#define AUTOCHUNK_LIB_RUNTIME_BACKEND_CAPTUREGATE_H

#include <atomic>
#include <mutex>

namespace autochunk::rt {

class CaptureGate {
public:
  /// Waits for a capture in progress, and admits no more until `open`. The
  /// pairs may nest and overlap.
  void close() {
    ++closers;
    std::scoped_lock wait(capturing);
  }
  void open() { --closers; }

  /// The caller may capture for as long as the result owns its mutex.
  std::unique_lock<std::mutex> tryToPass() {
    std::unique_lock pass(capturing, std::try_to_lock);
    if (pass && closers > 0)
      pass.unlock();
    return pass;
  }

private:
  std::atomic<int> closers = 0;
  std::mutex capturing;
};

} // namespace autochunk::rt

#endif // AUTOCHUNK_LIB_RUNTIME_BACKEND_CAPTUREGATE_H
