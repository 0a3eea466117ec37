//===- Solver.cpp - Finds, times and keeps the plans of library calls -----===//

#include "Solver.h"
#include "CudnnGraph.h"
#include "Gemm.h"
#include "Kernels/Kernels.h"

#include <limits>
#include <mutex>

namespace autochunk::rt::cuda {

std::string describeLibraries() {
  auto dotted = [](size_t version) {
    return std::to_string(version / 10000) + '.' +
           std::to_string(version / 100 % 100) + '.' +
           std::to_string(version % 100);
  };
  return "CUDA " + std::to_string(CUDART_VERSION / 1000) + '.' +
         std::to_string(CUDART_VERSION / 10 % 100) + ", cuDNN " +
         dotted(cudnnGetVersion()) + ", cuBLAS " + dotted(cublasLtGetVersion());
}

void Solver::begin(cudaStream_t stream, Tuning tuning) {
  this->stream = stream;
  this->tuning = tuning;
  cudnnHasStream = false;
}

/// Lends a handle for the current device. cuDNN does not free all of a handle
/// that is destroyed, so one that comes back waits for the next model.
static std::shared_ptr<cudnnContext> borrowCudnn() {
  struct Pool {
    std::mutex mutex;
    std::unordered_multimap<int, cudnnHandle_t> idle;
  };
  // Never destroyed, as a model may be unloaded while the process exits.
  static Pool &pool = *new Pool;

  int device = getCurrentDevice();
  cudnnHandle_t handle = nullptr;
  if (std::scoped_lock lock(pool.mutex); auto node = pool.idle.extract(device))
    handle = node.mapped();
  if (!handle)
    check(cudnnCreate(&handle), "start cuDNN");
  return {handle, [device](cudnnHandle_t handle) {
            std::scoped_lock lock(pool.mutex);
            pool.idle.emplace(device, handle);
          }};
}

cudnnContext *Solver::getCudnn() {
  if (!cudnn)
    cudnn = borrowCudnn();
  if (!cudnnHasStream)
    check(cudnnSetStream(cudnn.get(), stream), "give cuDNN the stream");
  cudnnHasStream = true;
  return cudnn.get();
}

/// One for each device, never destroyed: that would wait for the whole device.
static cublasLtHandle_t getSharedCublas() {
  static auto &handles = *new std::unordered_map<int, cublasLtHandle_t>;
  static std::mutex mutex;
  std::scoped_lock lock(mutex);
  cublasLtHandle_t &handle = handles[getCurrentDevice()];
  if (!handle) {
    cublasLtHandle_t created = nullptr;
    check(cublasLtCreate(&created), "start cuBLASLt");
    handle = created;
  }
  return handle;
}

cublasLtContext *Solver::getCublas() {
  if (!cublas)
    cublas = getSharedCublas();
  return cublas;
}

bool passesOnNaN(Solver &solver, DType type, int64_t channels,
                 const void *output,
                 const std::function<void(const void *bias)> &run) {
  constexpr std::string_view kAction = "test an engine";
  cudaStream_t stream = solver.getStream();
  int64_t bytes = channels * byteWidth(type);
  void *bias = nullptr;
  check(cudaMalloc(&bias, bytes), kAction);
  Owned<void *, cudaFree> owner(bias);

  // A float of all ones is NaN in every type. A ReLU that loses it gives zero.
  check(cudaMemsetAsync(bias, 0xff, bytes, stream), kAction);
  run(bias);
  uint64_t first = 0;
  check(cudaMemcpyAsync(&first, output, byteWidth(type), cudaMemcpyDeviceToHost,
                        stream),
        kAction);
  check(cudaStreamSynchronize(stream), kAction);
  if (first == 0)
    log("  an engine's ReLU loses NaN");
  return first != 0;
}

/// The device's seconds for one `run`, without the host's time to enqueue it.
static double measure(cudaStream_t stream, const std::function<void()> &run) {
  // The first run loads the kernel.
  run();
  constexpr double kLongEnough = 500e-6;
  if (double seconds = timeOn(stream, run); seconds > kLongEnough)
    return seconds;

  constexpr int kRuns = 4, kMicrosecondsToEnqueue = 50;
  check(launchDelay(kRuns * kMicrosecondsToEnqueue, stream), "time a plan");
  double seconds = timeOn(stream, [&] {
    for (int i = 0; i < kRuns; ++i)
      run();
  });
  return seconds / kRuns;
}

bool Solver::attempt(const std::string &name,
                     const std::function<void()> &run) {
  try {
    run();
    return true;
  } catch (const Error &error) {
    log("  ", name, " fails: ", error.what());
    if (error.getStatus() == AUTOCHUNK_OUT_OF_MEMORY)
      throw;
    return false;
  }
}

size_t Solver::pick(const Key &key, std::span<const std::string> names,
                    const std::function<void(size_t)> &run) {
  if (names.empty())
    throw Error(AUTOCHUNK_DEVICE_ERROR, "no library kernel solves ", key.str());
  if (tuning == Tuning::Never) {
    log(key.str(), ": ", names[0], ", untimed");
    return 0;
  }
  if (tuning == Tuning::Ask && names.size() > 1)
    throw Untuned();

  constexpr double kFailed = std::numeric_limits<double>::infinity();
  std::vector<double> seconds(names.size(), names.size() == 1 ? 0 : kFailed);
  for (size_t i = 0; i < names.size() && names.size() > 1; ++i) {
    if (!attempt(names[i],
                 [&] { seconds[i] = measure(stream, [&] { run(i); }); }))
      check(cudaStreamSynchronize(stream), "time the plans of " + key.str());
    else if (deterministic)
      break;
  }
  // Only now, since a plan may hold problems that have contests of their own.
  for (size_t i = 0; i < names.size(); ++i)
    if (seconds[i] > 0 && seconds[i] < kFailed)
      log("  ", names[i], " takes ", seconds[i] * 1e6, " us");
  size_t winner = std::ranges::min_element(seconds) - seconds.begin();
  log(key.str(), ": ", names[winner]);
  // Better plans may have failed to build for lack of room.
  if (seconds[winner] < kFailed && !isNearlyFull())
    choices.rememberWinner(key, names[winner]);
  return winner;
}

} // namespace autochunk::rt::cuda
