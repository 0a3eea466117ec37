#include "autochunk/Planning/Packing.h"

#include "Occupancy.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/Sequence.h"
#include "llvm/ADT/SmallVector.h"
#include "llvm/Support/MathExtras.h"

#include <cmath>
#include <numeric>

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
/// Works on one line of addresses: the outputs, with a wall after each, and
/// then the arena.
class Packer {
public:
  Packer(ArrayRef<Lifetime> blocks, ArrayRef<Lifetime> outputs,
         int64_t alignment, ArrayRef<Slide> slides);

  /// Places the blocks in turn, each as low as it fits.
  Packing place(ArrayRef<size_t> order);

private:
  /// An output that can hold blocks.
  struct Room {
    int64_t space, base, end;
    /// The bytes of the largest up to this one.
    int64_t mostBytes;
  };

  int64_t align(int64_t address) const {
    return static_cast<int64_t>(llvm::alignTo(address, alignment));
  }
  /// For an address below the arena.
  const Room &findRoom(int64_t address) const {
    return std::ranges::upper_bound(rooms, address, {}, &Room::base)[-1];
  }
  void wallOutputs();
  llvm::SmallVector<Occupancy::Shared, 2> getShared(size_t block) const;
  int64_t findAddress(size_t block) const;

  int64_t alignment, arenaBase = 0;
  std::vector<Room> rooms;
  /// The blocks and then the rooms' own contents, in compressed time.
  std::vector<Lifetime> lives;
  int steps;
  std::optional<Occupancy> occupancy;
  std::vector<const Slide *> slideOfResult, slideOfInput;
  std::vector<std::optional<int64_t>> addresses;
};
} // namespace

Packer::Packer(ArrayRef<Lifetime> blocks, ArrayRef<Lifetime> outputs,
               int64_t alignment, ArrayRef<Slide> slides)
    : alignment(alignment), lives(blocks), slideOfResult(blocks.size()),
      slideOfInput(blocks.size()), addresses(blocks.size()) {
  int end = 0;
  for (const Lifetime &life : llvm::concat<const Lifetime>(blocks, outputs))
    end = std::max({end, life.first, life.last});
  int64_t mostBytes = 0;
  for (auto [space, output] : llvm::enumerate(outputs)) {
    if (output.first == 0 || output.bytes == 0)
      continue;
    mostBytes = std::max(mostBytes, output.bytes);
    rooms.push_back({static_cast<int64_t>(space), arenaBase,
                     arenaBase + output.bytes, mostBytes});
    lives.push_back({output.bytes, output.first, end});
    arenaBase = align(arenaBase + output.bytes + 1);
  }
  steps = compressTime(lives);
  occupancy.emplace(steps);

  // A block shares its memory with one other at a time.
  auto follows = [&](const Slide *earlier, const Slide *later) {
    return !earlier || !later ||
           lives[earlier->input].last < lives[later->result].first;
  };
  for (const Slide &slide : slides) {
    const Lifetime &result = lives[slide.result], &input = lives[slide.input];
    if (result.first <= input.last && input.first <= result.last &&
        !slideOfResult[slide.result] && !slideOfInput[slide.input] &&
        follows(slideOfResult[slide.input], &slide) &&
        follows(&slide, slideOfInput[slide.result]))
      slideOfResult[slide.result] = slideOfInput[slide.input] = &slide;
  }
}

void Packer::wallOutputs() {
  for (auto [room, output] :
       llvm::zip(rooms, ArrayRef(lives).take_back(rooms.size()))) {
    occupancy->take({room.end, align(room.end + 1)}, 0, steps - 1);
    occupancy->take({room.base, align(room.end)}, output.first, steps - 1);
  }
}

