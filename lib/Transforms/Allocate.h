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

/// The same, and any transfers are checked and put just before their waits. So
/// a program packs alike whether it is fresh from a plan or allocated already.
mlir::FailureOr<Buffers> layOut(mlir::Block &body, const Target &target);

} // namespace autochunk

#endif // AUTOCHUNK_TRANSFORMS_ALLOCATE_H
