//===- Compilers.h - From the text of one kernel to its code --------------===//

#ifndef AUTOCHUNK_LIB_TARGET_TOOLCHAIN_COMPILERS_H
#define AUTOCHUNK_LIB_TARGET_TOOLCHAIN_COMPILERS_H

#include "Runtime/Model/Manifest.h"

#include <memory>

namespace autochunk {

/// Failures throw rt::Error.
class KernelCompiler {
public:
  virtual ~KernelCompiler() = default;

  /// Returns what the backend loads. Threads may call this at once.
  virtual std::string compile(const std::string &source) const = 0;

  /// What the code needs of the machine that runs it.
  rt::Target target;
  /// All that the code depends on, beside the source and our headers.
  std::string identity;

protected:
  /// Throws the start of a compiler's `log`.
  [[noreturn]] static void fail(std::string_view what, std::string_view log);
};

/// The C++ compiler. An empty `arch` means this machine's processor.
std::unique_ptr<KernelCompiler> createHostCompiler(const std::string &arch);

/// NVRTC, which is loaded when a kernel first needs it. An empty `arch` means
/// the GPU of that index.
std::unique_ptr<KernelCompiler> createNvrtc(const std::string &arch,
                                            int deviceIndex);

} // namespace autochunk

#endif // AUTOCHUNK_LIB_TARGET_TOOLCHAIN_COMPILERS_H
