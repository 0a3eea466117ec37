//===- Rule.h - How an op's dimensions relate -----------------------------===//
//
// An op is a nest of loops: one for each dimension of its result, then one for
// each dimension that it reduces. Its rule answers a single question: to run a
// box of those loops, which box of each operand is needed? Parallel dimensions,
// windows, resampling and the factors of a reshape all answer it with the same
// quasi-affine map.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_PLANNING_RULE_H
#define AUTOCHUNK_PLANNING_RULE_H

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/SmallVector.h"
#include "llvm/Support/raw_ostream.h"

#include <cstdint>

namespace autochunk {

/// The indices from `begin` up to, but without, `end`.
struct Interval {
  int64_t begin = 0, end = 0;

  int64_t size() const { return end - begin; }
  bool operator==(const Interval &) const = default;
};

using Shape = llvm::SmallVector<int64_t, 5>;
using Box = llvm::SmallVector<Interval, 5>;

Box wholeBox(llvm::ArrayRef<int64_t> shape);
Shape sizesOf(llvm::ArrayRef<Interval> box);
int64_t volume(llvm::ArrayRef<Interval> box);
/// Grows `box` to hold `other` too. A box with no dimensions takes its value.
void unite(Box &box, llvm::ArrayRef<Interval> other);

/// Index i reads the indices from floor((i * scale + first) / divisor) to
/// floor((i * scale + last) / divisor), in a dimension of size `extent`.
struct IndexMap {
  enum class Border : uint8_t {
    /// What lies outside is the edge itself, or is not read.
    Clamp,
    /// What lies outside mirrors the inside.
    Reflect,
    /// The op pads each tile itself, by what falls outside.
    Pad,
  };

  int64_t extent;
  int64_t scale = 1, first = 0, last = 0, divisor = 1;
  Border border = Border::Clamp;
  /// If set, the end of the indices that are mapped. Reaching it reads to the
  /// end of the dimension, even if a stride skips the last elements: a whole
  /// tensor is cheaper to pass than a cropped one.
  int64_t domainEnd = 0;

  /// What `indices` read, inside the dimension or not.
  Interval reach(Interval indices) const;
  /// What `indices` need of the dimension. It is never empty.
  Interval apply(Interval indices) const;
  /// How far `indices` reach before the dimension, and how far after it.
  Interval padding(Interval indices) const;
  bool operator==(const IndexMap &) const = default;
};

/// What an op reads along one dimension of an operand.
struct Access {
  static constexpr int kNoLoop = -1;

  /// The loop whose indices go through `maps`. Without one, [0, extent) does.
  int loop = kNoLoop;
  int64_t extent = 0;
  llvm::SmallVector<IndexMap, 1> maps = {};

  static Access parallel(int64_t loop) { return {static_cast<int>(loop)}; }
  static Access whole(int64_t extent) { return {kNoLoop, extent}; }
  static Access mapped(int64_t loop, llvm::ArrayRef<IndexMap> maps) {
    return {static_cast<int>(loop), 0, llvm::SmallVector<IndexMap, 1>(maps)};
  }

  Interval apply(llvm::ArrayRef<Interval> loops) const;
  /// For an access through one window: how far `loops` reach past either end.
  Interval getPadding(llvm::ArrayRef<Interval> loops) const {
    return maps.front().padding(loops[loop]);
  }
  bool operator==(const Access &) const = default;
};

/// One way in which an op reads an operand: an access for each dimension.
struct Read {
  unsigned operand;
  llvm::SmallVector<Access, 4> dims = {};

  Box apply(llvm::ArrayRef<Interval> loops) const;
  /// This read of a value, carried on through one read of the value's producer.
  Read through(const Read &producerRead) const;
  bool operator==(const Read &) const = default;
};

struct Loop {
  int64_t extent;
  /// A tile begins and ends at a multiple of this.
  int64_t granule = 1;

  bool isBlocked() const { return granule >= extent; }
  bool operator==(const Loop &) const = default;
};

struct Rule {
  /// The result's dimensions, then the reductions.
  llvm::SmallVector<Loop, 5> loops;
  unsigned resultRank = 0;
  llvm::SmallVector<Read, 2> reads;

  /// A rule with one free loop for each dimension of `result`, and no reads.
  static Rule forResult(llvm::ArrayRef<int64_t> result);

  void block(int64_t loop) { loops[loop].granule = loops[loop].extent; }
  bool reduces(int loop) const { return loop >= static_cast<int>(resultRank); }
  Box wholeLoops() const;

  /// The least box of loops that the op can run and that holds `wanted`, a box
  /// of its result or of all its loops.
  Box cover(llvm::ArrayRef<Interval> wanted) const;
  /// The box of `operand` that all the reads of it need.
  Box needed(unsigned operand, llvm::ArrayRef<Interval> loops) const;

  void print(llvm::raw_ostream &os) const;
  bool operator==(const Rule &) const = default;
};

} // namespace autochunk

#endif // AUTOCHUNK_PLANNING_RULE_H
