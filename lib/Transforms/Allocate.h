//===- Allocate.h - Laying a program out in memory ------------------------===//

#ifndef AUTOCHUNK_TRANSFORMS_ALLOCATE_H
#define AUTOCHUNK_TRANSFORMS_ALLOCATE_H

#include "autochunk/Analysis/Buffers.h"

namespace autochunk {

/// The bytes that a chunked module must fit, which allocation checks.
constexpr llvm::StringLiteral kLimitAttr = "graph.limit",
                              kHostLimitAttr = "graph.host_limit";
std::optional<int64_t> getLimit(mlir::ModuleOp module, llvm::StringRef name);

/// Copies each tensor that a step cannot read, or a loop cannot take, where it
/// lies. Returns the buffers of the program that results.
mlir::FailureOr<Buffers> insertCopies(mlir::Block &body, const Target &target);

/// The same for a program that may have been written by hand, or allocated
/// before. Its transfers are checked, and put back where a plan has them.
mlir::FailureOr<Buffers> layOutAgain(mlir::Block &body, const Target &target);

} // namespace autochunk

#endif // AUTOCHUNK_TRANSFORMS_ALLOCATE_H
