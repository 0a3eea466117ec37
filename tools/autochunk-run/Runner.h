//===- Runner.h - Run, time and check a model -----------------------------===//

#ifndef AUTOCHUNK_TOOLS_AUTOCHUNK_RUN_RUNNER_H
#define AUTOCHUNK_TOOLS_AUTOCHUNK_RUN_RUNNER_H

#include "Runtime/System/Json.h"

#include <optional>
#include <string>
#include <vector>

namespace autochunk::run {

/// docs/tools.md describes each of these.
struct Options {
  std::string model, baseline;
  std::string device;
  int deviceIndex = 0;
  /// Flags for autochunk-compile. The baseline is compiled without those that
  /// limit memory or move tensors to the host.
  std::vector<std::string> compileFlags, limitFlags;
  /// Each is FILE or NAME=FILE.
  std::vector<std::string> inputs, outputs, expected;
  std::string weights;
  bool randomWeights = false;
  uint64_t seed = 0;
  int64_t integerRange = 2;
  int warmup = 2, iterations = 10, streams = 1;
  bool poison = false, compare = false, profile = false,
       describesMachine = false;
  std::optional<double> tolerance;
  std::string trace = "autochunk-trace.json";
};

/// What `--json` prints.
using Results = rt::Json;

/// autochunk-compile has failed, and has said why.
struct CompileFailure : std::exception {
  CompileFailure(int exitCode, std::string json)
      : exitCode(exitCode), json(std::move(json)) {}
  int exitCode;
  std::string json;
};

Results runModel(const Options &options);

void printResults(std::ostream &os, const Results &results);

} // namespace autochunk::run

#endif // AUTOCHUNK_TOOLS_AUTOCHUNK_RUN_RUNNER_H
