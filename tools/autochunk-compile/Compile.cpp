//===- Compile.cpp - From a model's file to a folder ----------------------===//
//
// The runtime and the toolchain throw, and MLIR is built without exceptions. So
// nothing here throws while MLIR is on the stack.
//
//===----------------------------------------------------------------------===//

#include "Compile.h"

#include "Graph/Graph.h"
#include "Progress.h"
#include "Runtime/Backend/Libraries.h"
#include "Runtime/Backend/Machines.h"
#include "Runtime/Model/ModelFolder.h"
#include "Target/Schedule/BuildSchedule.h"
#include "Target/Toolchain/Bundle.h"
#include "Target/Toolchain/Toolchain.h"
#include "ToolSupport/ToolFiles.h"
#include "autochunk/Import/Onnx.h"
#include "mlir/IR/Diagnostics.h"
#include "mlir/Parser/Parser.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/SourceMgr.h"

namespace autochunk {

static rt::Device findDevice(int deviceIndex, bool quiet) {
  try {
    rt::getBackend(rt::Device::Cuda, deviceIndex);
    return rt::Device::Cuda;
  } catch (const rt::Error &error) {
    if (error.getStatus() != AUTOCHUNK_UNAVAILABLE || deviceIndex != 0)
      throw;
    if (!quiet)
      llvm::errs() << "autochunk-compile: choosing the CPU: " << error.what()
                   << '\n';
    return rt::Device::Cpu;
  }
}

/// Nothing if there is no GPU, which a model for one can be compiled without.
static std::optional<rt::Machine> describeGpu(int deviceIndex) {
  try {
    return rt::describeMachine(rt::Device::Cuda, deviceIndex);
  } catch (const rt::Error &error) {
    if (error.getStatus() != AUTOCHUNK_UNAVAILABLE)
      throw;
    return std::nullopt;
  }
}

namespace {

class Compilation {
public:
  explicit Compilation(const CompileOptions &options)
      : options(options), progress(options.quiet, options.jsonProgress) {
    mlir::DialectRegistry registry;
    graph::registerDialects(registry);
    context.appendDialectRegistry(registry);
    context.loadAllAvailableDialects();
    context.printOpOnDiagnostic(false);
  }

  llvm::Expected<Report> run() {
    // What can fail at once does, before any long step.
    std::optional<Toolchain> toolchain;
    if (!options.planOnly) {
      rt::checkReplaceable(options.output);
      toolchain.emplace(options.pipeline.device, options.arch,
                        options.deviceIndex);
    }

    progress.begin("reading the model");
    auto file = readModelFile(options.input);
    if (!file)
      return file.takeError();
    mlir::OwningOpRef<mlir::ModuleOp> module = parse(std::move(*file));
    if (!module)
      return takeDiagnostics("cannot read " + options.input);
    rt::Path weightsPath = getWeightsPath(*module);

    progress.begin("planning");
    llvm::Expected<Report> report = runPipeline(*module, options.pipeline);
    if (!report && (diagnostics.empty() || report.errorIsA<MemoryLimitError>()))
      return report;
    if (!report)
      return takeDiagnostics(toString(report.takeError()));
    llvm::errs() << std::exchange(diagnostics, "");
    if (llvm::Error error = writePage(*report))
      return error;
    if (!toolchain)
      return report;

    progress.begin("scheduling");
    mlir::FailureOr<CompiledProgram> program = buildSchedule(*module);
    if (failed(program))
      return takeDiagnostics("cannot emit the program");
    Bundle bundle;
    bundle.module = printForTheFolder(*module);
    bundle.source = program->printSource();
    bundle.manifest = std::move(program->manifest);
    bundle.schedule = std::move(program->schedule);
    bundle.report = llvm::formatv("{0:2}\n", report->toJSON());
    bundle.manifest.target = toolchain->getTarget();
    findWeights(weightsPath, bundle);

    progress.begin("compiling the kernels");
    std::vector<std::string> units;
    for (const KernelSource &kernel : program->kernels)
      units.push_back(kernel.getUnit(options.pipeline.device));
    bundle.images = toolchain->build(units);
    progress.begin("writing the model");
    bundle.write(options.output);
    return report;
  }

private:
  llvm::Error takeDiagnostics(const std::string &summary) {
    // What MLIR prints before an error that has no location says nothing.
    constexpr std::string_view kNowhere = "<unknown>:0: error: ";
    for (size_t at; (at = diagnostics.find(kNowhere)) != std::string::npos;)
      diagnostics.erase(at, kNowhere.size());
    return llvm::createStringError(
        llvm::StringRef(summary + '\n' + diagnostics).rtrim());
  }

