#include "autochunk/Transforms/Pipeline.h"

#include "Chunk/Chunk.h"
#include "autochunk/Analysis/Target.h"
#include "autochunk/Planning/Limit.h"
#include "autochunk/Transforms/Passes.h"
#include "mlir/Pass/PassManager.h"

namespace autochunk {
#define GEN_PASS_DEF_SETTARGETPASS
#include "Transforms/Passes.h.inc"
} // namespace autochunk

using namespace mlir;
using namespace autochunk;

char MemoryLimitError::ID = 0;

namespace {
struct SetTarget : autochunk::impl::SetTargetPassBase<SetTarget> {
  using Base::Base;

  void runOnOperation() override {
    if (device != "cuda" && device != "cpu") {
      emitError(getOperation().getLoc())
          << "unknown target '" << device << "': expected cuda or cpu";
      return signalPassFailure();
    }
    Target{device == "cuda" ? rt::Device::Cuda : rt::Device::Cpu, tf32, tf32}
        .attachTo(getOperation());
  }
};
} // namespace

static llvm::Error run(ModuleOp module, std::unique_ptr<Pass> pass) {
  PassManager manager(module.getContext(), ModuleOp::getOperationName());
  std::string name = pass->getArgument().str();
  manager.addPass(std::move(pass));
  if (failed(manager.run(module)))
    return llvm::createStringError("the model was refused by " + name);
  return llvm::Error::success();
}

llvm::Expected<Report> autochunk::runPipeline(ModuleOp module,
                                              const PipelineOptions &options) {
  if (llvm::Error error = Limit::parse(options.maxMemory).takeError())
    return error;
  Target{options.device, options.convTF32, options.matmulTF32,
         options.allocator}
      .attachTo(module);
  if (llvm::Error error =
          run(module, createSimplifyPass({options.keepWeightLayout})))
    return error;
  if (llvm::Error error = run(module, createFusePass()))
    return error;
  llvm::Expected<Report> report = chunk(module, options);
  if (!report)
    return report;
  if (llvm::Error error = run(module, createAllocatePass()))
    return error;
  return report;
}
