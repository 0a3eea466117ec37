//===- Prolong.cpp - Filling the gaps of a packing with longer lives ------===//

#include "autochunk/Planning/Packing.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/Sequence.h"
#include "llvm/Support/MathExtras.h"

#include <optional>

using namespace autochunk;

static bool meets(const Lifetime &a, const Lifetime &b) {
  return a.first <= b.last && b.first <= a.last;
}

size_t autochunk::prolong(llvm::MutableArrayRef<Lifetime> blocks,
                          Packing &packing, size_t block, size_t count,
                          llvm::function_ref<Lifetime(size_t)> getLife,
                          int64_t capacity, int64_t alignment) {
  Lifetime longest = getLife(count - 1);
  std::vector<std::pair<int64_t, const Lifetime *>> neighbours;
  for (auto [number, life, place] : llvm::enumerate(blocks, packing.places))
    if (number != block && life.bytes > 0 && place.space == Place::kArena &&
        meets(life, longest))
      neighbours.emplace_back(place.offset, &life);
  llvm::sort(neighbours);

  // The smallest gap leaves the larger ones to the blocks that come next.
  auto findGap = [&](const Lifetime &life) {
    std::optional<std::pair<int64_t, int64_t>> best;
    int64_t free = 0;
    auto closeGap = [&](int64_t end) {
      if (end - free >= life.bytes && (!best || end - free < best->first))
        best = {end - free, free};
    };
    for (auto [offset, other] : neighbours)
      if (meets(life, *other)) {
        closeGap(offset);
        free = std::max<int64_t>(
            free, llvm::alignToPowerOf2(offset + other->bytes, alignment));
      }
    closeGap(capacity);
    return best ? std::optional(best->second) : std::nullopt;
  };
  size_t chosen =
      *llvm::partition_point(
          llvm::seq<size_t>(1, count),
          [&](size_t number) { return findGap(getLife(number)).has_value(); }) -
      1;
  if (chosen == 0)
    return 0;
  blocks[block] = getLife(chosen);
  int64_t offset = *findGap(blocks[block]);
  packing.places[block] = {Place::kArena, offset};
  packing.arenaBytes =
      std::max(packing.arenaBytes, offset + blocks[block].bytes);
  return chosen;
}
