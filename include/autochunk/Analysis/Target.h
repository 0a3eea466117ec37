//===- Target.h - The device that a program is planned for ----------------===//

#ifndef AUTOCHUNK_ANALYSIS_TARGET_H
#define AUTOCHUNK_ANALYSIS_TARGET_H

#include "autochunk/Planning/Transport.h"
#include "autochunk/Runtime/Machine.h"
#include "mlir/IR/BuiltinOps.h"

namespace autochunk {

/// A module carries its target in attributes, so that every pass and the
/// emitter agree on it. One that has none is for CUDA without TF32.
struct Target {
  rt::Device device = rt::Device::Cuda;
  bool convTF32 = false;
  bool matmulTF32 = false;
  /// The settings of PyTorch's allocator that make a block larger than its
  /// request; empty for the defaults. First `max_split_size` in bytes, or 0,
  /// and `max_non_split_rounding_size`. Then `roundup_power2_divisions` for
  /// sizes below 2 MiB, below 4 MiB and so on; the last holds for all the rest.
  llvm::ArrayRef<int64_t> allocator = {};
  /// Without one, the device's default holds.
  std::optional<rt::Machine> machine = {};

  static Target of(mlir::ModuleOp module);
  void attachTo(mlir::ModuleOp module) const;

  bool isCuda() const { return device == rt::Device::Cuda; }
  rt::Machine getMachine() const {
    return machine.value_or(rt::Machine::getDefault(device));
  }
  Link getLink() const;

  /// What the arena's buffers are aligned to.
  int64_t getAlignment() const { return isCuda() ? 256 : 64; }
  /// The most that an allocation of `bytes` can count for in the caller's
  /// allocator.
  int64_t getChargedBytes(int64_t bytes) const;
  /// The room of a weight in the one block that holds all that are kept.
  static int64_t getKeptBytes(int64_t bytes) { return (bytes + 255) & -256; }
};

} // namespace autochunk

#endif // AUTOCHUNK_ANALYSIS_TARGET_H
