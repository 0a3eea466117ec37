//===- Rows.h - A reduction inside the kernel that reads it ---------------===//
//
// A norm or a softmax is two steps: its statistics, and a map that applies
// them. As one launch, it finds a row's statistics just before it needs them,
// and reads the row a second time from the cache.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_LIB_TARGET_KERNELS_ROWS_H
#define AUTOCHUNK_LIB_TARGET_KERNELS_ROWS_H

#include "KernelTile.h"

namespace autochunk {

/// The launch that does both, if each of the map's rows reads one of the
/// reduction's outputs. And the reduction may read only what the map does at
/// the same place: nothing else is sure to be still there.
std::optional<KernelLaunch> mapRows(KernelTile &map, KernelTile &reduction);

} // namespace autochunk

#endif // AUTOCHUNK_LIB_TARGET_KERNELS_ROWS_H
