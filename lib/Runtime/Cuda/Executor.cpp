//===- Executor.cpp - Runs one program on a GPU ---------------------------===//

#include "Executor.h"
#include "FaultWords.h"
#include "Generated.h"
#include "Graphs.h"
#include "Link.h"
#include "Solver.h"

#include <nvtx3/nvToolsExt.h>

#include <array>
#include <atomic>
#include <bit>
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
  CudaContext(Solver &solver, Link &link, Timeline *timeline)
      : solver(solver), link(link), timeline(timeline) {}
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

  void launch(Kernel kernel, const Geometry &geometry,
              const void *arguments) override {
    link.noteStep();
    launchKernel(kernel, geometry, arguments, solver.getStream());
  }

  void copy(void *to, const void *from, int64_t bytes) override {
    link.noteStep();
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice,
                          solver.getStream()),
          "copy a tensor");
  }

  void upload(int64_t channel, void *to, const void *host, const Slice &slice,
              Start start) override {
    link.upload(channel,
                {Direction::Up, toBytes(host), toBytes(to), Rows(slice)},
                start);
  }
  void download(int64_t channel, void *host, const void *from,
                const Slice &slice) override {
    link.download(channel,
                  {Direction::Down, toBytes(host), toBytes(from), Rows(slice)});
  }
  void wait(int64_t channel) override {
    if (timeline)
      timeline->steps.back().isWait = true;
    link.wait(channel);
  }
  void release(int64_t channel, void *, int64_t) override {
    link.release(channel);
  }

  void solve(const Problem &problem, const void *const *pointers,
             Workspace workspace) override {
    link.noteStep();
    visitCall(problem, pointers, [&](const auto &typed, const auto &operands) {
      run(solver, typed, operands, workspace);
    });
  }

private:
  static char *toBytes(const void *memory) {
    return static_cast<char *>(const_cast<void *>(memory));
  }

  Solver &solver;
  Link &link;
  Timeline *timeline;
  const char *module = "", *operation = "the first step";
  std::vector<const char *> regions;
};

/// The end of the latest work on each stream. Waiting for these, unlike waiting
/// for the device, is allowed while a stream is capturing.
class WorkInFlight {
public:
  ~WorkInFlight() { finish(); }

  void finish() {
    for (const auto &[stream, end] : ends)
      cudaEventSynchronize(end.get());
  }

  /// Marks the end of `stream` when the result goes out of scope.
  auto track(cudaStream_t stream) {
    if (!ends.contains(stream)) {
      std::erase_if(ends, [](const auto &entry) {
        return cudaEventQuery(entry.second.get()) == cudaSuccess;
      });
      ends.emplace(stream, createMarker());
    }
    auto mark = [stream](cudaEvent_t end) { cudaEventRecord(end, stream); };
    return std::unique_ptr<CUevent_st, decltype(mark)>(ends[stream].get(),
                                                       mark);
  }

private:
  std::map<cudaStream_t, Event> ends;
};

class CudaExecutor final : public Executor {
public:
  CudaExecutor(Program program, HostNeeds needs, int device,
               std::string platform, CaptureGate &gate)
      : program(std::move(program)), device(device), gate(gate),
        solver(std::move(platform)), host(std::move(needs)) {}

  void run(Arguments arguments, Stream rawStream, Profile *profile,
           CallOptions options) override {
    auto *stream = static_cast<cudaStream_t>(rawStream);
    DeviceScope onDevice(device);
    RelaxedCapture relaxed;
    std::unique_lock lock(mutex);
    solver.setDeterministic(options.isDeterministic);
    arguments.fault = lateFault.get();
    host.prepare(arguments);

    if (isCapturing(stream)) {
      if (profile)
        throw Error(AUTOCHUNK_INVALID_ARGUMENT,
                    "cannot profile a call on a stream that is capturing");
      retainInCapture(stream, token);
      auto turn = host.takeTurn(stream);
      return enqueue(arguments, stream, Tuning::Never);
    }
    if (!options.waitsForFaults)
      return start(arguments, stream, profile);

    // Each call that waits has its own word. The last to come back is the next
    // to go, so one thread's calls find their graphs again.
    if (idleWords.empty())
      idleWords.push_back(FaultWords::borrow());
    FaultWords::Word word = std::move(idleWords.back());
    idleWords.pop_back();
    arguments.fault = word.get();
    try {
      start(arguments, stream, profile);
    } catch (...) {
      cudaStreamSynchronize(stream);
      throw;
    }
    lock.unlock();
    check(cudaStreamSynchronize(stream), "finish the call");
    int32_t fault = std::exchange(*word, 0);
    lock.lock();
    idleWords.push_back(std::move(word));
    if (fault != 0)
      throw Fault(fault);
  }

  bool isCaptured() override { return token.use_count() > 1; }

  void releaseHostMemory() override {
    std::scoped_lock lock(mutex);
    if (!host.isUsed())
      return;
    inFlight.finish();
    host.release();
  }

  std::string getPinningRefusal() override {
    std::scoped_lock lock(mutex);
    return host.getPinningRefusal();
  }

