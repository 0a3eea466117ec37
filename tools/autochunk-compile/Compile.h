//===- Compile.h - From a model's file to a folder ------------------------===//

#ifndef AUTOCHUNK_TOOLS_AUTOCHUNK_COMPILE_COMPILE_H
#define AUTOCHUNK_TOOLS_AUTOCHUNK_COMPILE_COMPILE_H

#include "ToolSupport/Devices.h"
#include "autochunk/Transforms/Pipeline.h"

#include <optional>
#include <string>
#include <vector>

namespace autochunk {

/// docs/compiled-models.md describes each of these.
struct CompileOptions {
  std::string input, output, html, machine;
  /// Its `device`, `machine`, `surveys` and `freeBytes` are filled in.
  PipelineOptions pipeline;
  std::optional<rt::Device> device;
  int deviceIndex = 0;
  std::string arch;
  std::vector<std::string> dimensions;
  std::string weights;
  bool noWeights = false, planOnly = false, quiet = false, jsonProgress = false;
};

/// An error is one of Pipeline.h's, an UnavailableError or a plain message.
llvm::Expected<Report> compile(CompileOptions options);

} // namespace autochunk

#endif // AUTOCHUNK_TOOLS_AUTOCHUNK_COMPILE_COMPILE_H
