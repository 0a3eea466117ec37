//===- Libraries.h - The shared libraries that the core opens -------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_BACKEND_LIBRARIES_H
#define AUTOCHUNK_LIB_RUNTIME_BACKEND_LIBRARIES_H

#include "Backend.h"

namespace autochunk::rt {

/// Opens a device on first use. It stays open until the process ends.
Backend &getBackend(Device device, int index);

/// One for the process, which its backends share.
CaptureGate &getCaptureGate();

} // namespace autochunk::rt

#endif // AUTOCHUNK_LIB_RUNTIME_BACKEND_LIBRARIES_H
