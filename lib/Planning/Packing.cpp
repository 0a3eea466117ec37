#include "autochunk/Planning/Packing.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/Sequence.h"
#include "llvm/ADT/SmallVector.h"
#include "llvm/Support/MathExtras.h"

#include <cmath>
#include <numeric>
#include <span>

using namespace autochunk;
using llvm::ArrayRef;

std::vector<int64_t> autochunk::getLiveBytes(ArrayRef<Lifetime> blocks) {
  std::vector<int64_t> bytes(1, 0);
  for (const Lifetime &block : blocks) {
    bytes.resize(std::max<size_t>(bytes.size(), block.last + 2), 0);
    bytes[block.first] += block.bytes;
    bytes[block.last + 1] -= block.bytes;
  }
  std::partial_sum(bytes.begin(), bytes.end(), bytes.begin());
  bytes.pop_back();
  return bytes;
}

namespace {
class Packer {
public:
  Packer(ArrayRef<Lifetime> blocks, ArrayRef<Lifetime> outputs,
         int64_t alignment, ArrayRef<Slide> slides);

  /// Places the blocks in turn, each as low as it fits.
  Packing place(ArrayRef<size_t> order) const;
  /// The work of one placing.
  int64_t countPairs() const {
    int64_t pairs = 0;
    for (ArrayRef<unsigned> others : aliveTogether)
      pairs += std::ssize(others);
    return pairs;
  }

private:
  /// How far above `lower` the block `upper` must begin.
  int64_t getClearance(size_t lower, size_t upper) const {
    const Slide *slide = slideOfResult[lower];
    return slide && slide->input == upper ? slide->lead : blocks[lower].bytes;
  }
  int64_t findGap(size_t block, int64_t space, ArrayRef<Place> places) const;

  ArrayRef<Lifetime> blocks, outputs;
  int64_t alignment;
  std::vector<llvm::SmallVector<unsigned, 0>> aliveTogether;
  std::vector<const Slide *> slideOfResult;
};
} // namespace

Packer::Packer(ArrayRef<Lifetime> blocks, ArrayRef<Lifetime> outputs,
               int64_t alignment, ArrayRef<Slide> slides)
    : blocks(blocks), outputs(outputs), alignment(alignment),
      aliveTogether(blocks.size()), slideOfResult(blocks.size()) {
  for (const Slide &slide : slides)
    slideOfResult[slide.result] = &slide;
  auto byStart = llvm::to_vector(llvm::seq<unsigned>(blocks.size()));
  llvm::stable_sort(byStart, [&](unsigned a, unsigned b) {
    return blocks[a].first < blocks[b].first;
  });
  llvm::SmallVector<unsigned> alive;
  for (unsigned block : byStart) {
    llvm::erase_if(alive, [&](unsigned other) {
      return blocks[other].last < blocks[block].first;
    });
    for (unsigned other : alive)
      aliveTogether[other].push_back(block);
    aliveTogether[block].append(alive);
    alive.push_back(block);
  }
}

int64_t Packer::findGap(size_t block, int64_t space,
                        ArrayRef<Place> places) const {
  // Which of them are here is too random for a branch.
  llvm::SmallVector<unsigned, 64> here;
  here.resize_for_overwrite(aliveTogether[block].size());
  size_t count = 0;
  for (unsigned other : aliveTogether[block]) {
    here[count] = other;
    count += places[other].space == space;
  }
  here.truncate(count);
  // The open intervals in which the block may not begin.
  llvm::SmallVector<std::pair<int64_t, int64_t>, 32> taken;
  for (unsigned other : here)
    taken.emplace_back(places[other].offset - getClearance(block, other),
                       places[other].offset + getClearance(other, block));
  llvm::sort(taken);
  int64_t gap = 0;
  for (auto [after, before] : taken) {
    if (gap <= after)
      break;
    gap = std::max<int64_t>(gap, llvm::alignTo(before, alignment));
  }
  return gap;
}

Packing Packer::place(ArrayRef<size_t> order) const {
  constexpr Place kNowhere{Place::kArena - 1};
  Packing packing{std::vector<Place>(blocks.size(), kNowhere)};
  for (size_t block : order) {
    Place &place = packing.places[block];
    int64_t bytes = blocks[block].bytes;
    for (int64_t space = 0; space < std::ssize(outputs); ++space) {
      if (blocks[block].last >= outputs[space].first ||
          bytes > outputs[space].bytes)
        continue;
      int64_t offset = findGap(block, space, packing.places);
      if (offset + bytes <= outputs[space].bytes) {
        place = {space, offset};
        break;
      }
    }
    if (place == kNowhere) {
      place = {Place::kArena, findGap(block, Place::kArena, packing.places)};
      packing.arenaBytes = std::max(packing.arenaBytes, place.offset + bytes);
    }
  }
  return packing;
}

