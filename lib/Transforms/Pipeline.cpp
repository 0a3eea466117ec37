#include "autochunk/Transforms/Pipeline.h"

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

char InvalidLimitError::ID = 0;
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

void autochunk::addPlanningPasses(OpPassManager &manager,
                                  const PipelineOptions &options,
                                  ReportHandler handler) {
  manager.addPass(createSimplifyPass({options.keepWeightLayout}));
  manager.addPass(createFusePass());
  manager.addPass(
      createChunkPass({options.maxMemory, options.maxSlowdown, options.surveys},
                      options.freeBytes, std::move(handler)));
}

llvm::Expected<Report> autochunk::runPipeline(ModuleOp module,
                                              const PipelineOptions &options) {
  if (llvm::Error error = Limit::parse(options.maxMemory).takeError())
    return llvm::make_error<InvalidLimitError>(toString(std::move(error)),
                                               llvm::inconvertibleErrorCode());
  Target{options.device, options.convTF32, options.matmulTF32,
         options.allocator}
      .attachTo(module);

  std::optional<llvm::Expected<Report>> outcome;
  auto manager = PassManager::on<ModuleOp>(module.getContext());
  addPlanningPasses(manager, options, [&](llvm::Expected<Report> report) {
    outcome.emplace(std::move(report));
  });
  manager.addPass(createAllocatePass());
  bool isDone = succeeded(manager.run(module));
  if (outcome && (!*outcome || isDone))
    return std::move(*outcome);
  return llvm::createStringError("cannot compile the model");
}