llvm::SmallVector<Occupancy::Shared, 2> Packer::getShared(size_t block) const {
  llvm::SmallVector<Occupancy::Shared, 2> shared;
  const Lifetime &own = lives[block];
  // `block` must begin `below` under the other, or `above` over it.
  auto add = [&](size_t other, int64_t below, int64_t above) {
    const Lifetime &life = lives[other];
    std::optional<int64_t> at = addresses[other];
    if (!at)
      return;
    // The padding after it may be an output's wall, which is not shared.
    int64_t wall = *at < arenaBase ? findRoom(*at).end : INT64_MAX;
    shared.push_back({{*at, std::min(align(*at + life.bytes), wall)},
                      {*at - below, align(*at + above)},
                      std::max(own.first, life.first),
                      std::min(own.last, life.last)});
  };
  if (const Slide *slide = slideOfResult[block])
    add(slide->input, slide->lead, lives[slide->input].bytes);
  if (const Slide *slide = slideOfInput[block])
    add(slide->result, own.bytes, slide->lead);
  return shared;
}

int64_t Packer::findAddress(size_t block) const {
  // Without a bound, thousands of small gaps would make packing quadratic.
  constexpr int64_t kLeastPatience = 64, kPatienceForAll = 1 << 22;
  int64_t patience =
      std::max(kLeastPatience, kPatienceForAll / std::ssize(lives));
  const Lifetime &life = lives[block];
  auto shared = getShared(block);
  auto room = llvm::partition_point(
      rooms, [&](const Room &room) { return room.mostBytes < life.bytes; });
  if (room != rooms.end())
    if (std::optional<int64_t> gap =
            occupancy->findGap(life, {room->base, arenaBase}, shared, patience))
      return *gap;
  if (std::optional<int64_t> gap =
          occupancy->findGap(life, {arenaBase, INT64_MAX}, shared, patience))
    return *gap;
  return std::max(arenaBase, occupancy->getTop(life));
}

Packing Packer::place(ArrayRef<size_t> order) {
  occupancy->clear();
  wallOutputs();
  llvm::fill(addresses, std::nullopt);
  Packing packing{std::vector<Place>(order.size())};
  for (size_t block : order) {
    auto [bytes, first, last] = lives[block];
    if (bytes == 0)
      continue;
    int64_t address = findAddress(block);
    addresses[block] = address;
    occupancy->take({address, align(address + bytes)}, first, last);
    if (address >= arenaBase) {
      packing.places[block].offset = address - arenaBase;
      packing.arenaBytes =
          std::max(packing.arenaBytes, address - arenaBase + bytes);
      continue;
    }
    const Room &room = findRoom(address);
    packing.places[block] = {room.space, address - room.base};
  }
  return packing;
}

/// The pairs of blocks that are alive together.
static int64_t countPairs(ArrayRef<Lifetime> blocks) {
  std::vector<int> firsts;
  for (const Lifetime &block : blocks)
    firsts.push_back(block.first);
  llvm::sort(firsts);
  int64_t pairs = std::ssize(blocks) * (std::ssize(blocks) - 1) / 2;
  for (const Lifetime &block : blocks)
    pairs -= firsts.end() - llvm::upper_bound(firsts, block.last);
  return pairs;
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
  constexpr int64_t kMostRounds = 24, kMostPairs = 1 << 22;
  constexpr double kPromotion = 1.6;
  Packer packer(blocks, outputs, alignment, slides);
  int64_t rounds = std::clamp<int64_t>(kMostPairs / (countPairs(blocks) + 1), 1,
                                       kMostRounds);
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
  std::vector<Lifetime> others = blocks, compressed = blocks;
  Occupancy stack(compressTime(compressed));
  std::vector<std::pair<size_t, int64_t>> crumbs;
  for (size_t block : bySize) {
    Lifetime &life = others[block];
    if (life.last - life.first < kLongLife)
      continue;
    int64_t offset = stack.getTop(compressed[block]);
    auto top =
        static_cast<int64_t>(llvm::alignTo(offset + life.bytes, alignment));
    if (top > bound / kSpareShare)
      break;
    stack.take({offset, top}, compressed[block].first, compressed[block].last);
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