int64_t autochunk::getLeastArenaBytes(ArrayRef<Lifetime> blocks,
                                      ArrayRef<Lifetime> outputs,
                                      ArrayRef<Slide> slides) {
  std::vector<Lifetime> all(blocks.begin(), blocks.end());
  for (const Lifetime &output : outputs)
    if (output.first > 0)
      all.push_back({-output.bytes, 0, output.first - 1});
  for (auto [result, input, lead] : slides)
    all.push_back({-std::min(blocks[result].bytes - lead, blocks[input].bytes),
                   blocks[result].first, blocks[input].last});
  int64_t bound = 0;
  for (int64_t bytes : getLiveBytes(all))
    bound = std::max(bound, bytes);
  return bound;
}

static Packing packWithin(int64_t goodEnough, ArrayRef<Lifetime> blocks,
                          ArrayRef<Lifetime> outputs, int64_t alignment,
                          ArrayRef<Slide> slides) {
  constexpr int64_t kMostRounds = 24, kMostComparisons = 1 << 23;
  constexpr double kPromotion = 1.6;
  Packer packer(blocks, outputs, alignment, slides);
  int64_t rounds = std::clamp<int64_t>(
      kMostComparisons / (packer.countPairs() + 1), 1, kMostRounds);
  std::optional<Packing> best;
  for (double weightOfTime : {0.0, 0.3, 1.0}) {
    std::vector<double> priorities;
    for (const Lifetime &block : blocks)
      priorities.push_back(
          static_cast<double>(block.bytes) *
          std::pow(block.last - block.first + 1, weightOfTime));
    // A result can only lie below its input if it is placed first.
    for (auto [result, input, lead] : llvm::reverse(slides))
      priorities[input] =
          std::min(priorities[input], priorities[result] * 0.999);
    auto isBefore = [&](size_t a, size_t b) {
      return std::pair(priorities[b], a) < std::pair(priorities[a], b);
    };
    auto order = llvm::to_vector(llvm::seq(blocks.size()));
    llvm::sort(order, isBefore);
    for (int64_t round = 0; round < rounds; ++round) {
      Packing packing = packer.place(order);
      auto *promoted =
          std::stable_partition(order.begin(), order.end(), [&](size_t block) {
            auto [space, offset] = packing.places[block];
            return space != Place::kArena ||
                   offset + blocks[block].bytes <=
                       (goodEnough + packing.arenaBytes) / 2;
          });
      for (size_t block : ArrayRef(promoted, order.end()))
        priorities[block] *= kPromotion;
      // Rounding may have made ties among them.
      llvm::sort(promoted, order.end(), isBefore);
      std::inplace_merge(order.begin(), promoted, order.end(), isBefore);
      if (!best || packing.arenaBytes < best->arenaBytes)
        best = std::move(packing);
      if (best->arenaBytes <= goodEnough)
        return *best;
    }
  }
  return best.value_or(Packing());
}

Packing autochunk::pack(ArrayRef<Lifetime> blocks, ArrayRef<Lifetime> outputs,
                        int64_t alignment, ArrayRef<Slide> slides) {
  // Tiny blocks that live long, such as a training step's statistics, are in
  // the way of all others and save nothing. They are stacked apart, on top.
  constexpr int kLongLife = 512, kSpareShare = 512;
  int64_t bound = getLeastArenaBytes(blocks, outputs, slides);
  auto bySize = llvm::to_vector(llvm::seq(blocks.size()));
  llvm::stable_sort(bySize, [&](size_t a, size_t b) {
    return blocks[a].bytes < blocks[b].bytes;
  });
  std::vector<Lifetime> others = blocks;
  std::vector<int64_t> skyline(getLiveBytes(blocks).size());
  std::vector<std::pair<size_t, int64_t>> crumbs;
  for (size_t block : bySize) {
    Lifetime &life = others[block];
    if (life.last - life.first < kLongLife)
      continue;
    auto below = std::span(skyline).first(life.last + 1).subspan(life.first);
    int64_t offset = *llvm::max_element(below);
    auto top =
        static_cast<int64_t>(llvm::alignTo(offset + life.bytes, alignment));
    if (top > bound / kSpareShare)
      break;
    llvm::fill(below, top);
    crumbs.emplace_back(block, offset);
    life = {0, life.first, life.first};
  }

  Packing packing =
      packWithin(bound + bound / 200, others, outputs, alignment, slides);
  auto base =
      static_cast<int64_t>(llvm::alignTo(packing.arenaBytes, alignment));
  for (auto [block, offset] : crumbs) {
    packing.places[block] = {Place::kArena, base + offset};
    packing.arenaBytes =
        std::max(packing.arenaBytes, base + offset + blocks[block].bytes);
  }
  return packing;
}
