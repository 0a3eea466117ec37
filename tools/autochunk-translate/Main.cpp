//===- Main.cpp - autochunk-translate -------------------------------------===//

#include "Graph/Graph.h"
#include "Target/Schedule/BuildSchedule.h"
#include "ToolSupport/ToolFiles.h"
#include "autochunk/Analysis/Target.h"
#include "autochunk/Import/Onnx.h"
#include "autochunk/Transforms/Pipeline.h"
#include "mlir/Tools/mlir-translate/Translation.h"
#include "llvm/Support/InitLLVM.h"
#include "llvm/Support/SourceMgr.h"

using namespace autochunk;
namespace cl = llvm::cl;

/// Takes a module at any stage, and first runs the passes that it still needs.
static void registerEmitter(llvm::StringRef flag, llvm::StringRef description,
                            rt::Device device) {
  mlir::TranslateFromMLIRRegistration(
      flag, description,
      [device](mlir::ModuleOp module,
               llvm::raw_ostream &os) -> mlir::LogicalResult {
        PipelineOptions options;
        options.device = device;
        options.convTF32 = Target::of(module).convTF32;
        options.matmulTF32 = Target::of(module).matmulTF32;
        if (llvm::Error error = runPipeline(module, options).takeError())
          return mlir::emitError(module.getLoc(), toString(std::move(error)));
        mlir::FailureOr<CompiledProgram> program = buildSchedule(module);
        if (succeeded(program))
          os << program->printSource();
        return program;
      },
      graph::registerDialects);
}

int main(int argc, char **argv) {
  llvm::InitLLVM init(argc, argv);
  registerOnnxImport();
  registerEmitter("emit-cuda", "Write the model as CUDA C++", rt::Device::Cuda);
  registerEmitter("emit-cpu", "Write the model as C++ for the CPU",
                  rt::Device::Cpu);

  // Not mlirTranslateMain, which destroys an earlier output when it fails.
  cl::opt<std::string> input(cl::Positional, cl::desc("<input>"),
                             cl::init("-"));
  cl::opt<std::string> output("o", cl::desc("The output"),
                              cl::value_desc("file"), cl::init("-"));
  cl::opt<const mlir::Translation *, false, mlir::TranslationParser>
      translation("", cl::desc("The translation to perform"), cl::Required);
  cl::ParseCommandLineOptions(argc, argv, "AutoChunk translator\n");

  return failed(
      transformFile(input, output, [&](auto file, llvm::raw_ostream &os) {
        mlir::MLIRContext context(mlir::MLIRContext::Threading::DISABLED);
        context.printOpOnDiagnostic(false);
        auto sources = std::make_shared<llvm::SourceMgr>();
        sources->AddNewSourceBuffer(std::move(file), {});
        mlir::SourceMgrDiagnosticHandler handler(*sources, &context);
        return (*translation)(sources, os, &context);
      }));
}
