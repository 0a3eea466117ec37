//===- Libraries.h - The shared libraries that the core opens -------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_LIBRARIES_H
#define AUTOCHUNK_LIB_RUNTIME_LIBRARIES_H

#include "Backend.h"
#include "Files.h"
#include "Manifest.h"

namespace autochunk::rt {

/// Opens a device on first use. It stays open until the process ends.
Backend &getBackend(Device device, int index);

/// One for the process, which its backends share.
CaptureGate &getCaptureGate();

/// A compiled model's program.so, loaded.
class ProgramLibrary {
public:
  /// Refuses a file that does not have the `expected` fingerprint.
  ProgramLibrary(const Path &path, const Fingerprint &expected);

  Program *getProgram() const { return program; }

private:
  struct Close {
    void operator()(void *library) const;
  };
  std::unique_ptr<void, Close> handle;
  Program *program = nullptr;
};

} // namespace autochunk::rt

#endif // AUTOCHUNK_LIB_RUNTIME_LIBRARIES_H
