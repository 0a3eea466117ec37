//===- Bundle.h - Writing a compiled model's folder -----------------------===//

#ifndef AUTOCHUNK_LIB_TARGET_BUNDLE_H
#define AUTOCHUNK_LIB_TARGET_BUNDLE_H

#include "Runtime/Manifest.h"
#include "Runtime/Safetensors.h"

namespace autochunk {

/// The contents of a compiled model. Failures throw rt::Error.
struct Bundle {
  /// Fills in the program's fingerprint, and writes the folder whole or not at
  /// all. It replaces only a compiled model or an empty folder.
  void write(const rt::Path &folder);

  rt::Manifest manifest;
  std::string module, source, program, report;
  rt::NamedTensors weights;
};

} // namespace autochunk

#endif // AUTOCHUNK_LIB_TARGET_BUNDLE_H
