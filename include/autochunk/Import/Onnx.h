//===- Onnx.h - From an ONNX model to the graph dialect -------------------===//

#ifndef AUTOCHUNK_IMPORT_ONNX_H
#define AUTOCHUNK_IMPORT_ONNX_H

#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/OwningOpRef.h"
#include "llvm/Support/MemoryBufferRef.h"

#include <string>
#include <vector>

namespace autochunk {

struct OnnxImportOptions {
  /// The sizes of symbolic dimensions, each as `name=size`: the values of the
  /// tools' `--dim`.
  std::vector<std::string> dimensions;
  /// The safetensors file to write, which becomes the module's `graph.weights`.
  /// If this is empty, the weights are checked but not written.
  std::string weightsPath;
};

/// Imports `model`, whose identifier is the path of its file: external data is
/// read from that folder. Loads the dialects that it needs.
///
/// A failure reports every cause as a diagnostic, writes nothing and gives
/// null.
mlir::OwningOpRef<mlir::ModuleOp> importOnnx(llvm::MemoryBufferRef model,
                                             mlir::MLIRContext &context,
                                             const OnnxImportOptions &options);

/// Registers the translation `--import-onnx`, with `--dim` and `--weights`.
void registerOnnxImport();

} // namespace autochunk

#endif // AUTOCHUNK_IMPORT_ONNX_H
