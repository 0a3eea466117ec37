//===- Emit.h - Source code for an allocated program ----------------------===//

#ifndef AUTOCHUNK_TARGET_EMIT_H
#define AUTOCHUNK_TARGET_EMIT_H

#include "autochunk/Runtime/Types.h"
#include "mlir/IR/BuiltinOps.h"

#include <string>
#include <vector>

namespace autochunk {

/// One tensor of rt::Arguments.
struct TensorSignature {
  std::string name;
  rt::DType type;
  std::vector<int64_t> shape;
  /// The dimensions of `shape` from outermost to innermost in memory. Only a
  /// weight's can differ from 0, 1, 2, ...
  std::vector<int64_t> order;
  bool isGradient = false;
};

/// What a caller must supply, in the order of rt::Arguments.
struct ProgramSignature {
  rt::Device device;
  std::vector<TensorSignature> inputs, weights, outputs;
  int64_t arenaBytes;
  /// Whether any kernel can set rt::Arguments::indexFault.
  bool checksIndices;
  /// The messages to which rt::encodeFault refers.
  std::vector<std::string> faults;
};

/// Writes the allocated `module` as one CUDA or C++ source file, for the device
/// that it was planned for.
mlir::FailureOr<ProgramSignature> emitProgram(mlir::ModuleOp module,
                                              llvm::raw_ostream &os);

} // namespace autochunk

#endif // AUTOCHUNK_TARGET_EMIT_H
