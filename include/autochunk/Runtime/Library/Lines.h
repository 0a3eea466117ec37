//===- Lines.h - Scans, sorts and scatters along one dimension ------------===//

#ifndef AUTOCHUNK_RUNTIME_LIBRARY_LINES_H
#define AUTOCHUNK_RUNTIME_LIBRARY_LINES_H

#include "autochunk/Runtime/Library/Common.h"

namespace autochunk::rt {

AUTOCHUNK_ENUM(Combiner, Replace, Sum, Product, Max, Min, LogAddExp)

struct LineOperands {
  const void *input;
  void *output;
  static constexpr size_t kResults = 1;
};

/// An inclusive scan along the middle of a packed [outer, length, inner].
struct ScanProblem {
  DType type;
  int64_t outer, length, inner;
  Combiner combiner;

  AUTOCHUNK_FIELDS(type, outer, length, inner, combiner)
  static constexpr std::string_view kName = "scan";
  using Operands = LineOperands;
};

constexpr Arithmetic getArithmetic(const ScanProblem &) {
  return kNoArithmetic;
}
constexpr int64_t workspaceBytes(const ScanProblem &, Device) { return 0; }

/// The I64 positions that stably sort the middle of a packed
/// [outer, length, inner]. NaN is the largest value.
struct ArgsortProblem {
  DType type;
  int64_t outer, length, inner;
  bool descending;
  /// If set, the output is [outer, count, inner]: just the first positions.
  std::optional<int64_t> count = {};

  static constexpr int64_t kMaxCount = 1024;

  AUTOCHUNK_FIELDS(type, outer, length, inner, descending, count)
  static constexpr std::string_view kName = "argsort";
  using Operands = LineOperands;
};

constexpr Arithmetic getArithmetic(const ArgsortProblem &) {
  return kNoArithmetic;
}

/// A GPU merges into a second copy of the positions. The CPU sorts a strided
/// line in a packed copy. Neither needs one to find just the first few.
constexpr int64_t workspaceBytes(const ArgsortProblem &p, Device device) {
  if (p.count)
    return 0;
  int64_t lines = device == Device::Cuda ? p.outer * p.inner : p.inner != 1;
  return lines * p.length * byteWidth(DType::I64);
}

struct ScatterOperands {
  const void *input, *indices, *updates;
  void *output;
  static constexpr size_t kResults = 1;
};

/// output = input, then output[o, indices[o, u, i], i] is combined with
/// updates[o, u, i]. Input and output are packed [outer, length, inner]; the
/// I64 indices and the updates are packed [outer, updates, inner]. A negative
/// index counts from the end, and one out of range is skipped. The output may
/// be the input.
struct ScatterProblem {
  DType type;
  int64_t outer, length, updates, inner;
  Combiner combiner;
  /// Whether the indices are [outer, updates] instead, one for each whole row.
  std::optional<bool> movesRows = {};
  /// Whether the updates keep their order in a call that is not deterministic.
  std::optional<bool> inOrder = {};

  AUTOCHUNK_FIELDS(type, outer, length, updates, inner, combiner, movesRows,
                   inOrder)
  static constexpr std::string_view kName = "scatter";
  using Operands = ScatterOperands;
};

constexpr Arithmetic getArithmetic(const ScatterProblem &) {
  return kNoArithmetic;
}

/// Whether a GPU would be mostly idle if it took each line's updates in turn.
constexpr bool hasFewLongLines(const ScatterProblem &p) {
  constexpr int64_t kFewLines = 512, kLongLine = 2048;
  return p.outer * p.inner < kFewLines &&
         p.updates > (p.combiner == Combiner::Replace ? 32 : 1) * kLongLine;
}

/// To keep the order of such lines it sorts their indices, in three copies.
constexpr int64_t workspaceBytes(const ScatterProblem &p, Device device) {
  if (device != Device::Cuda || !p.inOrder.value_or(false) ||
      !hasFewLongLines(p))
    return 0;
  int64_t lines = p.outer * (p.movesRows.value_or(false) ? 1 : p.inner);
  return 3 * lines * p.updates * byteWidth(DType::I64);
}

} // namespace autochunk::rt

#endif // AUTOCHUNK_RUNTIME_LIBRARY_LINES_H