  llvm::Error writePage(const Report &report) const {
    if (options.html.empty())
      return llvm::Error::success();
    if (!report.survey)
      return llvm::createStringError(
          "--html needs the model as it was exported, not chunked");
    return llvm::writeToOutput(options.html, [&](llvm::raw_ostream &os) {
      printPage(report, *report.survey, llvm::sys::path::stem(options.input),
                os);
      return llvm::Error::success();
    });
  }

  mlir::OwningOpRef<mlir::ModuleOp>
  parse(std::unique_ptr<llvm::MemoryBuffer> file) {
    if (llvm::StringRef(options.input).ends_with_insensitive(".onnx"))
      return readOnnx(*file);
    if (!options.dimensions.empty())
      throw rt::Error(AUTOCHUNK_INVALID_ARGUMENT,
                      "--dim applies only to .onnx models");
    sources.AddNewSourceBuffer(std::move(file), {});
    return mlir::parseSourceFile<mlir::ModuleOp>(sources, &context);
  }

  mlir::OwningOpRef<mlir::ModuleOp> readOnnx(llvm::MemoryBufferRef file) {
    OnnxImportOptions import{options.dimensions, /*weightsPath=*/""};
    if (!options.noWeights && !options.planOnly)
      import.weightsPath = scratch.emplace().getPath() / rt::files::kWeights;
    return importOnnx(file, context, import);
  }

  /// Empty if the compiled model is to have no weights.
  rt::Path getWeightsPath(mlir::ModuleOp module) const {
    if (options.noWeights || !options.weights.empty())
      return options.weights;
    auto name = module->getAttrOfType<mlir::StringAttr>(graph::kWeightsAttr);
    return name ? rt::Path(options.input).parent_path() / name.str() : "";
  }

  void findWeights(const rt::Path &path, Bundle &bundle) {
    if (bundle.manifest.weights.empty() || options.noWeights)
      return;
    if (path.empty() || !std::filesystem::exists(path))
      throw rt::Error(
          AUTOCHUNK_IO_ERROR,
          path.empty() ? "the model names no file of weights"
                       : "cannot find " + path.string(),
          ". Name the weights with --weights, or pass --no-weights");
    weights.emplace(path);
    for (const rt::TensorSlot &slot : bundle.manifest.weights)
      bundle.weights.emplace(slot.name, weights->get(slot.name, slot.type));
  }

  static std::string printForTheFolder(mlir::ModuleOp module) {
    // The original's path means nothing inside the folder.
    module->setAttr(
        graph::kWeightsAttr,
        mlir::StringAttr::get(module.getContext(), rt::files::kWeights));
    std::string text;
    llvm::raw_string_ostream os(text);
    module.print(os, mlir::OpPrintingFlags().enableDebugInfo());
    return text;
  }

  const CompileOptions &options;
  Progress progress;
  mlir::MLIRContext context{mlir::MLIRContext::Threading::DISABLED};
  llvm::SourceMgr sources;
  std::string diagnostics;
  llvm::raw_string_ostream diagnosticStream{diagnostics};
  mlir::SourceMgrDiagnosticHandler handler{sources, &context, diagnosticStream};
  /// Holds the weights of an ONNX model.
  std::optional<rt::TemporaryFolder> scratch;
  std::optional<rt::WeightFiles> weights;
};

} // namespace

llvm::Expected<Report> compile(CompileOptions options) {
  try {
    if (options.output.empty() && !options.planOnly)
      return llvm::createStringError("name the output folder with -o");
    if (std::error_code absent;
        std::filesystem::equivalent(options.html, options.input, absent))
      return llvm::createStringError("--html names the model's own file");
    if (options.noWeights && !options.weights.empty())
      return llvm::createStringError("--weights and --no-weights conflict");
    if (!options.device && !options.arch.empty())
      options.device =
          options.arch.starts_with("sm_") ? rt::Device::Cuda : rt::Device::Cpu;
    rt::Device device = options.device
                            ? *options.device
                            : findDevice(options.deviceIndex, options.quiet);
    options.pipeline.device = device;
    if (!options.machine.empty())
      if (llvm::Error error = readMachine(options.machine, device)
                                  .moveInto(options.pipeline.machine))
        return error;
    if (options.machine.empty() && options.arch.empty() &&
        device == rt::Device::Cuda)
      options.pipeline.machine = describeGpu(options.deviceIndex);
    options.pipeline.surveys = !options.html.empty();
    options.pipeline.freeBytes = [index = options.deviceIndex](rt::Device of) {
      return getFreeBytes(of, index);
    };
    return Compilation(options).run();
  } catch (const std::exception &exception) {
    return toError(exception);
  }
}

} // namespace autochunk
