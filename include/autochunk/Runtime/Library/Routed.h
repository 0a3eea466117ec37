//===- Routed.h - Products in which each row chooses its matrix -----------===//

#ifndef AUTOCHUNK_RUNTIME_LIBRARY_ROUTED_H
#define AUTOCHUNK_RUNTIME_LIBRARY_ROUTED_H

#include "autochunk/Runtime/Library/Common.h"

namespace autochunk::rt {

struct RoutedOperands {
  const void *lhs, *rhs, *routes;
  void *output;
  static constexpr size_t kResults = 1;
};

/// output[r] = lhs[r / sharing] * rhs[routes[r]], on floats, or zeros where the
/// route is not that of an expert.
///
/// The I64 routes are [rows], the lhs packed [rows / sharing, k] and the output
/// packed [rows, n]. The rhs is [experts, k, n]; one of its last two strides is
/// 1.
struct RoutedProblem {
  DType type;
  int64_t rows, sharing, experts, n, k;
  int64_t rhsStrides[3];
  bool allowTF32;

  static constexpr int64_t kMaxRows = 1 << 30, kMaxExperts = 4096;

  AUTOCHUNK_FIELDS(type, rows, sharing, experts, n, k, rhsStrides, allowTF32)
  static constexpr std::string_view kName = "routed_matmul";
  using Operands = RoutedOperands;
};

/// The rows are taken to spread evenly over the experts.
constexpr Arithmetic getArithmetic(const RoutedProblem &p) {
  int64_t chosen = std::min(p.experts, p.rows);
  return {chosen, ceilDiv(p.rows, chosen), p.n, p.k, p.type, p.allowTF32};
}

namespace cuda {

/// Rows with one route, as a range of the rows sorted by their routes.
struct RoutedTile {
  static constexpr int32_t kRows = 128;

  /// The most that any routes need. Each route may leave one partly filled.
  static constexpr int64_t countFor(const RoutedProblem &p) {
    return p.rows / kRows + std::min(p.experts + 1, p.rows);
  }

  int32_t route, begin, size;
};

} // namespace cuda

/// The numbers of the rows, sorted; and on a GPU, their tiles.
constexpr int64_t workspaceBytes(const RoutedProblem &p, Device device) {
  int64_t tiles = device == Device::Cuda ? cuda::RoutedTile::countFor(p) : 0;
  return p.rows * byteWidth(DType::I32) +
         tiles * int64_t{sizeof(cuda::RoutedTile)};
}

} // namespace autochunk::rt

#endif // AUTOCHUNK_RUNTIME_LIBRARY_ROUTED_H
