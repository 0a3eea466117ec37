//===- Phase.h - How far the compiler has taken a model -------------------===//
//
// Each pass stamps the module with the phase that it leaves it in, and skips a
// module that is past it. So a printed program compiles from where it stands.
// The stamp is verified with the module, and so after every pass.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_GRAPH_PHASE_H
#define AUTOCHUNK_GRAPH_PHASE_H

#include "mlir/IR/BuiltinOps.h"

namespace autochunk::graph {

constexpr llvm::StringLiteral kPhaseAttr = "graph.phase";

enum class Phase : uint8_t {
  /// As a front end wrote it.
  Imported,
  /// Only weights, library calls and what can go in a kernel.
  Simplified,
  /// Only weights, views and steps. A plan that needs no loops stays so.
  Fused,
  /// Also loops over slices, transfers, and the turn of a training step.
  Chunked,
};

/// A module with no stamp, such as one written by hand, is `Imported` unless it
/// holds what only a later phase can.
Phase getPhase(mlir::ModuleOp module);
void setPhase(mlir::ModuleOp module, Phase phase);

/// Reports the first op of the model that has no place in `phase`.
mlir::LogicalResult verifyPhase(mlir::ModuleOp module, Phase phase);
/// Checks the value of a `graph.phase` on `op`, and then the model against it.
mlir::LogicalResult verifyPhaseAttr(mlir::Operation *op, mlir::Attribute stamp);

} // namespace autochunk::graph

#endif // AUTOCHUNK_GRAPH_PHASE_H
