//===- Printers.h - The source for each kind of step ----------------------===//

#ifndef AUTOCHUNK_TARGET_PRINTERS_H
#define AUTOCHUNK_TARGET_PRINTERS_H

#include "Index.h"
#include "Source.h"

#include "autochunk/Analysis/Buffers.h"

namespace autochunk {

/// What the source of a program has named so far, and the text of both parts.
struct ProgramSource {
  ProgramSource(const Buffers &buffers, const Target &target)
      : buffers(buffers), target(target) {}

  Index getIndex(const LoopOffset &offset) const;
  /// A pointer to the first element of `value`, or `nullptr` if that is null.
  std::string spellPointer(mlir::Value value) const;
  /// A pointer of `type` to the step's workspace.
  std::string spellWorkspace(mlir::Operation *step, llvm::StringRef type) const;

  const Buffers &buffers;
  Target target;
  Definitions definitions;
  SourceWriter program;
  llvm::DenseMap<unsigned, std::string> bufferNames;
  /// The induction variables of the enclosing loops.
  llvm::MapVector<mlir::Value, std::string> chunkNames;
  bool checksIndices = false;
};

/// Defines the kernel's struct, and launches it.
mlir::LogicalResult printKernel(graph::KernelOp kernel, ProgramSource &source);
/// Defines the step's problem, and hands it to the context.
void printLibraryCall(mlir::Operation *step, ProgramSource &source);

} // namespace autochunk

#endif // AUTOCHUNK_TARGET_PRINTERS_H
