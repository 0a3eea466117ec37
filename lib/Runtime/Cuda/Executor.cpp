//===- Executor.cpp - Runs one program on a GPU ---------------------------===//

#include "Executor.h"
#include "Graphs.h"
#include "Kernels/Kernels.h"
#include "Solver.h"

#include <nvtx3/nvToolsExt.h>

#include <atomic>
#include <map>
#include <mutex>

namespace autochunk::rt::cuda {
namespace {

/// The steps of a profiled call, and the events before each and after the last.
struct Timeline {
  Profile steps;
  std::vector<Event> events;
};

/// Puts the steps of one call on the solver's stream.
class CudaContext final : public Context {
public:
  CudaContext(Solver &solver, Timeline *timeline)
      : solver(solver), timeline(timeline) {}
  ~CudaContext() {
    while (!regions.empty())
      leaveRegion();
  }

  /// Where the call has got to, for an error's message.
  std::string describeStep() const {
    return std::string(operation) + (*module ? " in " : "") + module;
  }

  void *stream() override { return solver.getStream(); }

  void step(const char *module, const char *operation) override {
    this->module = module;
    this->operation = operation;
    if (!timeline)
      return;
    timeline->steps.push_back(
        {module, operation, regions.empty() ? "" : regions.back(), 0, 0});
    timeline->events.push_back(recordEvent(solver.getStream()));
  }

  void enterRegion(const char *name) override {
    regions.push_back(name);
    nvtxRangePushA(name);
  }
  void leaveRegion() override {
    nvtxRangePop();
    regions.pop_back();
  }

  void checkLaunch(int32_t status) override {
    check(static_cast<cudaError_t>(status), "launch a kernel");
  }

  void conv(const ConvProblem &p, const ConvOperands &operands,
            Workspace workspace) override {
    cuda::conv(solver, p, operands, workspace);
  }
  void filterGradient(const FilterGradientProblem &p,
                      const FilterGradientOperands &operands,
                      Workspace workspace) override {
    cuda::filterGradient(solver, p, operands, workspace);
  }
  void matmul(const MatmulProblem &p, const MatmulOperands &operands,
              Workspace workspace) override {
    cuda::matmul(solver, p, operands, workspace);
  }
  void attention(const AttentionProblem &p, const AttentionOperands &operands,
                 Workspace workspace) override {
    cuda::attention(solver, p, operands, workspace);
  }
  void scan(const ScanProblem &p, const void *input, void *output,
            Workspace) override {
    checkLaunch(launchScan(p, input, output, solver.getStream()));
  }
  void argsort(const ArgsortProblem &p, const void *input, void *output,
               Workspace workspace) override {
    checkLaunch(
        launchArgsort(p, input, output, workspace.data, solver.getStream()));
  }
  void scatter(const ScatterProblem &p, const ScatterOperands &operands,
               Workspace) override {
    checkLaunch(launchScatter(p, operands, solver.getStream()));
  }

private:
  Solver &solver;
  Timeline *timeline;
  const char *module = "", *operation = "the first step";
  std::vector<const char *> regions;
};

/// Lets this thread set up libraries while some stream is capturing.
class RelaxedCapture {
public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode); }

private:
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
};

class CudaExecutor final : public Executor {
public:
  CudaExecutor(Program *program, Arity arity, int device, std::string platform)
      : program(program), arity(arity), device(device),
        solver(std::move(platform)) {
    void *words = nullptr;
    check(cudaHostAlloc(&words, sizeof(Faults),
                        cudaHostAllocMapped | cudaHostAllocPortable),
          "allocate pinned memory");
    faults.reset(new (words) Faults());
  }

  ~CudaExecutor() override {
    // Calls in flight use the plans, and the program's kernels.
    scope.emplace(device);
    cudaDeviceSynchronize();
  }

