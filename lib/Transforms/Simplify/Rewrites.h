//===- Rewrites.h - The parts of the simplify pass ------------------------===//

#ifndef AUTOCHUNK_TRANSFORMS_SIMPLIFY_REWRITES_H
#define AUTOCHUNK_TRANSFORMS_SIMPLIFY_REWRITES_H

#include "Graph/Builder.h"
#include "mlir/IR/PatternMatch.h"

namespace autochunk {

/// Removes empty tensors and needless arithmetic, and moves broadcasts late.
void addCanonicalRewrites(mlir::RewritePatternSet &patterns);
/// Writes out graph.resample and the ops on grids.
void addSamplingRewrites(mlir::RewritePatternSet &patterns);
/// Writes out graph.moments and graph.batch_norm.
void addStatisticsRewrites(mlir::RewritePatternSet &patterns);
/// Turns convolutions and products into the forms that the libraries take.
void addLibraryRewrites(mlir::RewritePatternSet &patterns);
/// Recognises written-out attention, and causal masks.
void addAttentionRewrites(mlir::RewritePatternSet &patterns);
/// Moves scales, biases, residuals and activations into library calls.
void addEpilogueRewrites(mlir::RewritePatternSet &patterns);
/// Moves gates, and the residuals after them, into products. No rewrite of
/// their epilogues may follow.
void addGateRewrites(mlir::RewritePatternSet &patterns);
/// Moves the application of a norm into the convolution after it. No rewrite of
/// convolutions may follow.
void addPrologueRewrites(mlir::RewritePatternSet &patterns);
/// Moves the taps of a convolution into its few channels.
void addPatchRewrites(mlir::RewritePatternSet &patterns);
/// Splits a product whose result is only ever sliced into columns, and joins
/// those that are concatenated.
void addProjectionRewrites(mlir::RewritePatternSet &patterns);
/// Convolves before upsampling, in place of after.
void addUpsamplingRewrites(mlir::RewritePatternSet &patterns);
/// Pads the many channels of a convolution that has no epilogue yet.
void addChannelRewrites(mlir::RewritePatternSet &patterns);
/// Pads the few channels of a convolution's input for tensor cores.
void addAlignmentRewrites(mlir::RewritePatternSet &patterns);
/// Pads the rows of products and of attention's bias to whole vectors.
void addRowRewrites(mlir::RewritePatternSet &patterns);
/// Splits norms and softmax into statistics and their application.
void addReductionRewrites(mlir::RewritePatternSet &patterns);

/// Has one token's attention read its cache in place.
void addDecodingRewrites(mlir::RewritePatternSet &patterns);
/// Writes out the attention that should be chunked along its keys or features.
void addLopsidedAttentionRewrites(mlir::RewritePatternSet &patterns);
/// Spares sorts and scatters the work that their uses do not need.
void addLineRewrites(mlir::RewritePatternSet &patterns);
/// Looks a relative bias up once for each distance.
void addDistanceRewrites(mlir::RewritePatternSet &patterns);
/// Computes each by itself, where only disjoint parts of a tensor are used.
void addPartRewrites(mlir::RewritePatternSet &patterns);
/// Collects the rows that a circular padding repeats, as a reduction.
void addWrapRewrites(mlir::RewritePatternSet &patterns);

/// Applies the canonical rewrites, and those that `adders` add, to a fixpoint.
void rewrite(mlir::Block &body,
             llvm::ArrayRef<void (*)(mlir::RewritePatternSet &)> adders);

/// Cuts the long lines of scans and selections into runs, once.
void cutLongLines(mlir::Block &body);
bool canScanInRuns(graph::ScanOp op);
/// Null if the lines are too short.
mlir::Value scanInRuns(graph::ScanOp op, graph::GraphBuilder &b);
/// As two products and a softmax.
mlir::Value writeOutAttention(graph::AttentionOp op, graph::GraphBuilder &b);
mlir::Value writeOutAttention(graph::AttentionGradientOp op,
                              graph::GraphBuilder &b);
/// As two attentions, each with half of its two or more key heads.
mlir::Value attendByHalves(graph::AttentionOp op, graph::GraphBuilder &b);
/// Computes one sample after another. All results have the same first
/// dimension.
void computeEachSample(mlir::Block &body);
/// The dimension in which `op` is a circular padding or a short roll, if any.
std::optional<int64_t> findWrappedDim(mlir::Operation *op);
/// Moves those up the graph, by computing their sources past their ends.
void computePastEnds(mlir::Block &body);
/// Moves the reshapes that merge a short dimension with a long one past all the
/// work on the merged rows.
void postponeMerges(mlir::Block &body);
/// Notes on each gather where its known indices stay. No rewrite may follow.
void noteGatherWindows(mlir::Block &body);

/// Moves each transpose down the graph until it cancels or meets a library.
void sinkTransposes(mlir::Block &body);

/// Restates the attributes of `op` for operands whose dimension `i` is all or
/// part of the old one `origins[i]`.
void renumberDims(mlir::Operation *op, llvm::ArrayRef<int64_t> origins);

/// If `mask`, or its negation if `isInverted`, holds for just the keys up to
/// each query's own: how many keys come before that of the first query.
std::optional<int64_t> matchCausalMask(mlir::Value mask, bool isInverted);
/// The constant that a comparison of known positions gives everywhere, or null.
mlir::Value foldComparison(graph::MapOp op, graph::GraphBuilder &builder);

struct Activated {
  mlir::Value input;
  graph::Activation activation;
  mlir::FloatAttr slope;
};
/// If `result` is an activation of a tensor that `isInput` accepts and nothing
/// else uses, however that is spelled.
std::optional<Activated>
matchActivation(mlir::Value result,
                llvm::function_ref<bool(mlir::Value)> isInput);

/// Whether a product may take any activation, and a gate. Libraries fuse none
/// of that, so it pays only where a kernel of ours could compete.
inline bool hasRichEpilogue(mlir::Value product) {
  return graph::isHalf(graph::elementOf(product)) &&
         graph::sizeOf(product) >= 1 << 18;
}

/// The number that every element of `value` is, if that is plain to see.
std::optional<double> getUniformValue(mlir::Value value);

/// Like `GraphBuilder::map`, but the result has the type of `peer`.
inline mlir::Value mapLike(mlir::Value peer, graph::Function function,
                           llvm::ArrayRef<mlir::Value> inputs,
                           graph::GraphBuilder &b) {
  return b.create<graph::MapOp>(graph::shapeOf(peer), graph::elementOf(peer),
                                function, inputs);
}

/// Adds `rewrite`, which returns the value to replace an op with, or null.
template <typename OpT>
void addRewrite(mlir::RewritePatternSet &patterns,
                mlir::Value (*rewrite)(OpT, graph::GraphBuilder &)) {
  struct Pattern : mlir::OpRewritePattern<OpT> {
    Pattern(mlir::MLIRContext *context, decltype(rewrite) function)
        : mlir::OpRewritePattern<OpT>(context), function(function) {}

    mlir::LogicalResult
    matchAndRewrite(OpT op, mlir::PatternRewriter &rewriter) const override {
      graph::GraphBuilder builder(rewriter, op.getLoc());
      mlir::Value replacement = function(op, builder);
      if (replacement)
        rewriter.replaceOp(op, replacement);
      return mlir::success(replacement != nullptr);
    }

    decltype(rewrite) function;
  };
  patterns.add<Pattern>(patterns.getContext(), rewrite);
}

} // namespace autochunk

#endif // AUTOCHUNK_TRANSFORMS_SIMPLIFY_REWRITES_H
