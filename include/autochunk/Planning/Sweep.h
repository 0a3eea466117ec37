//===- Sweep.h - One loop nest, and the tiles of each iteration -----------===//
//
// A sweep stores some tensors, its targets, a chunk at a time. Each iteration
// owns a box of each target. What that needs of every other member follows by
// sending boxes backward through the rules, uniting them at forks. This is the
// only geometry there is, so any choice of targets and chunks is correct.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_PLANNING_SWEEP_H
#define AUTOCHUNK_PLANNING_SWEEP_H

#include "autochunk/Planning/Transport.h"

#include <optional>

namespace autochunk {

/// The position of `id` among `ids`, which ascend.
inline std::optional<size_t> findSorted(llvm::ArrayRef<NodeId> ids, NodeId id) {
  if (ids.empty() || id < ids.front() || id > ids.back())
    return std::nullopt;
  // An excerpt's steps have no gaps.
  if (ids.back() - ids.front() == ids.size() - 1)
    return id - ids.front();
  const NodeId *found = llvm::lower_bound(ids, id);
  return *found == id ? std::optional(found - ids.begin()) : std::nullopt;
}

struct SweepTarget {
  struct Axis {
    /// The loop of the target's rule that is chunked, and by how much. The last
    /// iteration takes whatever is left.
    int loop;
    int64_t chunk;
  };

  NodeId node;
  llvm::SmallVector<Axis, 2> axes = {};
  /// A stored tensor that dies here, and that the target may be written over.
  std::optional<NodeId> overwrites = {};
};

struct Sweep {
  /// What each iteration computes, in order. A member that is not a target is
  /// never stored, so another sweep that needs it computes it again.
  llvm::SmallVector<NodeId> members;
  llvm::SmallVector<SweepTarget, 2> targets;
  /// The trips of each loop, the outermost first. With none, each member just
  /// runs whole.
  llvm::SmallVector<int64_t, 2> trips;
  /// What packing should save, by sliding a target over an input.
  int64_t slidingBytes = 0;

  /// The iteration that is farthest from the borders.
  Shape getMiddle() const;
  std::optional<size_t> findMember(NodeId node) const {
    return findSorted(members, node);
  }
  const SweepTarget *findTarget(NodeId node) const;
};

/// Which results a plan counts on to slide over their inputs. The further one
/// trails, the larger is the gap that it leaves, and the worse it may pack.
enum class Sliding : uint8_t {
  None,
  /// Those that are written once the iteration has read the input.
  ByHalo,
  /// Also those that are written while it is being read.
  ByChunk,
};

/// The tiles of one iteration of a sweep.
class Tiles {
public:
  Tiles(const Dataflow &dataflow, const Sweep &sweep,
        llvm::ArrayRef<int64_t> iteration);

  /// The box of its loops that the member at `position` runs.
  const Box &getLoops(size_t position) const { return loops[position]; }
  /// The box of its result that it thereby computes.
  llvm::ArrayRef<Interval> getResult(size_t position) const;
  /// The box of the target's result that this iteration stores.
  Box getOwned(const SweepTarget &target) const;
  /// Whether the target's tile is only a part of its reduction.
  bool isPartial(const SweepTarget &target) const;
  /// Whether all that is read of the stored `input` lies where the owned box of
  /// `target` would, were it written over the input.
  bool readsOnlyOwned(const SweepTarget &target, NodeId input) const;

  /// The bytes that `target` and a dying `input` could share, if the one were
  /// written just behind where the other is read.
  int64_t getSlidingBytes(const SweepTarget &target, NodeId input,
                          Sliding sliding) const;

private:
  Box getRead(NodeId input) const;
  Box getOwnedLoops(const SweepTarget &target) const;

  const Dataflow &dataflow;
  const Sweep &sweep;
  llvm::SmallVector<int64_t, 2> iteration;
  std::vector<Box> loops;
};

/// The part of a tensor on the host that one iteration reads.
struct Upload {
  NodeId tensor;
  Box box = {};
  /// How many of the sweep's loops, from the outermost, it must lie in. It is
  /// the same in every trip of the others.
  size_t depth = 0;
};

/// In the order in which the members last read them.
llvm::SmallVector<Upload, 0>
findUploads(const Dataflow &dataflow, const Sweep &sweep, const Tiles &tiles);

struct SweepCost {
  int64_t bytes = 0;
  double seconds = 0;
};

/// What a choice must keep within.
struct Budget {
  int64_t bytes;
  double seconds;
  Sliding sliding;
  /// In the host's arena.
  int64_t hostBytes = 0;
};

/// The time of all iterations, and the most bytes that the sweep adds to what
/// is stored before it: its targets, tiles and workspaces. It is judged from
/// the `middle` iteration, and from the last if that is larger.
SweepCost priceSweep(const Dataflow &dataflow, const Sweep &sweep,
                     const Tiles &middle);

/// What to add to that time, for whole waves of blocks and for the tiles that
/// stay in the cache. It is not monotonic in the chunk, so the search ignores
/// it.
double getCorrection(const Dataflow &dataflow, const Sweep &sweep);

/// For a sweep with loops: what all iterations send across the link, and how
/// long they compute.
LinkUse getLinkUse(const Dataflow &dataflow, const Sweep &sweep);
double getWorkSeconds(const Dataflow &dataflow, const Sweep &sweep);

} // namespace autochunk

#endif // AUTOCHUNK_PLANNING_SWEEP_H
