//===- Devices.h - What the compiler asks of this machine -----------------===//

#ifndef AUTOCHUNK_LIB_TOOLSUPPORT_DEVICES_H
#define AUTOCHUNK_LIB_TOOLSUPPORT_DEVICES_H

#include "autochunk/Runtime/Machine.h"
#include "llvm/Support/Error.h"

#include <exception>

namespace autochunk {

/// A compiler, library or driver is missing.
class UnavailableError
    : public llvm::ErrorInfo<UnavailableError, llvm::StringError> {
public:
  using ErrorInfo::ErrorInfo;
  static char ID;
};

/// What the runtime threw, as an UnavailableError or a plain message.
llvm::Error toError(const std::exception &exception);

llvm::Expected<int64_t> getFreeBytes(rt::Device device, int index);

/// Reads the description in the JSON file at `path`.
llvm::Expected<rt::Machine> readMachine(const std::string &path,
                                        rt::Device device);

} // namespace autochunk

#endif // AUTOCHUNK_LIB_TOOLSUPPORT_DEVICES_H
