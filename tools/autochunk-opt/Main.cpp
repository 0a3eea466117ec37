//===- Main.cpp - autochunk-opt -------------------------------------------===//

#include "ToolSupport/Devices.h"
#include "ToolSupport/ToolFiles.h"
#include "autochunk/Transforms/Passes.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "mlir/Transforms/Passes.h"
#include "llvm/Support/InitLLVM.h"

using namespace autochunk;
namespace cl = llvm::cl;

int main(int argc, char **argv) {
  llvm::InitLLVM init(argc, argv);
  cl::opt<std::string> maxMemory(
      "max-memory", cl::value_desc("limit"),
      cl::desc(
          "Simplify, fuse and chunk the model to fit 512MiB, 40%, min, ..."));
  cl::opt<std::string> maxHostMemory(
      "max-host-memory", cl::value_desc("limit"),
      cl::desc("For spills and staging: 32GiB, 0, auto, ..."));
  cl::list<std::string> onHost(
      "on-host", cl::CommaSeparated, cl::value_desc("weights,inputs,outputs"),
      cl::desc("Plan the model with these on the host"));
  cl::opt<std::string> machinePath(
      "machine", cl::value_desc("file"),
      cl::desc("The description of the machine to plan for"));
  cl::opt<double> maxSlowdown(
      "max-slowdown", cl::init(2),
      cl::desc("How much slower than unchunked --max-memory=min may be"));
  cl::opt<std::string> device("target", cl::value_desc("cuda|cpu"),
                              cl::init("cuda"),
                              cl::desc("The device to plan for"));
  cl::opt<bool> tf32("tf32", cl::desc("Let CUDA use TF32"));

  mlir::DialectRegistry registry;
  graph::registerDialects(registry);
  registerAutoChunkPasses();
  mlir::registerCanonicalizerPass();
  mlir::registerCSEPass();
  auto [input, output] = mlir::registerAndParseCLIOptions(
      argc, argv, "AutoChunk optimizer", registry);

  std::optional<rt::Machine> machine;
  if (!machinePath.empty())
    machine = llvm::ExitOnError("autochunk-opt: error: ")(readMachine(
        machinePath, device == "cpu" ? rt::Device::Cpu : rt::Device::Cuda));

  // The flags above put their passes before any that are named.
  auto named = mlir::MlirOptMainConfig::createFromCLOptions();
  mlir::MlirOptMainConfig config = named;
  config.setPassPipelineSetupFn([&](mlir::PassManager &manager) {
    if (device.getNumOccurrences() || tf32 || machine)
      manager.addPass(createSetTargetPass({device, tf32}, machine));
    if (maxMemory.getNumOccurrences() || maxHostMemory.getNumOccurrences() ||
        !onHost.empty()) {
      PipelineOptions options;
      options.maxMemory = maxMemory;
      options.maxHostMemory = maxHostMemory;
      options.onHost.assign(onHost.begin(), onHost.end());
      options.maxSlowdown = maxSlowdown;
      options.freeBytes = [](rt::Device of) { return getFreeBytes(of, 0); };
      addPlanningPasses(manager, options);
    }
    return named.setupPassPipeline(manager);
  });
  return mlir::asMainReturnCode(
      transformFile(input, output, [&](auto file, llvm::raw_ostream &os) {
        return mlir::MlirOptMain(os, std::move(file), registry, config);
      }));
}
