//===- CpuBackend.cpp - The host as a device ------------------------------===//

#include "Link.h"
#include "Operations.h"
#include "Parallel.h"
#include "Runtime/Backend/Backend.h"
#include "Runtime/System/Host.h"
#include "Runtime/System/SharedLibrary.h"

#include <chrono>
#include <cstring>
#include <dnnl.h>
#include <map>
#include <mutex>
#include <optional>

namespace autochunk::rt::cpu {
namespace {

class Stopwatch {
public:
  double getSeconds() const {
    return std::chrono::duration<double>(Clock::now() - start).count();
  }

private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start = Clock::now();
};

/// The direct kernel, if any, for each convolution of one program.
class ConvPlans {
public:
  const DirectConv *get(const ConvProblem &problem) {
    std::scoped_lock lock(mutex);
    // A kernel divides its work among the threads that it was made for.
    std::pair key(problem, getNumThreads());
    auto plan = plans.find(key);
    if (plan == plans.end())
      plan = plans.emplace(key, DirectConv::create(problem)).first;
    return plan->second.get();
  }

private:
  std::mutex mutex;
  std::map<std::pair<ConvProblem, int>, std::unique_ptr<DirectConv>> plans;
};

/// One call, each of whose steps has finished when it returns.
class CpuContext final : public Context {
public:
  CpuContext(ConvPlans &plans, Profile *profile, const int32_t &indexFault)
      : plans(plans), profile(profile), indexFault(indexFault) {}

  void *stream() override { return nullptr; }

  void step(const char *module, const char *operation) override {
    finishStep();
    current = {module, operation, regions.empty() ? "" : regions.back(),
               profile ? stopwatch.getSeconds() : 0};
  }

  /// Fails the call if the step set the fault word.
  void finishStep() {
    if (indexFault != 0)
      throw Fault(indexFault, current.module);
    if (profile && !current.operation.empty())
      profile->push_back(
          {std::string(current.module), std::string(current.operation),
           std::string(current.region), current.startSeconds,
           stopwatch.getSeconds() - current.startSeconds, current.isWait});
  }

  void enterRegion(const char *name) override { regions.push_back(name); }
  void leaveRegion() override { regions.pop_back(); }

  /// Each thread takes one run of tasks.
  void launch(Kernel kernel, const Geometry &geometry,
              const void *arguments) override {
    auto *entry = reinterpret_cast<void (*)(const void *, int64_t, int64_t)>(
        const_cast<void *>(kernel.entry));
    int64_t tasks = geometry.grid[0];
    int64_t threads =
        std::clamp<int64_t>(tasks / geometry.block[0], 1, getNumThreads());
    parallelFor(
        tasks, ceilDiv(tasks, threads),
        [&](int64_t begin, int64_t end) { entry(arguments, begin, end); });
  }

  void copy(void *to, const void *from, int64_t bytes) override {
    parallelFor(bytes, kMiB, [&](int64_t begin, int64_t end) {
      std::memcpy(static_cast<char *>(to) + begin,
                  static_cast<const char *>(from) + begin, end - begin);
    });
  }

  void upload(int64_t channel, void *to, const void *host, const Slice &slice,
              Start) override {
    link.upload(channel, to, host, slice);
  }
  void download(int64_t channel, void *host, const void *from,
                const Slice &slice) override {
    link.download(channel, host, from, slice);
  }
  void wait(int64_t channel) override {
    current.isWait = true;
    link.wait(channel);
  }
  void release(int64_t, void *memory, int64_t bytes) override {
    Link::poison(memory, bytes);
  }

  void solve(const Problem &problem, const void *const *pointers,
             Workspace workspace) override {
    visitCall(problem, pointers, [&](const auto &typed, const auto &operands) {
      run(typed, operands, workspace);
    });
  }

private:
  void run(const ConvProblem &problem, const ConvOperands &operands,
           Workspace) {
    if (problem.groups > 1 && problem.groups == problem.inChannels &&
        problem.groups == problem.outChannels)
      convDepthwise(problem, operands);
    else if (const DirectConv *direct = plans.get(problem))
      direct->run(operands);
    else
      convByPatches(problem, operands);
  }
  void run(const NormedConvProblem &problem, const NormedConvOperands &operands,
           Workspace workspace) {
    convolveInStrips(problem, operands, workspace, normalize,
                     [this](const auto &...strip) { this->run(strip...); });
    if (problem.hasMoments)
      findMoments(problem, operands);
  }
  static void run(const FilterGradientProblem &problem,
                  const FilterGradientOperands &operands, Workspace) {
    filterGradient(problem, operands);
  }
  static void run(const AttentionGradientProblem &problem,
                  const AttentionGradientOperands &operands,
                  Workspace workspace) {
    attentionGradient(problem, operands, workspace);
  }
  static void run(const GatedMatmulProblem &problem,
                  const GatedMatmulOperands &operands, Workspace) {
    matmul(problem, operands);
  }
  static void run(const MatmulProblem &problem, const MatmulOperands &operands,
                  Workspace) {
    matmul(problem, operands);
  }
  static void run(const AttentionProblem &problem,
                  const AttentionOperands &operands, Workspace) {
    attention(problem, operands);
  }
  static void run(const RoutedProblem &problem, const RoutedOperands &operands,
                  Workspace workspace) {
    routedMatmul(problem, operands, workspace);
  }
  static void run(const DecodeProblem &problem, const DecodeOperands &operands,
                  Workspace) {
    decode(problem, operands);
  }
  static void run(const ScanProblem &problem, const LineOperands &operands,
                  Workspace) {
    scan(problem, operands.input, operands.output);
  }
  static void run(const ArgsortProblem &problem, const LineOperands &operands,
                  Workspace workspace) {
    argsort(problem, operands.input, operands.output, workspace);
  }
  static void run(const FftProblem &problem, const LineOperands &operands,
                  Workspace workspace) {
    fft(problem, operands, workspace);
  }
  static void run(const ScatterProblem &problem,
                  const ScatterOperands &operands, Workspace) {
    scatter(problem, operands);
  }

