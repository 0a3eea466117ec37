//===- Launches.h - A graph.kernel as text and launches -------------------===//

#ifndef AUTOCHUNK_LIB_TARGET_KERNELS_LAUNCHES_H
#define AUTOCHUNK_LIB_TARGET_KERNELS_LAUNCHES_H

#include "Target/Schedule/ScheduleState.h"

namespace autochunk {

/// Appends the steps that compute `kernel`.
mlir::LogicalResult scheduleKernel(graph::KernelOp kernel, ScheduleState &state,
                                   std::vector<rt::Step> &steps);

} // namespace autochunk

#endif // AUTOCHUNK_LIB_TARGET_KERNELS_LAUNCHES_H
