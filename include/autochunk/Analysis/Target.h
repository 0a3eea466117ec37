//===- Target.h - The device that a program is planned for ----------------===//

#ifndef AUTOCHUNK_ANALYSIS_TARGET_H
#define AUTOCHUNK_ANALYSIS_TARGET_H

#include "autochunk/Runtime/Types.h"
#include "mlir/IR/BuiltinOps.h"

namespace autochunk {

/// A module carries its target in attributes, so that every pass and the
/// emitter agree on it. One that has none is for CUDA without TF32.
struct Target {
  rt::Device device = rt::Device::Cuda;
  bool convTF32 = false;
  bool matmulTF32 = false;

  static Target of(mlir::ModuleOp module);
  void attachTo(mlir::ModuleOp module) const;

  bool isCuda() const { return device == rt::Device::Cuda; }

  /// What the arena's buffers are aligned to.
  int64_t getAlignment() const { return isCuda() ? 256 : 64; }
  /// The most that an allocation of `bytes` can count for in the caller's
  /// allocator.
  int64_t getChargedBytes(int64_t bytes) const;
};

} // namespace autochunk

#endif // AUTOCHUNK_ANALYSIS_TARGET_H
