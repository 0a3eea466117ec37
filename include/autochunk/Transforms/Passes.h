//===- Passes.h - AutoChunk's passes --------------------------------------===//

#ifndef AUTOCHUNK_TRANSFORMS_PASSES_H
#define AUTOCHUNK_TRANSFORMS_PASSES_H

#include "Graph/Graph.h"
#include "mlir/Pass/Pass.h"

namespace autochunk {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "Transforms/Passes.h.inc"

/// The chunk pass with a way to ask a device, which the limit `auto` needs.
using FreeBytesQuery = std::function<llvm::Expected<int64_t>(rt::Device)>;
std::unique_ptr<mlir::Pass> createChunkPass(ChunkPassOptions options,
                                            FreeBytesQuery getFreeBytes);

/// Whether `body` holds kernels or loops. Simplifying and fusing then leave it
/// as it is, so that a printed program can be compiled from where it stands.
bool isFused(mlir::Block &body);

} // namespace autochunk

#endif // AUTOCHUNK_TRANSFORMS_PASSES_H
