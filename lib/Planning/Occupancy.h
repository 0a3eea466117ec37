//===- Occupancy.h - Which addresses are taken, and when ------------------===//
//
// A segment tree over time. Each node lists the addresses that are taken
// throughout its span, and those that are taken at any point in it. Touching
// ranges merge, so a stack of a thousand blocks is passed in one step.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_LIB_PLANNING_OCCUPANCY_H
#define AUTOCHUNK_LIB_PLANNING_OCCUPANCY_H

#include "autochunk/Planning/Packing.h"
#include "llvm/ADT/SmallVector.h"

#include <optional>

namespace autochunk {

/// The addresses from `begin` up to `end`.
struct Extent {
  int64_t begin, end;
};

/// Renumbers the steps of `blocks` with as few as keep the same ones alive
/// together, and returns how many that is.
int compressTime(llvm::MutableArrayRef<Lifetime> blocks);

class Occupancy {
public:
  explicit Occupancy(int steps);

  void clear();
  void take(Extent extent, int first, int last);

  /// The end of the highest extent that is taken during `life`.
  int64_t getTop(const Lifetime &life) const;

  /// Memory that a block may overlap from step `first` to `last`, in which it
  /// has one owner, as long as the block does not begin strictly inside
  /// `barred`.
  struct Shared {
    Extent extent, barred;
    int first, last;
  };

  /// The lowest address in `within` at which `life` fits. It gives up after
  /// `patience` gaps that are too small. `shared` is in order of time.
  std::optional<int64_t> findGap(const Lifetime &life, Extent within,
                                 llvm::ArrayRef<Shared> shared,
                                 int64_t patience) const;

private:
  /// In order, and apart.
  using Extents = llvm::SmallVector<Extent, 1>;
  struct Node {
    Extents throughout, sometime;
  };

  /// Calls `visit` on lists that hold, together, all that is taken in the span.
  template <typename Visit>
  void visitTaken(int first, int last, Visit visit) const;

  /// The root is node 1, and step `i` is node `leaves + i`.
  unsigned leaves;
  std::vector<Node> nodes;
};

} // namespace autochunk

#endif // AUTOCHUNK_LIB_PLANNING_OCCUPANCY_H
