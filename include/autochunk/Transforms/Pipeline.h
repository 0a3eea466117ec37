//===- Pipeline.h - From an imported graph to an allocated program --------===//

#ifndef AUTOCHUNK_TRANSFORMS_PIPELINE_H
#define AUTOCHUNK_TRANSFORMS_PIPELINE_H

#include "autochunk/Report/Report.h"
#include "autochunk/Runtime/Types.h"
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
  /// How much slower than the unchunked program a `min` plan may be.
  double maxSlowdown = 2;
  rt::Device device = rt::Device::Cuda;
  bool convTF32 = false;
  bool matmulTF32 = false;
  /// As in Target.
  std::vector<int64_t> allocator;
  /// Whether weights must stay row-major. If so, a convolution's filter is
  /// rearranged during each call, within the limit.
  bool keepWeightLayout = false;
  /// Whether the report gets a survey, unless the model is chunked already.
  bool surveys = false;
  /// Gives the device's free bytes, for `auto`.
  FreeBytesQuery freeBytes;
};

/// `maxMemory` has none of the forms of a limit.
class InvalidLimitError
    : public llvm::ErrorInfo<InvalidLimitError, llvm::StringError> {
public:
  using ErrorInfo::ErrorInfo;
  static char ID;
};

/// No plan fits. The message names the minimum and the operations at the peak.
class MemoryLimitError : public llvm::ErrorInfo<MemoryLimitError> {
public:
  MemoryLimitError(std::string text, int64_t minimumBytes)
      : text(std::move(text)), minimumBytes(minimumBytes) {}

  void log(llvm::raw_ostream &os) const override { os << text; }
  std::error_code convertToErrorCode() const override {
    return std::make_error_code(std::errc::not_enough_memory);
  }
  int64_t getMinimumBytes() const { return minimumBytes; }

  static char ID;

private:
  std::string text;
  int64_t minimumBytes;
};

/// Adds the passes that simplify, fuse and chunk a module for its own target.
void addPlanningPasses(mlir::OpPassManager &manager,
                       const PipelineOptions &options,
                       ReportHandler handler = {});

/// Runs those for the target of `options`, and allocates `module`, which is
/// then ready to be emitted. Errors in the IR are also reported as diagnostics.
llvm::Expected<Report> runPipeline(mlir::ModuleOp module,
                                   const PipelineOptions &options);

} // namespace autochunk

#endif // AUTOCHUNK_TRANSFORMS_PIPELINE_H
