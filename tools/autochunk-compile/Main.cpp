//===- Main.cpp - autochunk-compile ---------------------------------------===//

#include "Compile.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/InitLLVM.h"
#include "llvm/Support/WithColor.h"

#include <csignal>

using namespace autochunk;
namespace cl = llvm::cl;
namespace json = llvm::json;

namespace {
struct Flags {
  CompileOptions getOptions() const;

  cl::OptionCategory category{"Options"};
  cl::opt<std::string> input{cl::Positional, cl::Required,
                             cl::desc("<model.mlir or model.onnx>"),
                             cl::cat(category)};
  cl::opt<std::string> output{"o", cl::value_desc("folder"),
                              cl::desc("Where the compiled model goes"),
                              cl::cat(category)};
  cl::opt<rt::Device> target{
      "target", cl::desc("The default is cuda where a GPU is usable"),
      cl::values(clEnumValN(rt::Device::Cuda, "cuda", "An NVIDIA GPU"),
                 clEnumValN(rt::Device::Cpu, "cpu", "The processor")),
      cl::cat(category)};
  cl::opt<std::string> maxMemory{
      "max-memory", cl::value_desc("limit"),
      cl::desc("Such as 512MiB, 1048576, 40%, min or auto"), cl::cat(category)};
  cl::opt<std::string> maxHostMemory{
      "max-host-memory", cl::value_desc("limit"),
      cl::desc("For spills and staging: such as 32GiB, 0 or auto"),
      cl::cat(category)};
  cl::list<std::string> onHost{
      "on-host", cl::CommaSeparated, cl::value_desc("weights,inputs,outputs"),
      cl::desc("Those that lie on the host"), cl::cat(category)};
  cl::opt<std::string> machine{
      "machine", cl::value_desc("file"),
      cl::desc("The description of the machine to plan for"),
      cl::cat(category)};
  cl::opt<double> maxSlowdown{
      "max-slowdown", cl::init(PipelineOptions().maxSlowdown),
      cl::desc("How much slower a `min` plan may be (default 2)"),
      cl::cat(category)};
  cl::opt<bool> convTF32{"conv-tf32", cl::desc("Allow TF32 in convolutions"),
                         cl::cat(category)};
  cl::opt<bool> matmulTF32{"matmul-tf32",
                           cl::desc("Allow TF32 in products and attention"),
                           cl::cat(category)};
  cl::list<int64_t> allocator{
      "allocator", cl::CommaSeparated, cl::Hidden,
      cl::desc("How PyTorch's allocator is set to round, as in Target.h"),
      cl::cat(category)};
  cl::opt<bool> keepWeightLayout{"keep-weight-layout",
                                 cl::desc("Keep every weight row-major"),
                                 cl::cat(category)};
  cl::opt<std::string> weights{"weights", cl::value_desc("file"),
                               cl::desc("A safetensors file or sharded index"),
                               cl::cat(category)};
  cl::opt<bool> noWeights{"no-weights", cl::desc("Read and store no weights"),
                          cl::cat(category)};
  cl::list<std::string> dimensions{
      "dim", cl::CommaSeparated, cl::value_desc("name=size"),
      cl::desc("Bind a symbolic dimension of an ONNX model"),
      cl::cat(category)};
  cl::opt<int> deviceIndex{
      "device-index",
      cl::desc("The GPU that `auto` and the default --arch refer to"),
      cl::cat(category)};
  cl::opt<std::string> arch{
      "arch", cl::desc("Such as sm_90 or x86-64-v3; this machine's by default"),
      cl::cat(category)};
  cl::opt<bool> planOnly{"plan-only",
                         cl::desc("Print the report and write no model"),
                         cl::cat(category)};
  cl::opt<std::string> html{"html", cl::value_desc("file"),
                            cl::desc("Also write the report as a web page"),
                            cl::cat(category)};
  cl::opt<bool> printJson{"json",
                          cl::desc("Print the report, or the failure, as JSON"),
                          cl::cat(category)};
  cl::opt<bool> jsonProgress{"json-progress",
                             cl::desc("Print progress as lines of JSON"),
                             cl::cat(category)};
  cl::opt<bool> quiet{"quiet",
                      cl::desc("Print no progress, and no report as text"),
                      cl::cat(category)};
};
} // namespace

CompileOptions Flags::getOptions() const {
  CompileOptions options;
  options.input = input;
  options.output = output;
  options.html = html;
  options.pipeline.maxMemory = maxMemory;
  options.pipeline.maxHostMemory = maxHostMemory;
  options.pipeline.onHost.assign(onHost.begin(), onHost.end());
  options.machine = machine;
  options.pipeline.maxSlowdown = maxSlowdown;
  options.pipeline.convTF32 = convTF32;
  options.pipeline.matmulTF32 = matmulTF32;
  options.pipeline.allocator.assign(allocator.begin(), allocator.end());
  options.pipeline.keepWeightLayout = keepWeightLayout;
  if (target.getNumOccurrences() > 0)
    options.device = target;
  options.deviceIndex = deviceIndex;
  options.arch = arch;
  options.dimensions.assign(dimensions.begin(), dimensions.end());
  options.weights = weights;
  options.noWeights = noWeights;
  options.planOnly = planOnly;
  options.quiet = quiet;
  options.jsonProgress = jsonProgress;
  return options;
}

/// Returns the exit code.
static int reportFailure(llvm::Error error, bool printJson) {
  int exitCode = 1;
  json::Object failure{{"error", "failed"}};
  std::string message = toStringWithoutConsuming(error);
  consumeError(handleErrors(
      std::move(error),
      [&](const MemoryLimitError &limit) {
        exitCode = 3;
        failure["error"] = "memory_limit";
        failure["minimum_bytes"] = limit.getMinimumBytes();
        if (limit.getHostBytes())
          failure["host_bytes"] = limit.getHostBytes();
      },
      [&](const InvalidLimitError &limit) { failure["option"] = limit.option; },
      [&](const UnavailableError &) {
        exitCode = 4;
        failure["error"] = "unavailable";
      }));
  llvm::WithColor::error(llvm::errs(), "autochunk-compile") << message << '\n';
  failure["message"] = json::isUTF8(message) ? message : json::fixUTF8(message);
  if (printJson)
    llvm::outs() << json::Value(std::move(failure)) << '\n';
  return exitCode;
}

int main(int argc, char **argv) {
  llvm::InitLLVM init(argc, argv);
  // A file that grows past `ulimit -f` is then an error, like a full disk.
  std::signal(SIGXFSZ, SIG_IGN);
  Flags flags;
  cl::HideUnrelatedOptions(flags.category);
  cl::SetVersionPrinter(
      [](llvm::raw_ostream &os) { os << "AutoChunk " AUTOCHUNK_VERSION "\n"; });
  cl::ParseCommandLineOptions(
      argc, argv, "Compiles a model to run within a memory limit\n");

  llvm::Expected<Report> report = compile(flags.getOptions());
  if (!report)
    return reportFailure(report.takeError(), flags.printJson);
  if (flags.printJson)
    llvm::outs() << llvm::formatv("{0:2}\n", report->toJSON());
  else if (!flags.quiet)
    report->print(llvm::outs());
  return 0;
}
