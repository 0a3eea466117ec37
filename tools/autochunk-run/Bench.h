//===- Bench.h - Measuring a model on its device --------------------------===//

#ifndef AUTOCHUNK_TOOLS_AUTOCHUNK_RUN_BENCH_H
#define AUTOCHUNK_TOOLS_AUTOCHUNK_RUN_BENCH_H

#include "Runner.h"
#include "Runtime/Model/Model.h"

namespace autochunk::run {

/// A model with its weights and inputs in place.
class Bench {
public:
  /// The `inputs` must outlive it.
  Bench(rt::Model &model, const std::vector<rt::HostTensor> &inputs,
        const Options &options);

  /// Adds "time" and "memory" to `results`, and returns the last call's
  /// outputs.
  std::vector<rt::HostTensor> measure(Results &results);

  /// The throughput of 1 to `options.streams` streams, a thread each.
  Results measureStreams();

  rt::Profile profile();

private:
  class Lane;

  int64_t getUsedBytes() const;

  rt::Model &model;
  rt::Backend &backend;
  const Options &options;
  rt::SlotBuffers inputs;
};

} // namespace autochunk::run

#endif // AUTOCHUNK_TOOLS_AUTOCHUNK_RUN_BENCH_H
