//===- Bench.cpp - Measuring a model on its device ------------------------===//

#include "Bench.h"

#include "Runtime/System/Host.h"

#include <chrono>
#include <future>
#include <list>
#include <malloc.h>

namespace autochunk::run {

using Clock = std::chrono::steady_clock;

static double getMillisecondsSince(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start)
      .count();
}

static double getMedian(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

/// A stream, with the arena and the outputs of its calls.
class Bench::Lane {
public:
  explicit Lane(Bench &bench)
      : bench(bench), manifest(bench.model.getManifest()),
        results(rt::allocateTensors(manifest.outputs)),
        outputs(bench.backend, manifest.outputs),
        arena(bench.backend, {&manifest.arenaBytes, 1}),
        stream(bench.backend.createStream()) {
    outputs.collectIn(results);
  }
  Lane(const Lane &) = delete;
  ~Lane() { bench.backend.destroyStream(stream); }

  /// All ones are NaN in every float type, and a bad size or index.
  void poisonIfAsked() {
    if (!bench.options.poison)
      return;
    for (const rt::DeviceBuffers *memory :
         {&outputs.getDeviceBuffers(), &arena})
      if (memory->getBytes() > 0)
        bench.backend.fill(memory->getPointers().front(), 0xff,
                           memory->getBytes());
    for (rt::HostTensor &result : results)
      std::ranges::fill(result.data, std::byte{0xff});
  }

  void enqueue(rt::Profile *profile = nullptr) {
    autochunk_call call = {};
    call.inputs = bench.inputs.getPointers().data();
    call.num_inputs = manifest.inputs.size();
    call.outputs = outputs.getPointers().data();
    call.num_outputs = manifest.outputs.size();
    call.arena = arena.getPointers().front();
    call.arena_bytes = manifest.arenaBytes;
    call.stream = stream;
    bench.model.run(call, profile);
  }

  void wait() {
    bench.backend.synchronize(stream);
    bench.model.check();
  }

  void run(int times) {
    poisonIfAsked();
    for (int i = 0; i < times; ++i)
      enqueue();
    wait();
  }

  /// The lane is then of no more use.
  std::vector<rt::HostTensor> takeOutputs() {
    outputs.fetch();
    return std::move(results);
  }

  rt::Stream getStream() const { return stream; }

  std::string getPinningRefusal() const {
    return std::max({bench.model.getPinningRefusal(),
                     bench.inputs.getPinningRefusal(),
                     outputs.getPinningRefusal()});
  }

private:
  Bench &bench;
  const rt::Manifest &manifest;
  std::vector<rt::HostTensor> results;
  rt::SlotBuffers outputs;
  const rt::DeviceBuffers arena;
  rt::Stream stream;
};

Bench::Bench(rt::Model &model, const std::vector<rt::HostTensor> &tensors,
             const Options &options)
    : model(model), backend(model.getBackend()), options(options),
      inputs(backend, model.getManifest().inputs) {
  for (size_t i = 0; i < tensors.size(); ++i)
    inputs.put(i, tensors[i].data.data());
}

/// Only differences between two of these mean anything.
int64_t Bench::getUsedBytes() const {
  if (model.getManifest().target.device == rt::Device::Cuda)
    return -backend.getFreeBytes();
  malloc_trim(0);
  return rt::getResidentBytes();
}

std::vector<rt::HostTensor> Bench::measure(Results &results) {
  // The first calls make library handles and plans, which lie outside the
  // limit.
  const int64_t cold = getUsedBytes();
  double firstCall = 0;
  if (options.warmup > 0) {
    Lane lane(*this);
    Clock::time_point start = Clock::now();
    lane.run(1);
    firstCall = getMillisecondsSince(start);
  }
  const int64_t warm = getUsedBytes();

  Lane lane(*this);
  int64_t unused = warm;
  // The CPU's resident memory holds the lane's results on the host, too.
  if (model.getManifest().target.device == rt::Device::Cpu)
    for (const rt::TensorSlot &slot : model.getManifest().outputs)
      unused += slot.type.getBytes();
  lane.run(options.warmup - 1);
  std::vector<double> device, dispatch, wall;
  for (int i = 0; i < options.iterations; ++i) {
    lane.poisonIfAsked();
    Clock::time_point start = Clock::now();
    device.push_back(1e3 * backend.time(lane.getStream(), [&] {
      Clock::time_point called = Clock::now();
      lane.enqueue();
      dispatch.push_back(getMillisecondsSince(called));
    }));
    wall.push_back(getMillisecondsSince(start));
    model.check();
  }

  results["memory"]["measured_bytes"] =
      std::max<int64_t>(getUsedBytes() - unused, 0);
  results["memory"]["library_bytes"] =
      options.warmup > 0 ? Results(std::max<int64_t>(warm - cold, 0)) : nullptr;
  results["time"] = {
      {"iterations", options.iterations},
      {"device_ms", getMedian(device)},
      {"min_device_ms", std::ranges::min(device)},
      {"max_device_ms", std::ranges::max(device)},
      {"dispatch_ms", getMedian(dispatch)},
      {"wall_ms", getMedian(wall)},
      {"first_call_ms", options.warmup > 0 ? firstCall : wall[0]}};
  if (std::string refusal = lane.getPinningRefusal(); !refusal.empty())
    results["pinning_refusal"] = refusal;
  return lane.takeOutputs();
}

Results Bench::measureStreams() {
  Results rows = Results::array();
  std::list<Lane> lanes;
  for (int count = 1; count <= options.streams; ++count) {
    lanes.emplace_back(*this).run(options.warmup);
    Clock::time_point start = Clock::now();
    std::vector<std::future<void>> threads;
    for (Lane &lane : lanes)
      threads.push_back(std::async(std::launch::async,
                                   [&] { lane.run(options.iterations); }));
    for (std::future<void> &thread : threads)
      thread.get();
    double rate =
        1e3 * count * options.iterations / getMillisecondsSince(start);
    double single =
        rows.empty() ? rate : rows[0]["calls_per_second"].get<double>();
    rows.push_back({{"streams", count},
                    {"calls_per_second", rate},
                    {"speedup", rate / single}});
  }
  return rows;
}

rt::Profile Bench::profile() {
  Lane lane(*this);
  lane.run(options.warmup);
  rt::Profile steps;
  lane.enqueue(&steps);
  lane.wait();
  return steps;
}

} // namespace autochunk::run
