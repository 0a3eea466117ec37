#include "Occupancy.h"

#include "llvm/ADT/STLExtras.h"

#include <bit>

using namespace autochunk;
using llvm::ArrayRef;

int autochunk::compressTime(llvm::MutableArrayRef<Lifetime> blocks) {
  struct Step {
    bool isFirst = false, isLast = false;
    int number = 0;
  };
  std::vector<Step> steps;
  for (const Lifetime &block : blocks) {
    steps.resize(std::max<size_t>(steps.size(), block.last + 1));
    steps[block.first].isFirst = steps[block.last].isLast = true;
  }
  // A new step is needed only where a block begins after another has ended.
  int number = 0;
  bool hasEnded = false;
  for (Step &step : steps) {
    number += step.isFirst && std::exchange(hasEnded, false);
    step.number = number;
    hasEnded |= step.isLast;
  }
  for (Lifetime &block : blocks)
    block = {block.bytes, steps[block.first].number, steps[block.last].number};
  return number + 1;
}

/// Returns whether that changed anything.
static bool add(llvm::SmallVectorImpl<Extent> &extents, Extent extent) {
  auto *from = llvm::partition_point(
      extents, [&](const Extent &other) { return other.end < extent.begin; });
  auto *to = std::find_if(from, extents.end(), [&](const Extent &other) {
    return other.begin > extent.end;
  });
  if (from == to) {
    extents.insert(from, extent);
    return true;
  }
  if (from->begin <= extent.begin && extent.end <= from->end)
    return false;
  *from = {std::min(from->begin, extent.begin),
           std::max(to[-1].end, extent.end)};
  extents.erase(from + 1, to);
  return true;
}

/// Calls `visit` on the fewest nodes that make up the leaves `first` to `last`.
template <typename Visit>
static void visitCover(unsigned first, unsigned last, Visit visit) {
  for (unsigned end = last + 1; first < end; first /= 2, end /= 2) {
    if (first % 2)
      visit(first++);
    if (end % 2)
      visit(--end);
  }
}

Occupancy::Occupancy(int steps)
    : leaves(std::bit_ceil<unsigned>(steps)), nodes(size_t{2} * leaves) {}

void Occupancy::clear() {
  for (Node &node : nodes) {
    node.throughout.clear();
    node.sometime.clear();
  }
}

void Occupancy::take(Extent extent, int first, int last) {
  visitCover(leaves + first, leaves + last, [&](unsigned node) {
    add(nodes[node].throughout, extent);
    while (node > 0 && add(nodes[node].sometime, extent))
      node /= 2;
  });
}

template <typename Visit>
void Occupancy::visitTaken(int first, int last, Visit visit) const {
  if (first > last)
    return;
  auto offer = [&](const Extents &extents) {
    if (!extents.empty())
      visit(extents);
  };
  unsigned left = leaves + first, right = leaves + last;
  visitCover(left, right, [&](unsigned node) { offer(nodes[node].sometime); });
  while ((left /= 2) > 0) {
    offer(nodes[left].throughout);
    right /= 2;
    if (right != left)
      offer(nodes[right].throughout);
  }
}

int64_t Occupancy::getTop(const Lifetime &life) const {
  int64_t top = 0;
  visitTaken(life.first, life.last, [&](const Extents &extents) {
    top = std::max(top, extents.back().end);
  });
  return top;
}

namespace {
/// The part of a list of extents that lies in `clip`, walked from below.
struct Obstacles {
  /// The end of the first that is in the way of `bytes` at `at`; or else `at`.
  int64_t pass(int64_t at, int64_t bytes) {
    int64_t from = std::max(at, clip.begin);
    int64_t to = std::min(at + bytes, clip.end);
    auto isBelow = [&](const Extent &extent) { return extent.end <= from; };
    if (!rest.empty() && isBelow(rest.front()))
      rest = {llvm::partition_point(rest, isBelow), rest.end()};
    if (rest.empty() || std::max(rest.front().begin, from) >= to)
      return at;
    return std::min(rest.front().end, clip.end);
  }

  ArrayRef<Extent> rest;
  Extent clip;
};
} // namespace

std::optional<int64_t> Occupancy::findGap(const Lifetime &life, Extent within,
                                          ArrayRef<Shared> shared,
                                          int64_t patience) const {
  llvm::SmallVector<Obstacles, 64> lists;
  auto collect = [&](int first, int last, Extent clip) {
    visitTaken(first, last, [&](const Extents &extents) {
      if (extents.back().end > within.begin)
        lists.push_back({extents, clip});
    });
  };
  int next = life.first;
  for (const auto &[extent, barred, first, last] : shared) {
    collect(next, first - 1, within);
    collect(first, last, {within.begin, extent.begin});
    collect(first, last, {extent.end, within.end});
    next = last + 1;
  }
  collect(next, life.last, within);

  for (int64_t at = within.begin; at <= within.end - life.bytes && patience > 0;
       --patience) {
    int64_t start = at;
    for (Obstacles &list : lists)
      at = list.pass(at, life.bytes);
    for (const Shared &other : shared)
      if (other.barred.begin < at && at < other.barred.end)
        at = other.barred.end;
    if (at == start)
      return at;
  }
  return std::nullopt;
}