  void run(Arguments arguments, Stream rawStream, Profile *profile) override {
    auto *stream = static_cast<cudaStream_t>(rawStream);
    DeviceScope onDevice(device);
    RelaxedCapture relaxed;
    std::scoped_lock lock(mutex);

    bool capturing = isCapturing(stream);
    if (capturing && profile)
      throw Error(AUTOCHUNK_INVALID_ARGUMENT,
                  "cannot profile a call on a stream that is capturing");
    // Tuning spoils the arena, which one pass alone could not fill again.
    if (!capturing && !isTuned && arguments.phase == Phase::Whole) {
      arguments.indexFault = &faults->whileTuning;
      enqueue(arguments, stream, /*tune=*/true);
      isTuned = true;
    }

    arguments.indexFault = &faults->real;
    if (profile)
      return runProfiled(arguments, stream, *profile);
    if (capturing || !usesGraphs)
      return enqueue(arguments, stream);
    launch(graphs[arguments.phase].get(
               getAddresses(arguments), stream,
               [&](cudaStream_t to) { enqueue(arguments, to); }),
           stream);
  }

  int32_t takeFault() override {
    std::atomic_ref word(faults->real);
    return word.load() != 0 ? word.exchange(0) : 0;
  }

private:
  void enqueue(const Arguments &arguments, cudaStream_t stream,
               bool tune = false, Timeline *timeline = nullptr) {
    solver.begin(stream, tune);
    CudaContext context(solver, timeline);
    try {
      program(context, arguments);
    } catch (const Error &error) {
      throw Error(error.getStatus(), error.what(), " (at ",
                  context.describeStep(), ")");
    }
    if (timeline)
      timeline->events.push_back(recordEvent(stream));
  }

  static void launch(cudaGraphExec_t graph, cudaStream_t stream) {
    check(cudaGraphLaunch(graph, stream), "launch a CUDA graph");
  }

  /// In a graph, a step's time is free of the host's time to enqueue it.
  void runProfiled(const Arguments &arguments, cudaStream_t stream,
                   Profile &profile) {
    Timeline timeline;
    auto record = [&](cudaStream_t to) {
      enqueue(arguments, to, /*tune=*/false, &timeline);
    };
    if (usesGraphs)
      launch(instantiate(graphs[arguments.phase].capture(record)).get(),
             stream);
    else
      record(stream);
    check(cudaStreamSynchronize(stream), "finish the call");

    const std::vector<Event> &events = timeline.events;
    for (size_t i = 0; i < timeline.steps.size(); ++i) {
      StepProfile &step = profile.emplace_back(std::move(timeline.steps[i]));
      step.startSeconds = secondsBetween(events[0], events[i]);
      step.seconds = secondsBetween(events[i], events[i + 1]);
    }
  }

  GraphCache::Addresses getAddresses(const Arguments &arguments) const {
    GraphCache::Addresses addresses{arguments.arena};
    std::copy_n(arguments.outputs, arity.outputs, back_inserter(addresses));
    std::copy_n(arguments.inputs, arity.inputs, back_inserter(addresses));
    std::copy_n(arguments.weights, arity.weights, back_inserter(addresses));
    return addresses;
  }

  /// Host memory that kernels write. The tuning run computes on spoilt values,
  /// so its faults mean nothing.
  struct Faults {
    int32_t real = 0, whileTuning = 0;
  };

  /// Keeps the device current while the members below are destroyed.
  std::optional<DeviceScope> scope;
  Program *program;
  Arity arity;
  int device;
  bool usesGraphs = getSetting("AUTOCHUNK_CUDA_GRAPHS") != "0";
  Owned<Faults *, cudaFreeHost> faults;

  /// Guards what follows, while a call is enqueued.
  std::mutex mutex;
  bool isTuned = false;
  Solver solver;
  std::map<Phase, GraphCache> graphs;
};

} // namespace

std::unique_ptr<Executor> createExecutor(Program *program, Arity arity,
                                         int device, std::string platform) {
  DeviceScope onDevice(device);
  return std::make_unique<CudaExecutor>(program, arity, device,
                                        std::move(platform));
}

} // namespace autochunk::rt::cuda
