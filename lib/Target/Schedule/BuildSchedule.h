//===- BuildSchedule.h - From an allocated module to a schedule -----------===//

#ifndef AUTOCHUNK_LIB_TARGET_SCHEDULE_BUILDSCHEDULE_H
#define AUTOCHUNK_LIB_TARGET_SCHEDULE_BUILDSCHEDULE_H

#include "Compiled.h"

#include "mlir/IR/BuiltinOps.h"

namespace autochunk {

/// It is for the device that the `module` was planned for.
mlir::FailureOr<CompiledProgram> buildSchedule(mlir::ModuleOp module);

} // namespace autochunk

#endif // AUTOCHUNK_LIB_TARGET_SCHEDULE_BUILDSCHEDULE_H
