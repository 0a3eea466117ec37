//===- Main.cpp - autochunk-run -------------------------------------------===//

#include "Runner.h"

#include "Runtime/Backend/Machines.h"

#include <CLI/CLI.hpp>
#include <iostream>

using namespace autochunk;

enum ExitCode : uint8_t {
  Success = 0,
  Failure = 1,
  Mismatch = 2,
  Unavailable = 4
};

static void addCompileOptions(CLI::App &app, run::Options &options) {
  auto *group = app.add_option_group("Compiling a .mlir or .onnx model");
  auto forward = [&](const std::string &name, std::vector<std::string> &flags,
                     const char *help) {
    return group->add_option(name)->description(help)->type_name("TEXT")->each(
        [name, &flags](const std::string &value) {
          flags.push_back(name + '=' + value);
        });
  };
  forward("--max-memory", options.limitFlags,
          "Such as 512MiB, 40%, min or auto");
  forward("--max-slowdown", options.limitFlags,
          "How much slower a `min` plan may be");
  forward("--on-host", options.limitFlags,
          "Any of weights, inputs and outputs, with commas");
  forward("--max-host-memory", options.limitFlags,
          "For spills and staging, such as 32GiB, 0 or auto");
  forward("--machine", options.compileFlags,
          "Plan for the machine that this JSON file describes");
  forward("--dim", options.compileFlags,
          "Bind a symbolic dimension, as NAME=SIZE")
      ->take_all();
  for (const char *name : {"--conv-tf32", "--matmul-tf32"})
    group->add_flag_callback(
        name, [name, &options] { options.compileFlags.emplace_back(name); },
        "Allow TF32");
}

static void addOptions(CLI::App &app, run::Options &options) {
  auto addFiles = [&](const char *name, std::vector<std::string> &files,
                      const char *help) {
    app.add_option(name, files, help)
        ->type_name("[NAME=]FILE")
        ->allow_extra_args(false);
  };
  auto atLeast = [](int least) {
    return CLI::Range(least, INT32_MAX).description("");
  };
  auto *model = app.add_option("model", options.model,
                               "A compiled model, or a .mlir or .onnx file");
  app.add_flag("--describe-machine", options.describesMachine,
               "Print the JSON that --machine reads, and run no model")
      ->excludes(model);
  app.add_option("--device,--target", options.device,
                 "The default is cuda where a GPU is usable")
      ->check(CLI::IsMember({"cpu", "cuda"}));
  app.add_option("--device-index", options.deviceIndex, "Which GPU")
      ->check(atLeast(0));

  addFiles("--input", options.inputs, "An input's .npy; the others are seeded");
  addFiles("--output", options.outputs, "Write an output as .npy");
  addFiles("--expect", options.expected, "Compare an output with a .npy");
  auto *weights = app.add_option("--weights", options.weights,
                                 "A safetensors file or sharded index");
  app.add_flag("--random-weights", options.randomWeights, "Use seeded weights")
      ->excludes(weights);
  app.add_option("--seed", options.seed, "The seed of inputs and weights");
  app.add_option("--integer-range", options.integerRange,
                 "Seeded integers are below this")
      ->check(atLeast(1))
      ->capture_default_str();

  app.add_option("--warmup", options.warmup, "Untimed calls")
      ->check(atLeast(0))
      ->capture_default_str();
  app.add_option("--iterations", options.iterations, "Timed calls")
      ->check(atLeast(1))
      ->capture_default_str();
  app.add_option("--streams", options.streams,
                 "Measure throughput on 1 to this many streams")
      ->check(CLI::Range(1, 256));
  app.add_flag("--poison", options.poison,
               "Fill the arena and the outputs with NaN first");
  auto *baseline =
      app.add_option("--baseline", options.baseline, "Compare with this model");
  app.add_flag("--compare", options.compare,
               "Compare with the unchunked program")
      ->excludes(baseline);
  app.add_option_function<double>(
         "--tolerance", [&](double value) { options.tolerance = value; },
         "The largest relative L2 error that passes")
      ->check(CLI::NonNegativeNumber);
  auto *profile = app.add_flag("--profile", options.profile,
                               "Time each step, and write a trace");
  app.add_option("--trace", options.trace, "Where the trace goes")
      ->needs(profile)
      ->capture_default_str();
}

static rt::Machine describeMachine(const run::Options &options) {
  try {
    if (options.device != "cpu")
      return rt::describeMachine(rt::Device::Cuda, options.deviceIndex);
  } catch (const rt::Error &error) {
    if (!options.device.empty() || options.deviceIndex != 0 ||
        error.getStatus() != AUTOCHUNK_UNAVAILABLE)
      throw;
  }
  return rt::describeMachine(rt::Device::Cpu, options.deviceIndex);
}

/// Prints what is asked for, and returns whether every check passed.
static bool print(const run::Options &options, bool json) {
  if (options.describesMachine) {
    std::cout << describeMachine(options).print();
    return true;
  }
  run::Results results = run::runModel(options);
  if (json)
    std::cout << rt::toText(results, /*indent=*/2) << '\n';
  else
    run::printResults(std::cout, results);
  return results["passed"].get<bool>();
}

static int reportFailure(const std::exception &exception, bool json) {
  const auto *error = dynamic_cast<const rt::Error *>(&exception);
  bool isUnavailable = error && error->getStatus() == AUTOCHUNK_UNAVAILABLE;
  std::cerr << "autochunk-run: error: " << exception.what() << '\n';
  if (json)
    std::cout << rt::toText(run::Results{
                     {"error", isUnavailable ? "unavailable" : "failed"},
                     {"message", exception.what()}})
              << '\n';
  return isUnavailable ? Unavailable : Failure;
}

// NOLINTNEXTLINE(bugprone-exception-escape): only if printing an error fails.
int main(int argc, char **argv) {
  bool json = false;
  try {
    run::Options options;
    CLI::App app("Runs, times and checks a model", "autochunk-run");
    app.set_version_flag("--version", "AutoChunk " AUTOCHUNK_VERSION);
    addOptions(app, options);
    app.add_flag("--json", json, "Print the results as JSON");
    addCompileOptions(app, options);
    try {
      app.parse(argc, argv);
      if (!options.describesMachine && app.count("model") == 0)
        throw CLI::RequiredError("model");
    } catch (const CLI::ParseError &error) {
      return app.exit(error) == 0 ? Success : Failure;
    }

    bool passed = print(options, json);
    if (!std::cout.flush())
      throw rt::Error(AUTOCHUNK_IO_ERROR, "cannot write the results");
    return passed ? Success : Mismatch;
  } catch (const run::CompileFailure &failure) {
    if (json)
      std::cout << failure.json;
    return failure.exitCode;
  } catch (const std::exception &exception) {
    return reportFailure(exception, json);
  }
}
