//===- Chunk.h - Fitting a fused program into a limit ---------------------===//

#ifndef AUTOCHUNK_TRANSFORMS_CHUNK_CHUNK_H
#define AUTOCHUNK_TRANSFORMS_CHUNK_CHUNK_H

#include "autochunk/Transforms/Pipeline.h"

namespace autochunk {

/// Rewrites the fused `module` by the fastest plan that fits the limit of
/// `options`. The target is the module's own.
llvm::Expected<Report> chunk(mlir::ModuleOp module,
                             const PipelineOptions &options);

} // namespace autochunk

#endif // AUTOCHUNK_TRANSFORMS_CHUNK_CHUNK_H
