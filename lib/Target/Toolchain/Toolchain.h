//===- Toolchain.h - Compiles kernels, through the disk cache -------------===//

#ifndef AUTOCHUNK_LIB_TARGET_TOOLCHAIN_TOOLCHAIN_H
#define AUTOCHUNK_LIB_TARGET_TOOLCHAIN_TOOLCHAIN_H

#include "Compilers.h"

namespace autochunk {

/// Failures throw rt::Error.
class Toolchain {
public:
  /// An empty `arch` means this machine's processor, or its GPU of that index.
  Toolchain(rt::Device device, const std::string &arch, int deviceIndex);

  const rt::Target &getTarget() const { return compiler->target; }

  /// Returns the code for each source. Those that the cache lacks are compiled
  /// in parallel.
  std::vector<std::string> build(std::span<const std::string> sources) const;

private:
  std::unique_ptr<KernelCompiler> compiler;
};

} // namespace autochunk

#endif // AUTOCHUNK_LIB_TARGET_TOOLCHAIN_TOOLCHAIN_H