  int32_t takeFault() override {
    std::atomic_ref word(*lateFault);
    return word.load() != 0 ? word.exchange(0) : 0;
  }

private:
  /// Enqueues a call on a stream that is not capturing.
  void start(const Arguments &arguments, cudaStream_t stream,
             Profile *profile) {
    auto tracked = inFlight.track(stream);
    auto turn = host.takeTurn(stream);
    // Tuning spoils the arena, which one pass alone could not fill again.
    if (bool &isTuned = tuned[solver.isDeterministic()];
        !isTuned && arguments.phase == Phase::Whole) {
      try {
        isTuned = !profile && replay(arguments, stream, Tuning::Ask);
        if (isTuned)
          return;
        isTuned = host.isUsed() && knowsEveryProblem(arguments);
      } catch (const Untuned &) {
        log("some problems are new, so their plans are timed");
      }
      if (!isTuned) {
        Arguments rehearsal = arguments;
        rehearsal.fault = ignoredFault.get();
        rehearsal.isRehearsal = true;
        enqueue(rehearsal, stream, Tuning::Now);
      }
      isTuned = true;
    }
    if (profile)
      runProfiled(arguments, stream, *profile);
    else if (!replay(arguments, stream, Tuning::Never))
      enqueue(arguments, stream, Tuning::Never);
  }

  /// Launches the call as a graph, or returns false and enqueues nothing.
  bool replay(const Arguments &arguments, cudaStream_t stream, Tuning tuning) {
    auto record = [&](cudaStream_t to) { enqueue(arguments, to, tuning); };
    cudaGraphExec_t graph =
        canRecord() ? getGraphs(arguments.phase)
                          .get(getAddresses(arguments), stream, record)
                    : nullptr;
    if (graph)
      launch(graph, stream);
    return graph != nullptr;
  }

  /// A call with transfers has no graph. The link sets its pace, and a replay
  /// can crash the driver once the caller has made its stream and memory anew.
  bool canRecord() const { return usesGraphs && !host.isUsed(); }

  /// Records a call with transfers only to ask, as a rehearsal would double its
  /// time. Without a ring, the driver's own staging cannot be recorded.
  bool knowsEveryProblem(const Arguments &arguments) {
    return usesGraphs && (host.isPinned() || !host.getStaging().up.empty()) &&
           getGraphs(Phase::Whole).capture([&](cudaStream_t to) {
             enqueue(arguments, to, Tuning::Ask);
           });
  }

  GraphCache &getGraphs(Phase phase) {
    return graphs.try_emplace({phase, solver.isDeterministic()}, gate)
        .first->second;
  }

  void enqueue(const Arguments &arguments, cudaStream_t stream, Tuning tuning,
               Timeline *timeline = nullptr) {
    Stopwatch stopwatch("walking the program");
    solver.begin(stream, tuning);
    Link link(linkResources, stream, host.getStaging());
    CudaContext context(solver, link, timeline);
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
      timeline = {};
      enqueue(arguments, to, Tuning::Never, &timeline);
    };
    if (Graph graph =
            canRecord() ? getGraphs(arguments.phase).capture(record) : nullptr)
      launch(instantiate(graph).get(), stream);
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

  /// All that a graph has built in.
  static GraphCache::Addresses getAddresses(const Arguments &arguments) {
    GraphCache::Addresses addresses{arguments.arena, arguments.fault};
    std::ranges::copy(arguments.outputs, back_inserter(addresses));
    std::ranges::copy(arguments.inputs, back_inserter(addresses));
    std::ranges::copy(arguments.weights, back_inserter(addresses));
    for (int64_t value : arguments.values)
      addresses.push_back(std::bit_cast<const void *>(value));
    return addresses;
  }

  Stopwatch lifetime{"a program's life"};
  Program program;
  int device;
  CaptureGate &gate;
  bool usesGraphs = getSetting("AUTOCHUNK_CUDA_GRAPHS") != "0";
  /// Each graph of a caller's that has captured the program holds a copy.
  std::shared_ptr<void> token = std::make_shared<char>();
  /// For calls that do not wait, and for tuning, whose faults mean nothing.
  FaultWords::Word lateFault = FaultWords::borrow(),
                   ignoredFault = FaultWords::borrow();

  /// Guards what follows, while a call is enqueued.
  std::mutex mutex;
  std::vector<FaultWords::Word> idleWords;
  Solver solver;
  HostMemory host;
  LinkResources linkResources;
  /// Deterministic calls have plans and graphs of their own.
  std::array<bool, 2> tuned = {};
  std::map<std::pair<Phase, bool>, GraphCache> graphs;
  /// It is destroyed first, and that waits for the calls that use the rest.
  WorkInFlight inFlight;
};

} // namespace

std::unique_ptr<Executor> createExecutor(Program program, HostNeeds needs,
                                         int device, std::string platform,
                                         CaptureGate &gate) {
  DeviceScope onDevice(device);
  RelaxedCapture relaxed;
  return std::make_unique<CudaExecutor>(std::move(program), std::move(needs),
                                        device, std::move(platform), gate);
}

} // namespace autochunk::rt::cuda
