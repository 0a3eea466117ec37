//===- Devices.cpp - What the compiler asks of this machine ---------------===//

#include "Devices.h"

#include "Runtime/Backend/Libraries.h"
#include "Runtime/System/Files.h"
#include "Runtime/System/Host.h"

namespace autochunk {

char UnavailableError::ID;

llvm::Error toError(const std::exception &exception) {
  const auto *error = dynamic_cast<const rt::Error *>(&exception);
  if (error && error->getStatus() == AUTOCHUNK_UNAVAILABLE)
    return llvm::make_error<UnavailableError>(exception.what(),
                                              llvm::inconvertibleErrorCode());
  return llvm::createStringError(exception.what());
}

llvm::Expected<int64_t> getFreeBytes(rt::Device device, int index) {
  try {
    return device == rt::Device::Cpu
               ? rt::getHostFreeBytes()
               : rt::getBackend(device, index).getFreeBytes();
  } catch (const std::exception &exception) {
    return toError(exception);
  }
}

llvm::Expected<rt::Machine> readMachine(const std::string &path,
                                        rt::Device device) {
  try {
    rt::MappedFile file(path);
    return rt::blame(
        path, [&] { return rt::Machine::parse(file.getBytes(), device); });
  } catch (const std::exception &exception) {
    return toError(exception);
  }
}

} // namespace autochunk