  struct Step {
    std::string_view module, operation, region;
    double startSeconds = 0;
    bool isWait = false;
  };

  ConvPlans &plans;
  Profile *profile;
  const int32_t &indexFault;
  Stopwatch stopwatch;
  Step current;
  Link link;
  std::vector<const char *> regions;
};

class CpuExecutor final : public Executor {
public:
  CpuExecutor(Program program, const HostNeeds &needs)
      : program(std::move(program)), hostArenaBytes(needs.arenaBytes) {}

  void run(Arguments arguments, Stream, Profile *profile,
           CallOptions) override {
    int32_t indexFault = 0;
    arguments.fault = &indexFault;
    std::unique_lock turn(mutex, std::defer_lock);
    if (hostArenaBytes > 0) {
      turn.lock();
      if (!hostArena)
        hostArena.emplace(hostArenaBytes, "the host arena");
      arguments.hostArena = hostArena->get();
      Link::poison(arguments.hostArena, hostArenaBytes);
    }
    CpuContext context(plans, profile, indexFault);
    program(context, arguments);
    context.finishStep();
  }

  void releaseHostMemory() override {
    std::scoped_lock turn(mutex);
    hostArena.reset();
  }

  int32_t takeFault() override { return 0; }

private:
  Program program;
  int64_t hostArenaBytes;
  ConvPlans plans;
  /// Held by the call that has the host arena.
  std::mutex mutex;
  std::optional<HostPages> hostArena;
};

class CpuBackend final : public Backend {
public:
  DeviceInfo getInfo() override {
    const dnnl_version_t &version = *dnnl_version();
    std::ostringstream libraries;
    libraries << "oneDNN " << version.major << '.' << version.minor << '.'
              << version.patch << ", " << getNumThreads() << " thread(s)";
    return {getCpuName(), libraries.str()};
  }

  int64_t getFreeBytes() override { return getHostFreeBytes(); }

  Measurement measure() override { return {Machine::getDefault(Device::Cpu)}; }

  std::unique_ptr<Executor> createExecutor(Program program,
                                           HostNeeds needs) override {
    return std::make_unique<CpuExecutor>(std::move(program), needs);
  }

  std::shared_ptr<const Kernel> loadKernel(std::string_view image,
                                           const std::string &symbol,
                                           int64_t) override {
    struct Loaded : SharedLibrary, Kernel {
      Loaded(std::string_view image, const std::string &symbol)
          : SharedLibrary(image), Kernel{find(symbol)} {}
    };
    return std::make_shared<Loaded>(image, symbol);
  }

  void *allocate(int64_t bytes) override {
    void *memory = nullptr;
    if (posix_memalign(&memory, AUTOCHUNK_OUTPUT_ALIGNMENT, bytes) != 0)
      throw Error(AUTOCHUNK_OUT_OF_MEMORY, "cannot allocate ", bytes, " bytes");
    return memory;
  }
  void deallocate(void *memory) noexcept override { std::free(memory); }

  Pin pin(const void *, int64_t) override {
    checkPinningIsAllowed();
    return nullptr;
  }

  void upload(void *to, const void *host, int64_t bytes) override {
    std::memcpy(to, host, bytes);
  }
  void download(void *host, const void *from, int64_t bytes) override {
    std::memcpy(host, from, bytes);
  }
  void fill(void *memory, uint8_t byte, int64_t bytes) override {
    std::memset(memory, byte, bytes);
  }

  Stream createStream() override { return nullptr; }
  void destroyStream(Stream) noexcept override {}
  void synchronize(Stream) override {}

  double time(Stream, const std::function<void()> &enqueue) override {
    Stopwatch stopwatch;
    enqueue();
    return stopwatch.getSeconds();
  }
};

} // namespace
} // namespace autochunk::rt::cpu

autochunk::rt::Backend *autochunkCreateBackend(int deviceIndex,
                                               autochunk::rt::CaptureGate &) {
  using namespace autochunk::rt;
  if (deviceIndex != 0)
    throw Error(AUTOCHUNK_INVALID_ARGUMENT, "the CPU is device 0, not ",
                deviceIndex);
  return new cpu::CpuBackend;
}
