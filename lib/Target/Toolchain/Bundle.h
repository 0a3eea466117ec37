//===- Bundle.h - Writing a compiled model's folder -----------------------===//

#ifndef AUTOCHUNK_LIB_TARGET_TOOLCHAIN_BUNDLE_H
#define AUTOCHUNK_LIB_TARGET_TOOLCHAIN_BUNDLE_H

#include "Runtime/Schedule/Schedule.h"
#include "Runtime/Tensors/Safetensors.h"

namespace autochunk {

/// The contents of a compiled model. Failures throw rt::Error.
struct Bundle {
  /// Fills in the fingerprints and the kernels' sizes, and writes the folder
  /// whole or not at all. It replaces only a compiled model or an empty folder.
  void write(const rt::Path &folder);

  rt::Manifest manifest;
  rt::Schedule schedule;
  /// The code of each of the schedule's kernels.
  std::vector<std::string> images;
  std::string module, source, report;
  rt::NamedTensors weights;
};

} // namespace autochunk

#endif // AUTOCHUNK_LIB_TARGET_TOOLCHAIN_BUNDLE_H
