//===- Runner.cpp - Run, time and check a model ---------------------------===//

#include "Runner.h"

#include "Bench.h"
#include "Profile.h"

#include "Runtime/System/Process.h"
#include "Tensors.h"

namespace autochunk::run {

using rt::Error;
using Tensors = std::vector<rt::HostTensor>;

using Flags = std::vector<std::string>;

static void compile(const rt::Path &source, const rt::Path &folder,
                    const Options &options, Flags flags) {
  rt::Path compiler = rt::getInstallPrefix() / "bin" / "autochunk-compile";
  if (!rt::findProgram(compiler))
    throw Error(AUTOCHUNK_UNAVAILABLE, "only compiled models run without ",
                compiler.string());
  flags.insert(flags.begin(),
               {compiler, "--json", "-o", folder,
                "--device-index=" + std::to_string(options.deviceIndex)});
  if (!options.device.empty())
    flags.push_back("--target=" + options.device);
  if (options.randomWeights || !options.weights.empty())
    flags.emplace_back("--no-weights");
  flags.insert(flags.end(), {"--", source});
  if (auto [exitCode, output] = rt::runProcess(flags); exitCode != 0)
    throw CompileFailure(exitCode, output);
}

/// The compiler's report, which a deployed model may have been stripped of.
static rt::Json readReport(const rt::Path &folder) {
  rt::Path path = folder / rt::files::kReport;
  if (!std::filesystem::exists(path))
    return rt::Json::object();
  rt::MappedFile file(path);
  return rt::blame(path, [&] {
    return rt::readJson(file.getBytes(),
                        [](rt::Json report) { return report; });
  });
}

static void loadWeights(rt::Model &model, const Options &options) {
  if (options.randomWeights) {
    model.loadWeights([&](const rt::TensorSlot &slot) {
      return makeWeight(slot, options.seed);
    });
  } else if (options.weights.empty()) {
    model.loadWeights(std::nullopt);
  } else {
    model.loadWeights(rt::Path(options.weights));
  }
}

namespace {
struct LoadedModel {
  std::unique_ptr<rt::Model> model;
  rt::Json report;
};
} // namespace

/// Compiles `path` first if it is a file. That leaves nothing on the disk, so a
/// long run may be interrupted.
static LoadedModel load(rt::Path path, const Options &options, Flags flags) {
  std::optional<rt::TemporaryFolder> scratch;
  if (std::filesystem::is_regular_file(path)) {
    rt::Path source =
        std::exchange(path, scratch.emplace().getPath() / "model");
    flags.insert(flags.end(), options.compileFlags.begin(),
                 options.compileFlags.end());
    compile(source, path, options, flags);
  }
  auto model = std::make_unique<rt::Model>(path, options.deviceIndex);
  loadWeights(*model, options);
  return {std::move(model), readReport(path)};
}

static Tensors getInputs(const rt::Manifest &manifest, const Options &options) {
  auto paths = assignFiles(options.inputs, manifest.inputs, "input");
  Tensors inputs;
  for (const rt::TensorSlot &slot : manifest.inputs) {
    const std::string &path = paths[inputs.size()];
    inputs.push_back(path.empty()
                         ? makeInput(slot, options.seed, options.integerRange)
                         : readInput(path, slot));
  }
  return inputs;
}

/// Empty for an output that has no `--expect`.
static std::vector<std::optional<rt::HostTensor>>
getExpected(const rt::Manifest &manifest, const Options &options) {
  auto paths = assignFiles(options.expected, manifest.outputs, "output");
  std::vector<std::optional<rt::HostTensor>> expected(paths.size());
  for (size_t i = 0; i < paths.size(); ++i)
    if (!paths[i].empty())
      expected[i] = readExpected(paths[i], manifest.outputs[i]);
  return expected;
}

static int64_t getTotalBytes(const std::vector<rt::TensorSlot> &slots,
                             bool onHost = false) {
  int64_t bytes = 0;
  for (const rt::TensorSlot &slot : slots)
    bytes += slot.isOnHost == onHost ? slot.type.getBytes() : 0;
  return bytes;
}

/// Measures the model, and sets what was planned beside that.
static Tensors measure(Bench &bench, const rt::Manifest &manifest,
                       const rt::Json &report, Results &results) {
  auto get = [&](const char *key) {
    return report.contains(key) && report[key].is_number() ? report[key]
                                                           : rt::Json();
  };
  Tensors outputs = bench.measure(results);
  Results &memory = results["memory"];
  int64_t outputBytes = getTotalBytes(manifest.outputs);
  memory["planned_bytes"] = get("peak_bytes").is_null()
                                ? rt::Json(manifest.arenaBytes + outputBytes)
                                : get("peak_bytes");
  memory["limit_bytes"] = get("limit_bytes");
  memory["unchunked_bytes"] = get("unchunked_bytes");
  memory["arena_bytes"] = manifest.arenaBytes;
  memory["output_bytes"] = outputBytes;
  memory["input_bytes"] = getTotalBytes(manifest.inputs);
  memory["weight_bytes"] = getTotalBytes(manifest.weights);
  if (int64_t bytes = getTotalBytes(manifest.inputs, /*onHost=*/true) +
                      getTotalBytes(manifest.weights, /*onHost=*/true) +
                      getTotalBytes(manifest.outputs, /*onHost=*/true);
      bytes > 0 || manifest.getHostBytes() > 0) {
    memory["host_tensor_bytes"] = bytes;
    memory["host_bytes"] = manifest.getHostBytes();
    memory["kept_bytes"] = get("kept_bytes");
    results["link"] = {{"upload_bytes", get("upload_bytes")},
                       {"download_bytes", get("download_bytes")}};
    // The limit covers the weights that are kept, which were loaded earlier.
    if (rt::Json kept = get("kept_bytes"); !kept.is_null())
      memory["measured_bytes"] =
          memory["measured_bytes"].get<int64_t>() + kept.get<int64_t>();
  }

  Results &time = results["time"];
  if (rt::Json seconds = get("seconds"); !seconds.is_null())
    time["estimated_ms"] = 1e3 * seconds.get<double>();
  if (rt::Json flops = get("flops"); !flops.is_null()) {
    results["flops"] = flops;
    results["tflops_per_second"] =
        1e-9 * flops.get<double>() / time["device_ms"].get<double>();
  }
  return outputs;
}

static double getDefaultTolerance(rt::DType type) {
  switch (type) {
  case rt::DType::F64:
    return 1e-8;
  case rt::DType::F32:
    return 1e-4;
  case rt::DType::F16:
    return 1e-2;
  case rt::DType::BF16:
    return 5e-2;
  default:
    return 0;
  }
}

static void addCheck(Results &results, const rt::TensorSlot &slot,
                     const char *against, Difference difference,
                     const Options &options) {
  double tolerance =
      options.tolerance.value_or(getDefaultTolerance(slot.type.getElement()));
  bool passed = difference.relativeL2 <= tolerance;
  results["checks"].push_back({{"output", slot.name},
                               {"against", against},
                               {"relative_l2", difference.relativeL2},
                               {"max_abs", difference.maxAbsolute},
                               {"tolerance", tolerance},
                               {"passed", passed}});
  if (!passed)
    results["passed"] = false;
}

static void compareWithBaseline(const rt::Manifest &manifest,
                                const Tensors &inputs, const Tensors &outputs,
                                Options options, Results &results) {
  options.device = spell(manifest.target.device);
  auto [model, report] =
      load(options.compare ? options.model : options.baseline, options,
           /*flags=*/{});
  const rt::Manifest &other = model->getManifest();
  constexpr auto kType = &rt::TensorSlot::type;
  if (!std::ranges::equal(manifest.inputs, other.inputs, {}, kType, kType) ||
      !std::ranges::equal(manifest.outputs, other.outputs, {}, kType, kType))
    throw Error(AUTOCHUNK_INVALID_ARGUMENT, options.baseline,
                " has other inputs or outputs than ", options.model);
  Bench bench(*model, inputs, options);
  Tensors expected = measure(bench, other, report, results["baseline"]);
  // The first model has already paid for most of that.
  results["baseline"]["memory"].erase("library_bytes");
  for (size_t i = 0; i < outputs.size(); ++i)
    addCheck(results, manifest.outputs[i], "baseline",
             compare(outputs[i], expected[i]), options);
}

static void refuseCompileFlags(const Options &options) {
  for (const Flags &flags : {options.limitFlags, options.compileFlags})
    if (!flags.empty())
      throw Error(AUTOCHUNK_INVALID_ARGUMENT, options.model,
                  " is already compiled, so ", flags[0], " cannot apply to it");
  if (options.compare)
    throw Error(
        AUTOCHUNK_INVALID_ARGUMENT,
        "--compare needs the .mlir or .onnx file; for a compiled model, "
        "name the unchunked one with --baseline");
}

Results runModel(const Options &options) {
  if (std::filesystem::is_directory(options.model))
    refuseCompileFlags(options);
  auto [model, report] = load(options.model, options, options.limitFlags);
  const rt::Manifest manifest = model->getManifest();
  std::string_view target = spell(manifest.target.device);
  if (!options.device.empty() && options.device != target)
    throw Error(AUTOCHUNK_INCOMPATIBLE, options.model, " was compiled for ",
                target, ", not for ", options.device);

  Tensors inputs = getInputs(manifest, options);
  auto expected = getExpected(manifest, options);
  auto outputPaths = assignFiles(options.outputs, manifest.outputs, "output");

  rt::DeviceInfo device = model->getBackend().getInfo();
  Results results = {{"model", options.model},
                     {"device",
                      {{"target", target},
                       {"name", device.name},
                       {"libraries", device.libraries}}},
                     {"passed", true},
                     {"checks", Results::array()}};
  Tensors outputs;
  {
    Bench bench(*model, inputs, options);
    outputs = measure(bench, manifest, report, results);
    if (options.streams > 1)
      results["streams"] = bench.measureStreams();
    if (options.profile) {
      rt::Profile profile = bench.profile();
      results["profile"] = summarize(profile);
      if (results.contains("link"))
        results["link"]["waiting_ms"] = 1e3 * getWaitingSeconds(profile);
      results["trace"] = options.trace;
      rt::writeFile(options.trace, rt::toText(toTrace(profile, device.name)));
    }
  }
  model.reset(); // The baseline needs the room.

  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!outputPaths[i].empty())
      writeOutput(outputPaths[i], outputs[i]);
    if (const auto &wanted = expected[i])
      addCheck(results, manifest.outputs[i], "expected",
               compare(outputs[i], *wanted), options);
  }
  if (options.compare || !options.baseline.empty())
    compareWithBaseline(manifest, inputs, outputs, options, results);
  return results;
}

} // namespace autochunk::run
