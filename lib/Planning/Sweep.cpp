#include "autochunk/Planning/Sweep.h"

#include "Footprint.h"

#include "llvm/ADT/MapVector.h"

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
    // Without loops a member runs whole, however little of it is read.
    loops[position] = sweep.trips.empty() ? node->rule.wholeLoops()
                                          : node->rule.cover(loops[position]);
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
  if (isPartial(target) || result.getCountedBytes() == 0 ||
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
// Uploads
//===----------------------------------------------------------------------===//

/// Depths travel backward through the rules, as boxes do.
SmallVector<Upload, 0> autochunk::findUploads(const Dataflow &dataflow,
                                              const Sweep &sweep,
                                              const Tiles &tiles) {
  if (llvm::none_of(sweep.members, [&](NodeId member) {
        return llvm::any_of(dataflow[member].operands,
                            [&](NodeId id) { return dataflow[id]->isOnHost; });
      }))
    return {};
  std::vector<SmallVector<size_t, 5>> depths;
  for (NodeId member : sweep.members) {
    auto &ofLoops = depths.emplace_back(dataflow[member]->rule.loops.size(), 0);
    if (const SweepTarget *target = sweep.findTarget(member))
      for (auto [number, axis] : llvm::enumerate(target->axes))
        ofLoops[axis.loop] = number + 1;
  }

  llvm::SmallMapVector<NodeId, Upload, 8> uploads;
  for (size_t position = depths.size(); position-- > 0;) {
    const Node &node = dataflow[sweep.members[position]];
    for (const Read &read : llvm::reverse(node->rule.reads)) {
      NodeId operand = node.operands[read.operand];
      std::optional<size_t> source = sweep.findMember(operand);
      if (!source && !dataflow[operand]->isOnHost)
        continue;
      Upload *upload =
          source ? nullptr
                 : &uploads.try_emplace(operand, Upload{operand}).first->second;
      if (upload)
        unite(upload->box, read.apply(tiles.getLoops(position)));
      for (auto [dim, access] : llvm::enumerate(read.dims)) {
        if (access.loop == Access::kNoLoop ||
            node->rule.loops[access.loop].isBlocked())
          continue;
        size_t &depth = upload ? upload->depth : depths[*source][dim];
        depth = std::max(depth, depths[position][access.loop]);
      }
    }
  }
  return llvm::to_vector<0>(llvm::make_second_range(llvm::reverse(uploads)));
}
