//===- Concatenations.h - Writing parts straight to their places ----------===//
//
//   %a = conv(%x)                     %a = conv(%x)
//   %b = conv(%a)                     %0 = insert_slice %a into empty
//   %c = kernel { concat %a, %b }  => %b = conv(%a)
//   %d = conv(%c)                     %1 = insert_slice %b into %0
//   %e = kernel { concat %a, %b, %d } %d = conv(extract_slice %1)
//                                     %e = insert_slice %d into %1
//
// Concatenations that share parts lie in one tensor, their canvas. It lives
// longer than any of them would, so a plan is tried both with this and without.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_TRANSFORMS_CHUNK_CONCATENATIONS_H
#define AUTOCHUNK_TRANSFORMS_CHUNK_CONCATENATIONS_H

#include "Graph/Graph.h"
#include "autochunk/Analysis/Target.h"

namespace autochunk {

/// Whether a fused program has any that might be joined in place.
bool hasConcatenations(mlir::Block &body);

/// Does so within each block of a planned program. Returns the seconds saved.
double joinInPlace(mlir::Block &body, const Target &target);

} // namespace autochunk

#endif // AUTOCHUNK_TRANSFORMS_CHUNK_CONCATENATIONS_H
