//===- Driver.h - Checked calls and owned handles of the CUDA runtime -----===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CUDA_DRIVER_H
#define AUTOCHUNK_LIB_RUNTIME_CUDA_DRIVER_H

#include "Runtime/System/Error.h"
#include "Runtime/System/Host.h"

#include <cuda_runtime_api.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <memory>
#include <string_view>

namespace autochunk::rt::cuda {

/// Throws unless `status` is success. `action` completes "cannot ...".
inline void check(cudaError_t status, std::string_view action) {
  if (status == cudaSuccess)
    return;
  // Otherwise the next launch would report this error as its own.
  cudaGetLastError();
  throw Error(status == cudaErrorMemoryAllocation ? AUTOCHUNK_OUT_OF_MEMORY
                                                  : AUTOCHUNK_DEVICE_ERROR,
              "cannot ", action, ": ", cudaGetErrorString(status));
}

/// A library that finds no room for its streams or kernels may give any status.
inline bool isNearlyFull() {
  constexpr size_t kLittle = size_t{32} << 20;
  size_t free = 0, total = 0;
  return cudaMemGetInfo(&free, &total) == cudaSuccess && free < kLittle;
}

/// Throws what a library has reported.
[[noreturn]] inline void fail(std::string_view action, std::string_view cause,
                              bool isOutOfMemory) {
  if (isOutOfMemory || isNearlyFull())
    throw Error(AUTOCHUNK_OUT_OF_MEMORY, "cannot ", action, ": out of memory (",
                cause, ")");
  throw Error(AUTOCHUNK_DEVICE_ERROR, "cannot ", action, ": ", cause);
}

/// Owns a handle of a C library, which Destroy releases.
template <typename Handle, auto Destroy>
using Owned =
    std::unique_ptr<std::remove_pointer_t<Handle>,
                    std::integral_constant<decltype(Destroy), Destroy>>;

using OwnedStream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;

/// A stream that does not wait for the legacy default stream.
inline OwnedStream createStream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking),
        "create a stream");
  return OwnedStream(stream);
}

inline bool isCapturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(stream, &status), "use the stream");
  return status != cudaStreamCaptureStatusNone;
}

/// An event that only orders work, and is cheaper than one that keeps time.
inline Event createMarker() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming),
        "create an event");
  return Event(event);
}

/// Marks the present end of `stream`, or of the graph that it is capturing.
inline Event recordEvent(cudaStream_t stream) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreate(&event), "create an event");
  Event owned(event);
  check(cudaEventRecordWithFlags(event, stream,
                                 isCapturing(stream) ? cudaEventRecordExternal
                                                     : cudaEventRecordDefault),
        "record an event");
  return owned;
}

/// Waits for `end`.
inline double secondsBetween(const Event &start, const Event &end) {
  float milliseconds = 0;
  check(cudaEventSynchronize(end.get()), "finish the device's work");
  check(cudaEventElapsedTime(&milliseconds, start.get(), end.get()),
        "read the device's clock");
  return milliseconds * 1e-3;
}

/// Returns the seconds that the device takes over what `enqueue` puts on
/// `stream`.
inline double timeOn(cudaStream_t stream,
                     const std::function<void()> &enqueue) {
  Event start = recordEvent(stream);
  enqueue();
  return secondsBetween(start, recordEvent(stream));
}

inline int getCurrentDevice() {
  int device = 0;
  check(cudaGetDevice(&device), "query the GPU");
  return device;
}

/// Of the current device, such as 90 for sm_90.
inline int getComputeCapability() {
  int device = getCurrentDevice(), major = 0, minor = 0;
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
  return major * 10 + minor;
}

/// Makes a device current for a scope. It never throws, so that destructors can
/// use it: if it fails, so does whatever follows.
class DeviceScope {
public:
  explicit DeviceScope(int device) : device(device), previous(device) {
    cudaGetDevice(&previous);
    cudaSetDevice(device);
  }
  ~DeviceScope() {
    if (previous != device)
      cudaSetDevice(previous);
  }
  DeviceScope(const DeviceScope &) = delete;
  DeviceScope &operator=(const DeviceScope &) = delete;

private:
  int device, previous;
};

/// Lets this thread allocate, free and wait while some stream is capturing.
class RelaxedCapture {
public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode); }

private:
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
};

/// Prints a line on standard error if AUTOCHUNK_CUDA_LOG is 1.
template <typename... Parts>
void log(const Parts &...parts) {
  if (getSetting("AUTOCHUNK_CUDA_LOG") != "1")
    return;
  std::ostringstream line;
  (line << ... << parts);
  std::fprintf(stderr, "autochunk: %s\n", line.str().c_str());
}

/// Logs how long the host takes over a scope.
class Stopwatch {
public:
  explicit Stopwatch(const char *activity) : activity(activity) {}
  Stopwatch(const Stopwatch &) = delete;
  ~Stopwatch() {
    std::chrono::duration<double, std::milli> time =
        std::chrono::steady_clock::now() - start;
    log(activity, " took ", time.count(), " ms");
  }

private:
  const char *activity;
  std::chrono::steady_clock::time_point start =
      std::chrono::steady_clock::now();
};

} // namespace autochunk::rt::cuda

#endif // AUTOCHUNK_LIB_RUNTIME_CUDA_DRIVER_H
