//===- Packing.h - Offsets for buffers of known lifetimes -----------------===//

#ifndef AUTOCHUNK_PLANNING_PACKING_H
#define AUTOCHUNK_PLANNING_PACKING_H

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/STLFunctionalExtras.h"

#include <cstdint>
#include <vector>

namespace autochunk {

/// A block of memory that is in use from step `first` to step `last`.
struct Lifetime {
  int64_t bytes;
  int first, last;
};

/// Lets the block `result` overlap the block `input`, although they are alive
/// together, if it begins at least `lead` bytes before it.
struct Slide {
  size_t result, input;
  int64_t lead;
};

/// A position in one of the arenas, or in one of the outputs.
struct Place {
  static constexpr int64_t kArena = -1, kHostArena = -2;

  int64_t space = kArena;
  int64_t offset = 0;

  bool operator==(const Place &) const = default;
};

struct Packing {
  std::vector<Place> places;
  int64_t arenaBytes = 0;
};

/// Places `blocks` so that those alive together do not overlap, each at a
/// multiple of `alignment`, in as small an arena as it can find. The memory of
/// `outputs` is there in any case, so until its `first` step each holds blocks
/// too.
///
/// The problem is NP-hard. This places blocks greedily in several orders, and
/// then repeatedly moves those that came out on top to the front of the best.
/// It takes near linear time, however many blocks are alive together: a block
/// that has passed very many gaps that are too small goes on top of them all.
Packing pack(llvm::ArrayRef<Lifetime> blocks, llvm::ArrayRef<Lifetime> outputs,
             int64_t alignment, llvm::ArrayRef<Slide> slides = {});

/// Gives one of the packed `blocks` the longest of `count` lives for which the
/// arena has room below `capacity`, if need be at another place. `getLife(0)`
/// is its present life, and each holds the one before. Returns which it got.
size_t prolong(llvm::MutableArrayRef<Lifetime> blocks, Packing &packing,
               size_t block, size_t count,
               llvm::function_ref<Lifetime(size_t)> getLife, int64_t capacity,
               int64_t alignment);

/// The bytes alive at each of the steps up to the last one named.
std::vector<int64_t> getLiveBytes(llvm::ArrayRef<Lifetime> blocks);

/// No arena can be smaller than what is alive, less what the outputs can hold.
int64_t getLeastArenaBytes(llvm::ArrayRef<Lifetime> blocks,
                           llvm::ArrayRef<Lifetime> outputs,
                           llvm::ArrayRef<Slide> slides);

} // namespace autochunk

#endif // AUTOCHUNK_PLANNING_PACKING_H
