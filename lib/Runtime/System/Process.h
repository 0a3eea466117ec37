//===- Process.h - Starting other programs, never through a shell ---------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_SYSTEM_PROCESS_H
#define AUTOCHUNK_LIB_RUNTIME_SYSTEM_PROCESS_H

#include "Files.h"

#include <optional>
#include <string>
#include <vector>

namespace autochunk::rt {

/// The absolute path of `name`, which is looked up on PATH unless it has a
/// slash.
std::optional<Path> findProgram(const std::string &name);

struct ProcessOptions {
  /// The working directory; this process's if empty.
  Path folder;
  /// Whether standard error joins the output, and not this process's.
  bool captureErrors = false;
};

struct ProcessResult {
  /// 128 plus the signal's number if one ended the program.
  int exitCode;
  std::string output;
};

/// Runs `command`, whose first word is an absolute path, and waits for it.
ProcessResult runProcess(std::vector<std::string> command,
                         const ProcessOptions &options = {});

} // namespace autochunk::rt

#endif // AUTOCHUNK_LIB_RUNTIME_SYSTEM_PROCESS_H
