//===- Pipeline.h - From an imported graph to an allocated program --------===//

#ifndef AUTOCHUNK_TRANSFORMS_PIPELINE_H
#define AUTOCHUNK_TRANSFORMS_PIPELINE_H

#include "autochunk/Report/Report.h"
#include "autochunk/Runtime/Machine.h"
#include "mlir/IR/BuiltinOps.h"
#include "llvm/Support/Error.h"

#include <functional>
#include <string>

namespace mlir {
class OpPassManager;
} // namespace mlir

namespace autochunk {

using FreeBytesQuery = std::function<llvm::Expected<int64_t>(rt::Device)>;
/// Takes the report of a plan, or the reason that there is none.
using ReportHandler = std::function<void(llvm::Expected<Report>)>;

struct PipelineOptions {
  /// Any form of `--max-memory`; empty for no limit.
  std::string maxMemory;
  /// A size, `0` or `auto`. If it is empty, CUDA has `auto`, as has the CPU
  /// once anything is said to lie on the host.
  std::string maxHostMemory;
  /// Any of `weights`, `inputs` and `outputs`.
  std::vector<std::string> onHost;
  /// How much slower than the unchunked program a `min` plan may be.
  double maxSlowdown = 2;
  rt::Device device = rt::Device::Cuda;
  bool convTF32 = false;
  bool matmulTF32 = false;
  /// As in Target.
  std::vector<int64_t> allocator;
  std::optional<rt::Machine> machine;
  /// Whether weights must stay row-major. If so, a convolution's filter is
  /// rearranged during each call, within the limit.
  bool keepWeightLayout = false;
  /// Whether the report gets a survey, unless the model is chunked already.
  bool surveys = false;
  /// Gives the free bytes of the device or of the host, for `auto`.
  FreeBytesQuery freeBytes;
};

/// The value of an `option` has none of the forms of a limit.
class InvalidLimitError
    : public llvm::ErrorInfo<InvalidLimitError, llvm::StringError> {
public:
  InvalidLimitError(const char *option, llvm::Error cause)
      : ErrorInfo(toString(std::move(cause)), llvm::inconvertibleErrorCode()),
        option(option) {}

  const char *option;
  static char ID;
};

/// No plan fits. The message names the minimum and the operations at the peak.
class MemoryLimitError : public llvm::ErrorInfo<MemoryLimitError> {
public:
  MemoryLimitError(std::string text, int64_t minimumBytes,
                   std::optional<int64_t> hostBytes)
      : text(std::move(text)), minimumBytes(minimumBytes),
        hostBytes(hostBytes) {}

  void log(llvm::raw_ostream &os) const override { os << text; }
  std::error_code convertToErrorCode() const override {
    return std::make_error_code(std::errc::not_enough_memory);
  }
  int64_t getMinimumBytes() const { return minimumBytes; }
  /// A limit for the host with which the model would have fitted, if any.
  std::optional<int64_t> getHostBytes() const { return hostBytes; }

  static char ID;

private:
  std::string text;
  int64_t minimumBytes;
  std::optional<int64_t> hostBytes;
};

/// Adds the passes that place, simplify, fuse and chunk a module for its own
/// target.
void addPlanningPasses(mlir::OpPassManager &manager,
                       const PipelineOptions &options,
                       ReportHandler handler = {});

/// Runs those for the target of `options`, and allocates `module`, which is
/// then ready to be emitted. Errors in the IR are also reported as diagnostics.
llvm::Expected<Report> runPipeline(mlir::ModuleOp module,
                                   const PipelineOptions &options);

} // namespace autochunk

#endif // AUTOCHUNK_TRANSFORMS_PIPELINE_H
