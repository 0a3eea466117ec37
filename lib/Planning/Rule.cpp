#include "autochunk/Planning/Rule.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/Support/MathExtras.h"

#include <algorithm>

using namespace autochunk;
using llvm::ArrayRef;

Box autochunk::wholeBox(ArrayRef<int64_t> shape) {
  Box box;
  for (int64_t size : shape)
    box.push_back({0, size});
  return box;
}

Shape autochunk::sizesOf(ArrayRef<Interval> box) {
  Shape shape;
  for (Interval interval : box)
    shape.push_back(interval.size());
  return shape;
}

int64_t autochunk::volume(ArrayRef<Interval> box) {
  int64_t product = 1;
  for (Interval interval : box)
    product *= interval.size();
  return product;
}

void autochunk::unite(Box &box, ArrayRef<Interval> other) {
  if (box.empty()) {
    box.assign(other.begin(), other.end());
    return;
  }
  for (auto [mine, theirs] : llvm::zip(box, other))
    mine = {std::min(mine.begin, theirs.begin), std::max(mine.end, theirs.end)};
}

Interval IndexMap::reach(Interval indices) const {
  int64_t from = indices.begin * scale, to = (indices.end - 1) * scale;
  if (scale < 0)
    std::swap(from, to);
  if (divisor == 1)
    return {from + first, to + last + 1};
  return {llvm::divideFloorSigned(from + first, divisor),
          llvm::divideFloorSigned(to + last, divisor) + 1};
}

Interval IndexMap::apply(Interval indices) const {
  auto [begin, end] = reach(indices);
  if (border == Border::Reflect) {
    int64_t mirroredBegin = 2 * extent - 1 - end;
    end = std::max(end, 1 - begin);
    begin = std::min(begin, mirroredBegin);
  }
  if (indices.end == domainEnd)
    end = extent;
  begin = std::max<int64_t>(std::min(begin, extent - 1), 0);
  return {begin, std::max(std::min(end, extent), begin + 1)};
}

Interval IndexMap::padding(Interval indices) const {
  auto [begin, end] = reach(indices);
  return {std::max<int64_t>(-begin, 0), std::max<int64_t>(end - extent, 0)};
}

Interval Access::apply(ArrayRef<Interval> loops) const {
  Interval indices = loop == kNoLoop ? Interval{0, extent} : loops[loop];
  for (const IndexMap &map : maps)
    indices = map.apply(indices);
  return indices;
}

Box Read::apply(ArrayRef<Interval> loops) const {
  Box box;
  for (const Access &access : dims)
    box.push_back(access.apply(loops));
  return box;
}

Read Read::through(const Read &producerRead) const {
  Read composed{producerRead.operand};
  for (const Access &inner : producerRead.dims) {
    // The producer's reduction loops run in full, which only it can know.
    assert(inner.loop < static_cast<int>(dims.size()) && "a reducing producer");
    if (inner.loop == Access::kNoLoop) {
      composed.dims.push_back(inner);
      continue;
    }
    composed.dims.push_back(dims[inner.loop]);
    llvm::append_range(composed.dims.back().maps, inner.maps);
  }
  return composed;
}

Rule Rule::forResult(ArrayRef<int64_t> result) {
  Rule rule;
  rule.resultRank = result.size();
  for (int64_t size : result)
    rule.loops.push_back({size});
  return rule;
}

Box Rule::wholeLoops() const {
  Box box;
  for (Loop loop : loops)
    box.push_back({0, loop.extent});
  return box;
}

Box Rule::cover(ArrayRef<Interval> wanted) const {
  Box box = wholeLoops();
  for (auto [interval, want, loop] : llvm::zip(box, wanted, loops)) {
    if (loop.granule == 1)
      interval = want;
    else if (!loop.isBlocked())
      interval = {want.begin - want.begin % loop.granule,
                  std::min<int64_t>(llvm::alignTo(want.end, loop.granule),
                                    loop.extent)};
  }
  return box;
}

Box Rule::needed(unsigned operand, ArrayRef<Interval> loops) const {
  Box box;
  for (const Read &read : reads)
    if (read.operand == operand)
      unite(box, read.apply(loops));
  return box;
}

static void printAccess(const Access &access, llvm::raw_ostream &os) {
  if (access.loop == Access::kNoLoop)
    os << "0:" << access.extent;
  else
    os << 'd' << access.loop;
  for (const IndexMap &map : access.maps) {
    if (map.scale != 1)
      os << '*' << map.scale;
    if (map.first || map.last)
      os << '{' << map.first << ".." << map.last << '}';
    if (map.divisor != 1)
      os << '/' << map.divisor;
    if (map.border == IndexMap::Border::Reflect)
      os << " reflect";
  }
}

void Rule::print(llvm::raw_ostream &os) const {
  os << '(';
  llvm::interleaveComma(llvm::enumerate(loops), os, [&](auto entry) {
    auto [index, loop] = entry;
    os << 'd' << index << ": " << loop.extent;
    if (reduces(index))
      os << " reduced";
    if (loop.granule > 1 && loop.isBlocked())
      os << " blocked";
    else if (loop.granule > 1)
      os << " by " << loop.granule;
  });
  os << ')';
  for (const Read &read : reads) {
    os << " #" << read.operand << '[';
    llvm::interleaveComma(
        read.dims, os, [&](const Access &access) { printAccess(access, os); });
    os << ']';
  }
}
