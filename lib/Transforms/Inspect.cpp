//===- Inspect.cpp - Passes that only print an analysis -------------------===//

#include "autochunk/Analysis/Memory.h"
#include "autochunk/Transforms/Passes.h"

namespace autochunk {
#define GEN_PASS_DEF_ESTIMATEMEMORYPASS
#define GEN_PASS_DEF_PRINTRULESPASS
#include "Transforms/Passes.h.inc"
} // namespace autochunk

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

namespace {
struct PrintRules : autochunk::impl::PrintRulesPassBase<PrintRules> {
  void runOnOperation() override {
    getOperation().walk([](RuleOpInterface op) {
      auto kernel = dyn_cast<KernelOp>(*op);
      if (isa<KernelOp>(op->getParentOp()) || (kernel && kernel.getExtents()))
        return;
      std::string text;
      llvm::raw_string_ostream os(text);
      op.getRule().print(os);
      emitRemark(op.getLoc(), text);
    });
    markAllAnalysesPreserved();
  }
};

struct EstimateMemory
    : autochunk::impl::EstimateMemoryPassBase<EstimateMemory> {
  void runOnOperation() override {
    Block *body = getMainBody(getOperation());
    if (!body)
      return signalPassFailure();
    Target target = Target::of(getOperation());
    FailureOr<Buffers> buffers = Buffers::analyze(*body, target);
    if (failed(buffers))
      return signalPassFailure();
    MemoryEstimate(*buffers, target).printTimeline(llvm::errs());
    markAllAnalysesPreserved();
  }
};
} // namespace
