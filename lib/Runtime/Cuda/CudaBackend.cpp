//===- CudaBackend.cpp - The entry point of libautochunk_cuda.so ----------===//

#include "Driver.h"
#include "Executor.h"
#include "Generated.h"
#include "Measure.h"
#include "Pins.h"
#include "Solver.h"

#include <cudnn_graph.h>

namespace autochunk::rt::cuda {
namespace {

constexpr int kMinComputeCapability = 80;
constexpr size_t kMinCudnnVersion = 91400;

void checkVersions() {
  constexpr int kCuda = CUDART_VERSION / 1000;
  // Without a driver, its version is 0.
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver > 0 && driver / 1000 < kCuda)
    throw Error(AUTOCHUNK_UNAVAILABLE, "NVIDIA's driver is for CUDA ",
                driver / 1000, '.', driver / 10 % 100,
                ", and AutoChunk needs one for CUDA ", kCuda,
                ": version 580 or later");
  if (cudnnGetVersion() < kMinCudnnVersion ||
      cudnnGetCudartVersion() / 1000 != kCuda)
    throw Error(AUTOCHUNK_UNAVAILABLE, "this process has cuDNN ",
                cudnnGetVersion() / 10000, '.', cudnnGetVersion() / 100 % 100,
                " for CUDA ", cudnnGetCudartVersion() / 1000,
                ", and AutoChunk needs 9.14 or later for CUDA ", kCuda,
                ". Install a PyTorch that is built for CUDA ", kCuda,
                ", and take any other cuDNN off LD_LIBRARY_PATH");
}

DeviceInfo describeDevice(int device) {
  checkVersions();
  int count = 0;
  if (cudaError_t status = cudaGetDeviceCount(&count))
    throw Error(AUTOCHUNK_UNAVAILABLE, "no usable NVIDIA GPU (",
                cudaGetErrorString(status), "); install a driver for CUDA ",
                CUDART_VERSION / 1000, " or later, or use the CPU target");
  if (device < 0 || device >= count)
    throw Error(AUTOCHUNK_UNAVAILABLE, "there is no GPU ", device,
                "; this machine has ", count);

  cudaDeviceProp properties;
  check(cudaGetDeviceProperties(&properties, device), "query the GPU");
  DeviceInfo info{properties.name, describeLibraries(),
                  properties.major * 10 + properties.minor};
  if (info.computeCapability < kMinComputeCapability)
    throw Error(AUTOCHUNK_UNAVAILABLE, "the ", info.name, " is sm_",
                info.computeCapability, ", and AutoChunk needs sm_",
                kMinComputeCapability, " or later");
  return info;
}

class CudaBackend final : public Backend {
public:
  CudaBackend(int device, CaptureGate &gate)
      : device(device), info(describeDevice(device)), gate(gate) {}

  DeviceInfo getInfo() override { return info; }

  int64_t getFreeBytes() override {
    DeviceScope scope(device);
    size_t free = 0, total = 0;
    check(cudaMemGetInfo(&free, &total), "query the GPU's memory");
    return static_cast<int64_t>(free);
  }

  Measurement measure() override {
    Measurement result;
    // Freeing memory waits for the device.
    tearDown(
        [&] { result = measureMachine(info.name + ' ' + info.libraries); });
    return result;
  }

  std::unique_ptr<Executor> createExecutor(Program program,
                                           HostNeeds needs) override {
    return cuda::createExecutor(std::move(program), std::move(needs), device,
                                info.name + ' ' + info.libraries, gate);
  }

  void tearDown(const std::function<void()> &destroy) override {
    DeviceScope scope(device);
    RelaxedCapture relaxed;
    // Unloading kernels waits for the device.
    gate.close();
    std::shared_ptr<CaptureGate> reopen(&gate, std::mem_fn(&CaptureGate::open));
    destroy();
  }

  std::shared_ptr<const Kernel> loadKernel(std::string_view image,
                                           const std::string &symbol,
                                           int64_t builtFor) override {
    DeviceScope scope(device);
    return cuda::loadKernel(image, symbol, builtFor);
  }

  void *allocate(int64_t bytes) override {
    DeviceScope scope(device);
    void *memory = nullptr;
    check(cudaMalloc(&memory, bytes),
          "allocate " + std::to_string(bytes) + " bytes on the GPU");
    return memory;
  }
  void deallocate(void *memory) noexcept override {
    DeviceScope scope(device);
    cudaFree(memory);
  }

  Pin pin(const void *host, int64_t bytes) override {
    DeviceScope scope(device);
    RelaxedCapture relaxed;
    const auto *begin = static_cast<const char *>(host);
    // Pages that come from a file must all be read in, and can never leave.
    constexpr int64_t kReserve = 1024 * kMiB;
    if (int64_t free = getHostFreeBytes();
        bytes > free - kReserve && !isPinned(begin, bytes))
      throw Error(AUTOCHUNK_UNAVAILABLE, "cannot pin ", bytes,
                  " bytes of host memory: only ", free, " are free");
    Pin held = cuda::pin(begin, bytes);
    return {nullptr,
            [this, held](void *) mutable { tearDown([&] { held.reset(); }); }};
  }

  void upload(void *to, const void *host, int64_t bytes) override {
    DeviceScope scope(device);
    finish(cudaMemcpy(to, host, bytes, cudaMemcpyDefault), "copy to the GPU");
  }
  void download(void *host, const void *from, int64_t bytes) override {
    DeviceScope scope(device);
    finish(cudaMemcpy(host, from, bytes, cudaMemcpyDefault),
           "copy from the GPU");
  }
  void fill(void *memory, uint8_t byte, int64_t bytes) override {
    DeviceScope scope(device);
    finish(cudaMemset(memory, byte, bytes), "fill the GPU's memory");
  }

  Stream createStream() override {
    DeviceScope scope(device);
    return cuda::createStream().release();
  }
  void destroyStream(Stream stream) noexcept override {
    DeviceScope scope(device);
    cudaStreamDestroy(static_cast<cudaStream_t>(stream));
  }
  void synchronize(Stream stream) override {
    DeviceScope scope(device);
    check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)),
          "finish the device's work");
  }

  double time(Stream stream, const std::function<void()> &enqueue) override {
    DeviceScope scope(device);
    return timeOn(static_cast<cudaStream_t>(stream), enqueue);
  }

private:
  /// These calls may return before the default stream has done their work.
  static void finish(cudaError_t status, std::string_view action) {
    check(status, action);
    check(cudaStreamSynchronize(nullptr), action);
  }

  int device;
  DeviceInfo info;
  CaptureGate &gate;
};

} // namespace
} // namespace autochunk::rt::cuda

autochunk::rt::Backend *
autochunkCreateBackend(int deviceIndex, autochunk::rt::CaptureGate &gate) {
  return new autochunk::rt::cuda::CudaBackend(deviceIndex, gate);
}
