//===- Simplify.cpp - The order of the simplifications --------------------===//

#include "Rewrites.h"

#include "Graph/Phase.h"
#include "autochunk/Analysis/Target.h"
#include "autochunk/Transforms/Passes.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/Dominance.h"
#include "mlir/Transforms/CSE.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

namespace autochunk {
#define GEN_PASS_DEF_SIMPLIFYPASS
#include "Transforms/Passes.h.inc"
} // namespace autochunk

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

void autochunk::rewrite(Block &body,
                        ArrayRef<void (*)(RewritePatternSet &)> adders) {
  Operation *function = body.getParentOp();
  RewritePatternSet patterns(function->getContext());
  addCanonicalRewrites(patterns);
  for (auto add : adders)
    add(patterns);
  // Each rewrite keeps the meaning, so it is safe to stop two that undo each
  // other.
  constexpr int64_t kRewritesPerOp = 64;
  auto config =
      GreedyRewriteConfig()
          .setUseTopDownTraversal()
          .setRegionSimplificationLevel(GreedySimplifyRegionLevel::Disabled)
          .setMaxNumRewrites(kRewritesPerOp * std::ssize(body.getOperations()));
  (void)applyPatternsGreedily(function, std::move(patterns), config);
  IRRewriter rewriter(function->getContext());
  DominanceInfo dominance;
  eliminateCommonSubExpressions(rewriter, dominance, function);
}

/// Has each filter loaded in the order in which its convolution reads it. Any
/// other use of the weight reads that one copy too. A weight on the host is
/// used where it lies, which may be a mapped file.
static void reorderFilters(Block &body) {
  for (ConvOp conv : body.getOps<ConvOp>()) {
    auto transpose = conv.getFilter().getDefiningOp<TransposeOp>();
    auto weight =
        transpose ? transpose.getInput().getDefiningOp<WeightOp>() : WeightOp();
    if (!weight || weight.getOrder() || weight.getHome() != Home::Device)
      continue;
    OpBuilder builder(weight);
    GraphBuilder b(builder, weight.getLoc());
    Value ordered =
        b.create<WeightOp>(shapeOf(transpose), elementOf(weight),
                           weight.getKeyAttr(), transpose.getPermutationAttr());
    weight.replaceAllUsesWith(b.transpose(
        ordered, invertPermutationVector(transpose.getPermutation())));
  }
}

namespace {
struct Simplify : autochunk::impl::SimplifyPassBase<Simplify> {
  using Base::Base;

  void runOnOperation() override {
    Block *body = getMainBody(getOperation());
    if (!body)
      return signalPassFailure();
    if (getPhase(getOperation()) > Phase::Simplified)
      return;
    if (int64_t ops = std::ssize(body->getOperations()) - 1; ops > kMaxOps) {
      emitError(UnknownLoc::get(&getContext()))
          << "the model has " << ops << " operations, and the most is "
          << kMaxOps << "; compile its parts one by one";
      return signalPassFailure();
    }
    rewrite(*body, {addSamplingRewrites, addStatisticsRewrites});
    rewrite(*body, {addAttentionRewrites, addLibraryRewrites, addLineRewrites});
    cutLongLines(*body);
    rewrite(*body, addDistanceRewrites);
    rewrite(*body, addDecodingRewrites);
    rewrite(*body, addLopsidedAttentionRewrites);
    if (Target::of(getOperation()).isCuda() && !keepWeightLayout)
      reorderFilters(*body);
    sinkTransposes(*body);
    rewrite(*body, {addLibraryRewrites, addChannelRewrites});
    rewrite(*body, addEpilogueRewrites);
    rewrite(*body,
            {addProjectionRewrites, addUpsamplingRewrites, addLibraryRewrites});
    // The parts of a projection have epilogues of their own.
    rewrite(*body, addEpilogueRewrites);
    // For inference, a workspace lets cuDNN do that where it pays.
    if (Target::of(getOperation()).isCuda() && isTrainingStep(*body))
      rewrite(*body, addAlignmentRewrites);
    else
      rewrite(*body, addPatchRewrites);
    rewrite(*body, addReductionRewrites);
    postponeMerges(*body);
    rewrite(*body, {addGateRewrites, addPrologueRewrites});
    if (Target::of(getOperation()).isCuda() && !isTrainingStep(*body))
      rewrite(*body, addRowRewrites);
    noteGatherWindows(*body);
    setPhase(getOperation(), Phase::Simplified);
  }
};
} // namespace
