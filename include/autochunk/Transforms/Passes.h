//===- Passes.h - AutoChunk's passes --------------------------------------===//

#ifndef AUTOCHUNK_TRANSFORMS_PASSES_H
#define AUTOCHUNK_TRANSFORMS_PASSES_H

#include "Graph/Graph.h"
#include "autochunk/Transforms/Pipeline.h"
#include "mlir/Pass/Pass.h"

namespace autochunk {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "Transforms/Passes.h.inc"

/// The pass that sets the target, with the description of a `machine`.
std::unique_ptr<mlir::Pass>
createSetTargetPass(SetTargetPassOptions options,
                    std::optional<rt::Machine> machine);

/// The chunk pass with a way to ask a device, which the limit `auto` needs.
/// Without a `handler`, the reason for a refusal is a diagnostic.
std::unique_ptr<mlir::Pass> createChunkPass(ChunkPassOptions options,
                                            FreeBytesQuery getFreeBytes,
                                            ReportHandler handler);

} // namespace autochunk

#endif // AUTOCHUNK_TRANSFORMS_PASSES_H
