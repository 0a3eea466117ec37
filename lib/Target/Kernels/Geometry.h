//===- Geometry.h - How a kernel is spread over threads -------------------===//
//
// The launchers in Runtime/Kernels say what they make of a geometry.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_LIB_TARGET_KERNELS_GEOMETRY_H
#define AUTOCHUNK_LIB_TARGET_KERNELS_GEOMETRY_H

#include "autochunk/Runtime/Program.h"

namespace autochunk {

rt::Geometry spreadMap(rt::Device device, int64_t vectors, int64_t lanes);

/// For rows of that many `vectors`, each reduced and then mapped. Nothing if
/// they are too few to keep the device busy.
std::optional<rt::Geometry> spreadRows(rt::Device device, int64_t rows,
                                       int64_t vectors, int64_t lanes);

struct ReductionShape {
  int64_t outputs, length, lanes;
  /// Whether the lanes run along the reduction, and not across the outputs.
  bool alongRows;
  /// How many partial states of each output the workspace has room for.
  int64_t mostSplits;
};

struct SpreadReduction {
  rt::Geometry geometry;
  /// If there are several, a second kernel merges them.
  int64_t splits;
  rt::Geometry merging;
};

/// Every thread that takes part gets an element.
SpreadReduction spreadReduction(rt::Device device, const ReductionShape &shape);

} // namespace autochunk

#endif // AUTOCHUNK_LIB_TARGET_KERNELS_GEOMETRY_H
