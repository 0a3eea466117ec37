//===- Measure.cpp - Measures a GPU and its link --------------------------===//

#include "Measure.h"

#include "Gemm.h"
#include "Kernels/Kernels.h"

#include <algorithm>

namespace autochunk::rt::cuda {
namespace {

constexpr std::string_view kAction = "measure the GPU";

double getAttribute(cudaDeviceAttr attribute) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, getCurrentDevice()), kAction);
  return value;
}

/// An H100's rates, scaled by what the device says of itself.
Machine estimate() {
  constexpr double kH100Kilohertz = 1.98e6, kShareOfPeakBandwidth = 0.9;
  Machine machine;
  double multiprocessors = getAttribute(cudaDevAttrMultiProcessorCount),
         scale = multiprocessors / machine.multiprocessors *
                 getAttribute(cudaDevAttrClockRate) / kH100Kilohertz;
  for (double *rate : {&machine.halfFlops, &machine.tf32Flops,
                       &machine.floatFlops, &machine.doubleFlops,
                       &machine.softmaxElements, &machine.cacheBytesPerSecond})
    *rate *= scale;
  machine.multiprocessors = multiprocessors;
  machine.cacheBytes = getAttribute(cudaDevAttrL2CacheSize);
  // To see this rate takes several times more memory than the cache holds.
  if (double peak = 2e3 * getAttribute(cudaDevAttrMemoryClockRate) *
                    getAttribute(cudaDevAttrGlobalMemoryBusWidth) / 8;
      peak > 0)
    machine.bytesPerSecond = kShareOfPeakBandwidth * peak;
  return machine;
}

class Meter {
public:
  explicit Meter(std::string platform) : solver(std::move(platform)) {
    void *memory = nullptr;
    check(cudaMalloc(&memory, kOperandBytes + kResultBytes), kAction);
    device.reset(memory);
    // These bytes are a small number in every type.
    check(cudaMemsetAsync(memory, 0x3c, kOperandBytes, stream.get()), kAction);
    solver.begin(stream.get(), Tuning::Never);
  }

  void measureProducts(Machine &machine) {
    // A model sustains only a share of the rate of one large product. These are
    // about the defaults over that rate on an H100, where convolutions in f64
    // have no tensor cores.
    double tf32Share = machine.tf32Flops / machine.halfFlops;
    machine.halfFlops = 0.8 * getFlops(DType::BF16);
    // A product that fits this little memory says nothing of convolutions in
    // TF32.
    machine.tf32Flops = tf32Share * machine.halfFlops;
    machine.floatFlops = 0.7 * getFlops(DType::F32);
    machine.doubleFlops = 0.22 * getFlops(DType::F64);
  }

  void measureLink(Machine &machine) {
    constexpr int64_t kBytes = 16 * kMiB;
    void *memory = nullptr;
    check(cudaMallocHost(&memory, 2 * kBytes), kAction);
    Owned<void *, cudaFreeHost> owner(memory);
    auto *host = static_cast<char *>(memory);
    auto copy = [](void *to, const void *from, const OwnedStream &on) {
      check(cudaMemcpyAsync(to, from, kBytes, cudaMemcpyDefault, on.get()),
            kAction);
    };
    auto up = [&] { copy(device.get(), host, stream); };
    auto down = [&](const OwnedStream &on) {
      copy(host + kBytes, getResult(), on);
    };
    OwnedStream other = createStream();
    auto follow = [](const OwnedStream &later, const OwnedStream &earlier) {
      check(cudaStreamWaitEvent(later.get(), recordEvent(earlier.get()).get()),
            kAction);
    };
    machine.uploadBytesPerSecond = kBytes / time(up);
    machine.downloadBytesPerSecond = kBytes / time([&] { down(stream); });
    machine.duplexBytesPerSecond = 2 * kBytes / time([&] {
                                     follow(other, stream);
                                     up();
                                     down(other);
                                     follow(stream, other);
                                   });
  }

  bool isClean = true;

private:
  static constexpr int64_t kOperandBytes = 24 * kMiB, kResultBytes = 16 * kMiB;

  char *getResult() const {
    return static_cast<char *>(device.get()) + kOperandBytes;
  }

  /// The best of a few runs, each of which is shorter than the slice of time
  /// that the GPU gives a process. If most are far slower, it is shared.
  double time(const std::function<void()> &enqueue) {
    constexpr int kMicrosecondsToEnqueue = 200;
    std::array<double, 9> seconds;
    enqueue();
    for (double &run : seconds) {
      check(launchDelay(kMicrosecondsToEnqueue, stream.get()), kAction);
      run = timeOn(stream.get(), enqueue);
    }
    std::ranges::sort(seconds);
    isClean &= seconds[seconds.size() / 2] < 1.2 * seconds[0];
    log("  best ", seconds[0] * 1e6, " us, median ", seconds[4] * 1e6);
    return seconds[0];
  }

  /// Of a product that gives each multiprocessor a whole number of blocks.
  double getFlops(DType type) {
    Stopwatch stopwatch("measuring a product");
    constexpr int64_t kBlock = 128, kDepthBytes = 8192;
    int64_t width = byteWidth(type), k = kDepthBytes / width;
    auto blocks = static_cast<int64_t>(
        getAttribute(cudaDevAttrMultiProcessorCount) * (width == 2 ? 2 : 1));
    blocks = std::min(blocks, kResultBytes / (kBlock * kBlock * width));
    int64_t m = 12 * kBlock,
            n = std::clamp<int64_t>(blocks / 12 * kBlock, kBlock,
                                    kOperandBytes / kDepthBytes);
    Gemm product{type,
                 type,
                 1,
                 m,
                 n,
                 k,
                 {k},
                 {k, 0, /*columnMajor=*/true},
                 {n},
                 Activator(),
                 /*allowTF32=*/false};
    MatmulOperands operands{device.get(), device.get(), nullptr, nullptr,
                            getResult()};
    return static_cast<double>(2 * m * n * k) /
           time([&] { gemm(solver, product, operands, {nullptr, 0}); });
  }

  OwnedStream stream = createStream();
  Owned<void *, cudaFree> device;
  Solver solver;
};

} // namespace

Measurement measureMachine(std::string platform) {
  Stopwatch stopwatch("measuring the machine");
  Machine machine = estimate();
  try {
    Meter meter(std::move(platform));
    meter.measureProducts(machine);
    meter.measureLink(machine);
    log("measured ", machine.print());
    return {machine, meter.isClean};
  } catch (const Error &error) {
    // The GPU may be full, or another process's alone. Planning needs neither.
    log(error.what());
    return {machine, /*isClean=*/false};
  }
}

} // namespace autochunk::rt::cuda
