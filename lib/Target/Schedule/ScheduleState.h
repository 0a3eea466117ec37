//===- ScheduleState.h - What the steps of one schedule share -------------===//

#ifndef AUTOCHUNK_LIB_TARGET_SCHEDULE_SCHEDULESTATE_H
#define AUTOCHUNK_LIB_TARGET_SCHEDULE_SCHEDULESTATE_H

#include "Compiled.h"
#include "Target/Kernels/Index.h"
#include "Target/Source/Source.h"

#include "autochunk/Analysis/Memory.h"

namespace autochunk {

/// A launch whose kernel has no number yet.
struct KernelLaunch {
  KernelSource source;
  rt::Launch launch;
};

/// Gives buffers and kernels their numbers in the schedule, as steps first use
/// them.
class ScheduleState {
public:
  ScheduleState(const Buffers &buffers, const Target &target)
      : buffers(buffers), target(target) {}

  /// These three return the number of a buffer in the schedule.
  int64_t getBuffer(mlir::Value value);
  std::optional<int64_t> getWorkspace(mlir::Operation *step);
  int64_t getFault();

  /// The channel of a `graph.channel`, or of a transfer that has none.
  int64_t getChannel(mlir::Value pending);

  /// The number, from 1, of a message with which a kernel can fail.
  int32_t getMessage(const std::string &message);

  Index getIndex(const LoopOffset &offset) const;
  /// Where the first element of `value` is.
  rt::Address locate(mlir::Value value);
  /// The same for a `value` that may be null.
  rt::Operand getAddress(mlir::Value value);

  /// Returns the kernel's number. A new one is named after the module at
  /// `path`.
  int64_t getKernel(KernelSource source, llvm::StringRef path,
                    llvm::StringRef kind);

  /// Says that `value` is the input or the weight of this number.
  void addExternal(mlir::Value value, llvm::StringRef name, rt::Space space,
                   size_t number);

  const Buffers &buffers;
  Target target;
  /// The induction variables of the enclosing loops.
  llvm::SmallVector<mlir::Value> loops;
  /// For the later kernels that do an earlier one's reduction too.
  llvm::DenseMap<mlir::Operation *, KernelLaunch> rowLaunches;
  CompiledProgram program;

private:
  int64_t addBuffer(rt::Buffer buffer);
  int64_t addBuffer(std::string name, Place place, rt::DType type,
                    llvm::ArrayRef<int64_t> shape);

  Namer namer;
  /// By the number in `buffers`, and by the kernel's text.
  llvm::DenseMap<unsigned, int64_t> bufferNumbers;
  llvm::StringMap<int64_t> kernelNumbers;
  llvm::DenseMap<mlir::Value, int64_t> channelNumbers;
  llvm::StringMap<int32_t> messageNumbers;
  std::optional<int64_t> fault;
};

} // namespace autochunk

#endif // AUTOCHUNK_LIB_TARGET_SCHEDULE_SCHEDULESTATE_H
