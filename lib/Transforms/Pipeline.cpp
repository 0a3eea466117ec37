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
    Target{device == "cuda" ? rt::Device::Cuda : rt::Device::Cpu,
           tf32,
           tf32,
           {},
           machine}
        .attachTo(getOperation());
  }

  std::optional<rt::Machine> machine;
};
} // namespace

std::unique_ptr<Pass>
autochunk::createSetTargetPass(SetTargetPassOptions options,
                               std::optional<rt::Machine> machine) {
  auto pass = std::make_unique<SetTarget>(std::move(options));
  pass->machine = machine;
  return pass;
}

void autochunk::addPlanningPasses(OpPassManager &manager,
                                  const PipelineOptions &options,
                                  ReportHandler handler) {
  if (!options.onHost.empty())
    manager.addPass(createPlacePass({llvm::to_vector(options.onHost)}));
  manager.addPass(createSimplifyPass({options.keepWeightLayout}));
  manager.addPass(createFusePass());
  manager.addPass(createChunkPass({options.maxMemory, options.maxHostMemory,
                                   options.maxSlowdown, options.surveys},
                                  options.freeBytes, std::move(handler)));
}

llvm::Expected<Report> autochunk::runPipeline(ModuleOp module,
                                              const PipelineOptions &options) {
  if (llvm::Error error = Limit::parse(options.maxMemory).takeError())
    return llvm::make_error<InvalidLimitError>("max-memory", std::move(error));
  if (llvm::Error error =
          Limit::parseForHost(options.maxHostMemory).takeError())
    return llvm::make_error<InvalidLimitError>("max-host-memory",
                                               std::move(error));
  Target{options.device, options.convTF32, options.matmulTF32,
         options.allocator, options.machine}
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
