//===- Compiled.h - What the compiler makes of a module -------------------===//

#ifndef AUTOCHUNK_LIB_TARGET_SCHEDULE_COMPILED_H
#define AUTOCHUNK_LIB_TARGET_SCHEDULE_COMPILED_H

#include "Runtime/Schedule/Schedule.h"

namespace autochunk {

/// The text of a kernel. It names neither the model nor its sizes.
struct KernelSource {
  /// Defines the kernel as `name`.
  std::string define(std::string_view name) const;
  /// A file that defines it under its `symbol`.
  std::string getUnit(rt::Device device) const;

  std::string symbol;
  /// A template of Runtime/Kernels, and its arguments before the body.
  std::string launcher, reducer;
  /// The members of the function object, if it has one.
  std::string body;
};

/// The manifest lacks the fingerprints and all of the target but its device,
/// and the schedule lacks the sizes of the kernels' code.
struct CompiledProgram {
  /// A whole program in CUDA C++ or C++, which does what the schedule says.
  std::string printSource() const;

  rt::Manifest manifest;
  rt::Schedule schedule;
  /// For each of the schedule's kernels.
  std::vector<KernelSource> kernels;
};

} // namespace autochunk

#endif // AUTOCHUNK_LIB_TARGET_SCHEDULE_COMPILED_H
