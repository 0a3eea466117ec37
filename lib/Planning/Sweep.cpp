#include "autochunk/Planning/Sweep.h"

using namespace autochunk;
using llvm::ArrayRef;
using llvm::SmallVector;

Shape Sweep::getMiddle() const {
  Shape middle;
  for (int64_t count : trips)
    middle.push_back((count - 1) / 2);
  return middle;
}

const SweepTarget *Sweep::findTarget(NodeId node) const {
  const SweepTarget *found = llvm::find_if(
      targets, [&](const SweepTarget &target) { return target.node == node; });
  return found == targets.end() ? nullptr : found;
}

//===----------------------------------------------------------------------===//
// Tiles
//===----------------------------------------------------------------------===//

Tiles::Tiles(const Dataflow &dataflow, const Sweep &sweep,
             ArrayRef<int64_t> iteration)
    : dataflow(dataflow), sweep(sweep), iteration(iteration),
      loops(sweep.members.size()) {
  for (const SweepTarget &target : sweep.targets)
    if (std::optional<size_t> position = sweep.findMember(target.node))
      loops[*position] = getOwnedLoops(target);
  for (size_t position = loops.size(); position-- > 0;) {
    const Node &node = dataflow[sweep.members[position]];
    loops[position] = node->rule.cover(loops[position]);
    for (const Read &read : node->rule.reads)
      if (std::optional<size_t> source =
              sweep.findMember(node.operands[read.operand]))
        unite(loops[*source], read.apply(loops[position]));
  }
}

ArrayRef<Interval> Tiles::getResult(size_t position) const {
  return ArrayRef(loops[position])
      .take_front(dataflow[sweep.members[position]]->rule.resultRank);
}

Box Tiles::getOwnedLoops(const SweepTarget &target) const {
  Box box = dataflow[target.node]->rule.wholeLoops();
  for (auto [axis, trip, trips] :
       llvm::zip(target.axes, iteration, sweep.trips)) {
    box[axis.loop].begin = trip * axis.chunk;
    if (trip + 1 < trips)
      box[axis.loop].end = (trip + 1) * axis.chunk;
  }
  return box;
}

Box Tiles::getOwned(const SweepTarget &target) const {
  Box box = getOwnedLoops(target);
  box.truncate(dataflow[target.node]->rule.resultRank);
  return box;
}

bool Tiles::isPartial(const SweepTarget &target) const {
  return llvm::any_of(target.axes, [&](SweepTarget::Axis axis) {
    return dataflow[target.node]->rule.reduces(axis.loop);
  });
}

namespace {
/// The elements of a box in a row-major tensor, whatever the tensor's shape.
struct Footprint {
  Footprint(ArrayRef<Interval> box, ArrayRef<int64_t> shape) {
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
  bool operator==(const Footprint &) const = default;

  int64_t offset = 0;
  /// Lengths and strides, the innermost first.
  SmallVector<std::pair<int64_t, int64_t>, 4> runs = {{1, 1}};
};
} // namespace

Box Tiles::getRead(NodeId input) const {
  Box read;
  for (auto [member, box] : llvm::zip(sweep.members, loops))
    for (auto [number, operand] : llvm::enumerate(dataflow[member].operands))
      if (operand == input)
        unite(read, dataflow[member]->rule.needed(number, box));
  return read;
}

bool Tiles::readsOnlyOwned(const SweepTarget &target, NodeId input) const {
  return Footprint(getRead(input), dataflow[input]->shape) ==
         Footprint(getOwned(target), dataflow[target.node]->shape);
}

int64_t Tiles::getSlidingBytes(const SweepTarget &target, NodeId input,
                               Sliding sliding) const {
  const Node &result = dataflow[target.node];
  Box owned = getOwned(target);
  if (isPartial(target) || result->isGradient ||
      !Footprint(owned, result->shape).isContiguous())
    return 0;
  bool isReadLate = llvm::any_of(sweep.members, [&](NodeId member) {
    return member >= target.node &&
           llvm::is_contained(dataflow[member].operands, input);
  });
  if (sliding < (isReadLate ? Sliding::ByChunk : Sliding::ByHalo))
    return 0;
  Box read = getRead(input);
  if (!Footprint(read, dataflow[input]->shape).isContiguous())
    return 0;
  // What is read beyond the iteration's share of the input must stay apart.
  double share = isReadLate
                     ? 0
                     : static_cast<double>(volume(owned)) /
                           static_cast<double>(llvm::product_of(result->shape));
  int64_t bytes = dataflow[input]->getBytes();
  int64_t halo = volume(read) * dataflow[input]->width -
                 static_cast<int64_t>(share * static_cast<double>(bytes));
  return std::max<int64_t>(std::min(bytes, result->getBytes()) - std::abs(halo),
                           0);
}

//===----------------------------------------------------------------------===//
// Cost
//===----------------------------------------------------------------------===//

namespace {
/// Foresees what buffer analysis will make of a loop's body.
class IterationModel {
public:
  IterationModel(const Dataflow &dataflow, const Sweep &sweep,
                 const Tiles &tiles);

  SweepCost run();

private:
  int64_t copyOperands(size_t position);
  bool isWrittenDirectly(size_t position, const SweepTarget &target) const;

