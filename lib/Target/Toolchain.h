//===- Toolchain.h - From emitted source to a shared library --------------===//

#ifndef AUTOCHUNK_LIB_TARGET_TOOLCHAIN_H
#define AUTOCHUNK_LIB_TARGET_TOOLCHAIN_H

#include "Runtime/Files.h"
#include "Runtime/Manifest.h"

namespace autochunk {

/// The C++ compiler or nvcc, set up for one target. Failures throw rt::Error.
class Toolchain {
public:
  /// Finds the compiler. An empty `arch` means this machine's processor, or its
  /// GPU of that index.
  Toolchain(rt::Device device, const std::string &arch, int deviceIndex);

  const rt::Target &getTarget() const { return target; }

  /// Returns the bytes of the library.
  std::string build(std::string_view source) const;

private:
  void setUpCpu(const std::string &arch);
  void setUpCuda(const std::string &arch, int deviceIndex);
  std::string run(std::vector<std::string> arguments,
                  const rt::Path &folder = {}) const;

  rt::Target target;
  /// The compiler and the flags that come before and after the source.
  std::vector<std::string> command, libraries;
};

} // namespace autochunk

#endif // AUTOCHUNK_LIB_TARGET_TOOLCHAIN_H
