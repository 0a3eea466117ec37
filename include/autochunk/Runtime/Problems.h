//===- Problems.h - The library calls of a compiled program ---------------===//
//
// A problem describes work that a program hands to a backend. Its header has
// all that the compiler and the runtime must agree on:
//
// - a Record, and its `kName` in a schedule;
// - its `Operands`: the pointers that it reads, and then `kResults` that it
// writes;
// - `getArithmetic`, for the cost model;
// - `workspaceBytes`, the scratch memory within which each backend must solve
// it.
//   That counts against the user's limit, so it is small beside the tensors
//   unless more buys much speed. It ignores strides, and shrinks with the
//   problem.
//
// Each backend has an overload of `run` for it.
//
// Sizes and strides count elements. No size is zero. A pointer is aligned to
// its element and perhaps no further; a workspace is aligned to 256 bytes.
// Half types accumulate in f32.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_RUNTIME_PROBLEMS_H
#define AUTOCHUNK_RUNTIME_PROBLEMS_H

#include "autochunk/Runtime/Library/Attention.h"
#include "autochunk/Runtime/Library/AttentionGradient.h"
#include "autochunk/Runtime/Library/Conv.h"
#include "autochunk/Runtime/Library/Decode.h"
#include "autochunk/Runtime/Library/Fft.h"
#include "autochunk/Runtime/Library/Lines.h"
#include "autochunk/Runtime/Library/Matmul.h"
#include "autochunk/Runtime/Library/NormedConv.h"
#include "autochunk/Runtime/Library/Routed.h"

#include <cstring>
#include <variant>

namespace autochunk::rt {

using Problem = std::variant<ConvProblem, MatmulProblem, AttentionProblem,
                             ScanProblem, ArgsortProblem, ScatterProblem,
                             FilterGradientProblem, FftProblem, RoutedProblem,
                             DecodeProblem, AttentionGradientProblem,
                             GatedMatmulProblem, NormedConvProblem>;

/// How many tensors a call reads, absent ones included, and how many it writes.
inline std::pair<size_t, size_t> countOperands(const Problem &problem) {
  return std::visit(
      []<typename P>(const P &) {
        using Operands = typename P::Operands;
        return std::pair(sizeof(Operands) / sizeof(void *) - Operands::kResults,
                         Operands::kResults);
      },
      problem);
}

/// Calls `run` with the problem in its own type, and `pointers` as its
/// Operands.
template <typename Run>
void visitCall(const Problem &problem, const void *const *pointers, Run &&run) {
  std::visit(
      [&]<typename P>(const P &typed) {
        typename P::Operands operands;
        std::memcpy(static_cast<void *>(&operands),
                    static_cast<const void *>(pointers), sizeof operands);
        run(typed, operands);
      },
      problem);
}

} // namespace autochunk::rt

#endif // AUTOCHUNK_RUNTIME_PROBLEMS_H