  const Dataflow &dataflow;
  const Sweep &sweep;
  const Tiles &tiles;
  SweepCost cost;
  /// For each member: its last reader, and the bytes of its own tile buffer.
  SmallVector<size_t, 32> lastUses;
  SmallVector<int64_t, 32> held;
};
} // namespace

IterationModel::IterationModel(const Dataflow &dataflow, const Sweep &sweep,
                               const Tiles &tiles)
    : dataflow(dataflow), sweep(sweep), tiles(tiles),
      lastUses(sweep.members.size()), held(sweep.members.size(), 0) {
  for (auto [position, member] : llvm::enumerate(sweep.members)) {
    lastUses[position] = position;
    for (NodeId operand : dataflow[member].operands)
      if (std::optional<size_t> source = sweep.findMember(operand))
        lastUses[*source] = position;
  }
}

/// Returns the bytes of the packed copies that the member needs.
int64_t IterationModel::copyOperands(size_t position) {
  const Node &node = dataflow[sweep.members[position]];
  int64_t total = 0;
  for (auto [number, operand, traits] :
       llvm::enumerate(node.operands, node->operands)) {
    if (!traits.needsPacked)
      continue;
    Box needed = node->rule.needed(number, tiles.getLoops(position));
    std::optional<size_t> source = sweep.findMember(operand);
    if (Footprint(needed, source ? sizesOf(tiles.getResult(*source))
                                 : dataflow[operand]->shape)
            .isContiguous())
      continue;
    int64_t bytes = volume(needed) * dataflow[operand]->width;
    cost.seconds += dataflow.getCopySeconds(bytes);
    total += bytes;
  }
  return total;
}

bool IterationModel::isWrittenDirectly(size_t position,
                                       const SweepTarget &target) const {
  const Node &node = dataflow[target.node];
  Box owned = tiles.getOwned(target);
  if (ArrayRef(owned) != tiles.getResult(position))
    return false;
  if (!Footprint(owned, node->shape).isContiguous() &&
      (!node->writesStrided || lastUses[position] != position))
    return false;
  if (!target.overwrites)
    return true;
  NodeId input = *target.overwrites;
  return canOverwrite(node, input) &&
         llvm::none_of(ArrayRef(sweep.members).drop_front(position + 1),
                       [&](NodeId later) {
                         return llvm::is_contained(dataflow[later].operands,
                                                   input);
                       });
}

SweepCost IterationModel::run() {
  int64_t live = 0;
  for (auto [position, member] : llvm::enumerate(sweep.members)) {
    const Node &node = dataflow[member];
    const SweepTarget *target = sweep.findTarget(member);
    StepCost step = sweep.trips.empty()
                        ? node->wholeCost
                        : node->getCost(tiles.getLoops(position));
    cost.seconds += step.seconds;
    int64_t scratch = step.workspaceBytes +
                      (sweep.trips.empty() ? 0 : copyOperands(position));

    if (!target || !isWrittenDirectly(position, *target))
      held[position] = volume(tiles.getResult(position)) * node->width;
    if (target && held[position] != 0) {
      cost.seconds += dataflow.getCopySeconds(held[position]);
      if (target->overwrites)
        lastUses[position] = lastUses.size();
    }

    int64_t freed = 0, fresh = held[position];
    for (NodeId operand : node.operands) {
      std::optional<size_t> source = sweep.findMember(operand);
      if (!source || lastUses[*source] != position)
        continue;
      if (held[*source] == fresh && canOverwrite(node, operand))
        fresh = 0;
      else
        freed += held[*source];
      held[*source] = 0;
    }
    cost.bytes = std::max(cost.bytes, live + fresh + scratch);
    live +=
        fresh - freed - (lastUses[position] == position ? held[position] : 0);
  }
  return cost;
}

SweepCost autochunk::priceSweep(const Dataflow &dataflow, const Sweep &sweep,
                                const Tiles &middle) {
  SweepCost cost = IterationModel(dataflow, sweep, middle).run();

  bool isLastLarger = false;
  for (auto [number, trips] : llvm::enumerate(sweep.trips)) {
    double chunks = 0;
    for (const SweepTarget &target : sweep.targets) {
      auto [loop, chunk] = target.axes[number];
      chunks = std::max(
          chunks,
          static_cast<double>(dataflow[target.node]->rule.loops[loop].extent) /
              static_cast<double>(chunk));
    }
    isLastLarger |= chunks > static_cast<double>(trips);
    cost.seconds *= chunks;
  }
  if (isLastLarger) {
    Shape last(sweep.trips.begin(), sweep.trips.end());
    for (int64_t &trip : last)
      --trip;
    Tiles tiles(dataflow, sweep, last);
    cost.bytes = std::max(cost.bytes,
                          IterationModel(dataflow, sweep, tiles).run().bytes);
  }

  for (const SweepTarget &target : sweep.targets) {
    const Node &node = dataflow[target.node];
    cost.bytes += target.overwrites ? 0 : node.getCountedBytes();
    if (middle.isPartial(target) && node->partialWidth != node->width)
      cost.bytes += llvm::product_of(node->shape) * node->partialWidth;
  }
  return cost;
}
