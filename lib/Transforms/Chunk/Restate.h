//===- Restate.h - Fused programs that need less at once ------------------===//

#ifndef AUTOCHUNK_TRANSFORMS_CHUNK_RESTATE_H
#define AUTOCHUNK_TRANSFORMS_CHUNK_RESTATE_H

#include "Graph/Graph.h"

namespace autochunk {

/// A way to restate some ops of a fused program, which stays fused.
struct Form {
  /// The bytes that `op` would no longer need at once.
  int64_t (*getSparedBytes)(mlir::Operation *op);
  void (*restate)(mlir::Block &body, llvm::ArrayRef<mlir::Operation *> ops);
  /// Whether it may be the faster form at loose limits too. Then all limits
  /// must try the same program, or a larger one could get a slower plan.
  bool isCheap;

  /// The ops that it spares a good part of `bytes`.
  llvm::SmallVector<mlir::Operation *> findOps(mlir::Block &body,
                                               int64_t bytes) const;
};

/// By samples, by halves of the heads, and with no dimension needed whole.
llvm::ArrayRef<Form> getForms();

} // namespace autochunk

#endif // AUTOCHUNK_TRANSFORMS_CHUNK_RESTATE_H
