//===- Footprint.h - Where a box lies in memory ---------------------------===//

#ifndef AUTOCHUNK_PLANNING_FOOTPRINT_H
#define AUTOCHUNK_PLANNING_FOOTPRINT_H

#include "autochunk/Planning/Rule.h"
#include "llvm/ADT/STLExtras.h"

namespace autochunk {

/// The elements of a box in a row-major tensor, whatever the tensor's shape.
struct Footprint {
  Footprint(llvm::ArrayRef<Interval> box, llvm::ArrayRef<int64_t> shape) {
    int64_t stride = 1;
    for (auto [interval, size] :
         llvm::zip(llvm::reverse(box), llvm::reverse(shape))) {
      offset += interval.begin * stride;
      if (runs.back().first * runs.back().second == stride)
        runs.back().first *= interval.size();
      else if (interval.size() > 1)
        runs.emplace_back(interval.size(), stride);
      stride *= size;
    }
  }

  bool isContiguous() const { return runs.size() == 1; }
  /// How many contiguous pieces it has.
  int64_t countPieces() const {
    return llvm::product_of(llvm::make_first_range(llvm::drop_begin(runs)));
  }
  bool operator==(const Footprint &) const = default;

  int64_t offset = 0;
  /// Lengths and strides, the innermost first.
  llvm::SmallVector<std::pair<int64_t, int64_t>, 4> runs = {{1, 1}};
};

} // namespace autochunk

#endif // AUTOCHUNK_PLANNING_FOOTPRINT_H
