//===- Backend.h - What the runtime's core asks of a device ---------------===//
//
// Each backend is a shared library beside the core, libautochunk_cpu.so or
// libautochunk_cuda.so, which is opened on first use and never closed. So
// neither target needs the other's libraries. This interface is internal: the
// core and the backends are always built together.
//
// Any thread may call any method, whatever its current device, which stays as
// it was. Failures throw rt::Error.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_BACKEND_BACKEND_H
#define AUTOCHUNK_LIB_RUNTIME_BACKEND_BACKEND_H

#include "CaptureGate.h"
#include "Runtime/System/Error.h"
#include "Runtime/System/Host.h"
#include "autochunk/Runtime/Machine.h"
#include "autochunk/Runtime/Program.h"

#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace autochunk::rt {

/// A cudaStream_t; null on the CPU.
using Stream = void *;

/// What ran between one Context::step and the next.
struct StepProfile {
  std::string module, operation;
  /// The innermost region around the step; empty if there is none.
  std::string region;
  /// By the device's clock, from the start of the call.
  double startSeconds, seconds;
  /// Whether all that it does is wait for a transfer.
  bool isWait = false;
};
using Profile = std::vector<StepProfile>;

/// A fault word that is not zero, and the module that set it, if that is known.
struct AUTOCHUNK_API Fault : std::exception {
  explicit Fault(int32_t word, std::string_view module = {})
      : word(word), module(module) {}

  int32_t word;
  /// It lasts as long as the program.
  std::string_view module;
};

/// The C API explains these. Calls on the CPU are like this in any case.
struct CallOptions {
  bool isDeterministic = false;
  bool waitsForFaults = false;
};

/// The host memory that a program transfers.
struct HostNeeds {
  /// What the executor supplies. See Manifest.
  int64_t arenaBytes = 0, stagingBytes = 0;

  /// One of a call's tensors that lies on the host.
  struct Tensor {
    size_t number;
    int64_t bytes;
  };
  std::vector<Tensor> inputs, weights, outputs;
};

/// Keeps host memory pinned for as long as a copy of it lives.
using Pin = std::shared_ptr<void>;

/// AUTOCHUNK_PINNING=0 refuses as a system may, on either target.
inline void checkPinningIsAllowed() {
  if (getSetting("AUTOCHUNK_PINNING") == "0")
    throw Error(AUTOCHUNK_UNAVAILABLE,
                "cannot pin host memory: AUTOCHUNK_PINNING is 0");
}

/// Runs one program, and keeps its library plans.
class Executor {
public:
  virtual ~Executor() = default;

  /// Runs or enqueues one call. The executor supplies `arguments.fault` and
  /// `arguments.hostArena`, for which calls take turns.
  /// Given a `profile`, it appends each step and waits for the call to finish.
  /// A call that is synchronous, or waits, throws the Fault that it meets.
  virtual void run(Arguments arguments, Stream stream, Profile *profile,
                   CallOptions options) = 0;

  /// Whether a graph that a caller has captured can still run the program.
  virtual bool isCaptured() { return false; }

  /// The C API explains these two.
  virtual void releaseHostMemory() = 0;
  virtual std::string getPinningRefusal() { return {}; }

  /// The fault word of the enqueued calls since the last time that this was
  /// asked. It does not wait for the device.
  virtual int32_t takeFault() = 0;
};

struct DeviceInfo {
  /// Such as "NVIDIA H200".
  std::string name;
  /// Such as "CUDA 13.0, cuDNN 9.19.0".
  std::string libraries;
  /// Such as 90 for sm_90; zero on the CPU.
  int computeCapability = 0;
};

struct Measurement {
  Machine machine;
  /// False if other work seems to have got in its way.
  bool isClean = true;
};

/// One device. It outlives its executors, streams and memory.
class Backend {
public:
  virtual ~Backend() = default;

  virtual DeviceInfo getInfo() = 0;
  virtual int64_t getFreeBytes() = 0;

  /// Takes a fraction of a second. See describeMachine.
  virtual Measurement measure() = 0;

  virtual std::unique_ptr<Executor> createExecutor(Program program,
                                                   HostNeeds needs) = 0;

  /// Loads what the toolchain made of one kernel, for a compute capability that
  /// is at most this device's. The last reference unloads it.
  virtual std::shared_ptr<const Kernel> loadKernel(std::string_view image,
                                                   const std::string &symbol,
                                                   int64_t builtFor) = 0;

  /// Calls `destroy`, which frees executors, programs or memory, so that it
  /// disturbs no capture in this thread or another.
  virtual void tearDown(const std::function<void()> &destroy) { destroy(); }

  /// Allocates a positive number of bytes, aligned to 256.
  virtual void *allocate(int64_t bytes) = 0;
  virtual void deallocate(void *memory) noexcept = 0;

  /// Throws AUTOCHUNK_UNAVAILABLE if that is refused.
  virtual Pin pin(const void *host, int64_t bytes) = 0;

  /// These three have finished on the device when they return.
  virtual void upload(void *to, const void *host, int64_t bytes) = 0;
  virtual void download(void *host, const void *from, int64_t bytes) = 0;
  virtual void fill(void *memory, uint8_t byte, int64_t bytes) = 0;

  virtual Stream createStream() = 0;
  virtual void destroyStream(Stream stream) noexcept = 0;
  virtual void synchronize(Stream stream) = 0;

  /// Calls `enqueue`, waits for what that put on `stream`, and returns the
  /// seconds that the device took over it.
  virtual double time(Stream stream, const std::function<void()> &enqueue) = 0;
};

} // namespace autochunk::rt

/// A backend library's one export. The caller owns the result.
extern "C" AUTOCHUNK_API autochunk::rt::Backend *
autochunkCreateBackend(int deviceIndex, autochunk::rt::CaptureGate &gate);

#endif // AUTOCHUNK_LIB_RUNTIME_BACKEND_BACKEND_H
