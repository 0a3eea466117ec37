//===- SweepCost.cpp - The time and the memory of a sweep -----------------===//

#include "autochunk/Planning/Sweep.h"

#include "Footprint.h"

#include "llvm/ADT/Sequence.h"

using namespace autochunk;
using llvm::ArrayRef;
using llvm::SmallVector;

namespace {
/// Foresees what buffer analysis will make of a loop's body.
class IterationModel {
public:
  IterationModel(const Dataflow &dataflow, const Sweep &sweep,
                 const Tiles &tiles);

  SweepCost run();
  /// For after `run`.
  double getCorrection() const;

private:
  std::optional<size_t> findSource(NodeId operand) const;
  int64_t copyOperands(size_t position);
  double getCachedShare(size_t position) const;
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

/// The member that computes the tile of `operand`, which moves only hand on.
std::optional<size_t> IterationModel::findSource(NodeId operand) const {
  std::optional<size_t> source = sweep.findMember(operand);
  return source && dataflow[operand]->isMove()
             ? findSource(dataflow[operand].operands.front())
             : source;
}

IterationModel::IterationModel(const Dataflow &dataflow, const Sweep &sweep,
                               const Tiles &tiles)
    : dataflow(dataflow), sweep(sweep), tiles(tiles),
      lastUses(sweep.members.size()), held(sweep.members.size(), 0) {
  for (auto [position, member] : llvm::enumerate(sweep.members)) {
    lastUses[position] = position;
    for (NodeId operand : dataflow[member].operands)
      if (std::optional<size_t> source = findSource(operand))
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
    std::optional<size_t> source = findSource(operand);
    if (!source && dataflow[operand]->isOnHost)
      continue;
    Box needed = node->rule.needed(number, tiles.getLoops(position));
    if (Footprint(needed, source ? sizesOf(tiles.getResult(*source))
                                 : dataflow[operand]->shape)
            .isContiguous())
      continue;
    int64_t bytes = volume(needed) * dataflow[operand]->width;
    cost.seconds += dataflow.transport->getCopySeconds(bytes);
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
    StepCost step = sweep.trips.empty() || node->isMove()
                        ? node->wholeCost
                        : node->getCost(tiles.getLoops(position));
    cost.seconds += step.seconds;
    int64_t scratch = step.workspaceBytes +
                      (sweep.trips.empty() ? 0 : copyOperands(position));

    if (!node->isMove() && (!target || !isWrittenDirectly(position, *target)))
      held[position] = volume(tiles.getResult(position)) * node->width;
    if (target && held[position] != 0) {
      cost.seconds += dataflow.transport->getCopySeconds(held[position]);
      if (target->overwrites)
        lastUses[position] = lastUses.size();
    }

    int64_t freed = 0, fresh = held[position];
    for (NodeId operand : node.operands) {
      std::optional<size_t> source = findSource(operand);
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

/// How much of what the member reads and writes stays in the cache. Tiles do if
/// they take a small part of it, as the stored tensors stream through too.
double IterationModel::getCachedShare(size_t position) const {
  constexpr int64_t kUsableShare = 3;
  NodeId member = sweep.members[position];
  const Node &node = dataflow[member];
  int64_t all = volume(tiles.getResult(position)) * node->width,
          local = sweep.findTarget(member) ? 0 : all;
  for (auto [number, operand] : llvm::enumerate(node.operands)) {
    int64_t bytes =
        volume(node->rule.needed(number, tiles.getLoops(position))) *
        dataflow[operand]->width;
    all += bytes;
    local += findSource(operand) ? bytes : 0;
  }
  int64_t room = dataflow.transport->cacheBytes / kUsableShare;
  if (sweep.trips.empty())
    return all <= room;
  return cost.bytes > room ? 0
                           : static_cast<double>(local) /
                                 static_cast<double>(std::max<int64_t>(all, 1));
}

double IterationModel::getCorrection() const {
  double seconds = 0;
  for (auto [position, member] : llvm::enumerate(sweep.members))
    if (!dataflow[member]->isMove()) {
      StepCost step = dataflow[member]->getCost(tiles.getLoops(position));
      seconds +=
          step.waveSeconds - getCachedShare(position) * step.cacheSeconds;
    }
  return seconds;
}

/// The iterations of some of the sweep's `loops`. A short last trip counts as a
/// fraction.
static double countChunks(const Dataflow &dataflow, const Sweep &sweep,
                          Interval loops) {
  double product = 1;
  for (int64_t number = loops.begin; number < loops.end; ++number) {
    double chunks = 0;
    for (const SweepTarget &target : sweep.targets) {
      auto [loop, chunk] = target.axes[number];
      chunks = std::max(
          chunks,
          static_cast<double>(dataflow[target.node]->rule.loops[loop].extent) /
              static_cast<double>(chunk));
    }
    product *= chunks;
  }
  return product;
}

namespace {
/// The transfers of a sweep, judged from one iteration.
struct Transfers {
  Transfers(const Dataflow &dataflow, const Sweep &sweep, const Tiles &tiles);

  /// Those of weights; other tensors' before or after the loops; and the slices
  /// that cross while the loops run.
  LinkUse weights, outside, slices;
  /// Their buffers on the device, and the copies through channels.
  SweepCost cost;
};
} // namespace

Transfers::Transfers(const Dataflow &dataflow, const Sweep &sweep,
                     const Tiles &tiles) {
  const Link &link = dataflow.transport->link;
  auto add = [&](const Node &node, const Box &box, bool isUpload,
                 int64_t depth) {
    int64_t bytes = volume(box) * node->width;
    int64_t pieces = Footprint(box, node->shape).countPieces();
    double times = countChunks(dataflow, sweep, {0, depth});
    (node->kind == Producer::Kind::Weight ? weights
     : depth == 0                         ? outside
                                          : slices)
        .add(isUpload ? link.upload(bytes, pieces)
                      : link.download(bytes, pieces),
             times);
    cost.bytes += bytes * (isUpload + (depth > 0));
    if (depth > 0)
      cost.seconds += times * dataflow.transport->getCopySeconds(bytes);
  };
  for (const auto &[tensor, box, depth] : findUploads(dataflow, sweep, tiles))
    add(dataflow[tensor], box, /*isUpload=*/true, static_cast<int64_t>(depth));
  for (const SweepTarget &target : sweep.targets)
    if (dataflow[target.node]->isOnHost)
      add(dataflow[target.node], tiles.getOwned(target), /*isUpload=*/false,
          std::ssize(sweep.trips));
}

LinkUse autochunk::getLinkUse(const Dataflow &dataflow, const Sweep &sweep) {
  Transfers transfers(dataflow, sweep,
                      Tiles(dataflow, sweep, sweep.getMiddle()));
  LinkUse use = transfers.weights;
  use.add(transfers.outside);
  use.add(transfers.slices);
  return use;
}

double autochunk::getWorkSeconds(const Dataflow &dataflow, const Sweep &sweep) {
  Tiles middle(dataflow, sweep, sweep.getMiddle());
  return IterationModel(dataflow, sweep, middle).run().seconds *
         countChunks(dataflow, sweep, {0, std::ssize(sweep.trips)});
}

/// The last trip of each loop is priced by itself here, not as a fraction.
double autochunk::getCorrection(const Dataflow &dataflow, const Sweep &sweep) {
  double seconds = 0;
  for (unsigned lasts = 0; lasts < 1U << sweep.trips.size(); ++lasts) {
    Shape iteration = sweep.getMiddle();
    double times = 1;
    for (auto [loop, trips] : llvm::enumerate(sweep.trips))
      if (lasts >> loop & 1)
        iteration[loop] = trips - 1;
      else
        times *= static_cast<double>(trips - 1);
    Tiles tiles(dataflow, sweep, iteration);
    IterationModel model(dataflow, sweep, tiles);
    seconds += times * model.run().seconds;
    seconds += times * model.getCorrection();
  }
  return seconds - getWorkSeconds(dataflow, sweep);
}

/// Slices cross while other iterations compute, so the slower of the two sets
/// the pace. Weights count in full. Most will be hidden, but all share the
/// link, and so a plan that sends one twice is the worse for it.
static double addLinkSeconds(double seconds, const Transfers &transfers,
                             const Link &link, bool hasLoops) {
  constexpr double kExposedShare = 0.1;
  double slices = link.getSeconds(transfers.slices);
  return std::max(seconds + transfers.cost.seconds, slices) +
         kExposedShare * slices + transfers.outside.uploadSeconds +
         transfers.outside.downloadSeconds +
         (hasLoops ? transfers.weights.uploadSeconds : 0);
}

SweepCost autochunk::priceSweep(const Dataflow &dataflow, const Sweep &sweep,
                                const Tiles &middle) {
  int64_t depth = std::ssize(sweep.trips);
  SweepCost cost = IterationModel(dataflow, sweep, middle).run();
  Transfers transfers(dataflow, sweep, middle);
  cost.bytes += transfers.cost.bytes;
  cost.seconds =
      addLinkSeconds(cost.seconds * countChunks(dataflow, sweep, {0, depth}),
                     transfers, dataflow.transport->link, depth > 0);

  if (llvm::any_of(llvm::seq(depth), [&](int64_t loop) {
        return countChunks(dataflow, sweep, {loop, loop + 1}) >
               static_cast<double>(sweep.trips[loop]);
      })) {
    Shape last(sweep.trips.begin(), sweep.trips.end());
    for (int64_t &trip : last)
      --trip;
    Tiles tiles(dataflow, sweep, last);
    cost.bytes = std::max(cost.bytes,
                          IterationModel(dataflow, sweep, tiles).run().bytes +
                              Transfers(dataflow, sweep, tiles).cost.bytes);
  }

  for (const SweepTarget &target : sweep.targets) {
    const Node &node = dataflow[target.node];
    cost.bytes += target.overwrites ? 0 : node.getCountedBytes();
    if (middle.isPartial(target) && node->partialWidth != node->width)
      cost.bytes += llvm::product_of(node->shape) * node->partialWidth;
  }
  return cost;
}
