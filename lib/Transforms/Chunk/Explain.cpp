//===- Explain.cpp - A plan in the model's own terms ----------------------===//

#include "Program.h"

#include "autochunk/Analysis/Report.h"
#include "llvm/ADT/SetVector.h"

#include <cmath>

using namespace mlir;
using namespace autochunk;

/// Half of the most that two neighbouring chunks both read of any tensor, at
/// the resolution of a dimension of `extent`.
static int64_t getHalo(const Dataflow &dataflow, const Sweep &sweep,
                       size_t loop, int64_t extent) {
  Shape iteration = sweep.getMiddle();
  Tiles tiles(dataflow, sweep, iteration);
  ++iteration[loop];
  Tiles next(dataflow, sweep, iteration);
  double overlap = 0;
  for (auto [position, member] : llvm::enumerate(sweep.members))
    for (const Read &read : dataflow[member]->rule.reads)
      for (auto [a, b, size] :
           llvm::zip(read.apply(tiles.getLoops(position)),
                     read.apply(next.getLoops(position)),
                     dataflow[dataflow[member].operands[read.operand]]->shape))
        if (a != b)
          overlap = std::max(overlap,
                             static_cast<double>(std::min(a.end, b.end) -
                                                 std::max(a.begin, b.begin)) *
                                 static_cast<double>(extent) /
                                 static_cast<double>(size));
  return std::llround(std::ceil(overlap / 2));
}

static void describeAxes(const Dataflow &dataflow, const Sweep &sweep,
                         RegionReport &region) {
  const SweepTarget &target = *llvm::max_element(
      sweep.targets, [&](const SweepTarget &a, const SweepTarget &b) {
        return dataflow[a.node]->getBytes() < dataflow[b.node]->getBytes();
      });
  const Node &node = dataflow[target.node];
  // A reduced axis is a dimension only of what is reduced.
  const Read *reduced = nullptr;
  for (const Read &read : node->rule.reads)
    if (llvm::all_of(target.axes,
                     [&](SweepTarget::Axis axis) {
                       return llvm::is_contained(read.dims,
                                                 Access::parallel(axis.loop));
                     }) &&
        llvm::any_of(target.axes, [&](SweepTarget::Axis axis) {
          return node->rule.reduces(axis.loop);
        }))
      reduced = reduced ? reduced : &read;
  const Shape &shape =
      reduced ? dataflow[node.operands[reduced->operand]]->shape : node->shape;
  region.shape.assign(shape.begin(), shape.end());

  for (auto [loop, axis, trips] : llvm::enumerate(target.axes, sweep.trips)) {
    bool reduces = node->rule.reduces(axis.loop);
    int64_t dimension = reduces ? -1 : axis.loop;
    if (reduced)
      dimension = llvm::find(reduced->dims, Access::parallel(axis.loop)) -
                  reduced->dims.begin();
    int64_t extent = node->rule.loops[axis.loop].extent;
    region.axes.push_back({dimension, extent, axis.chunk, trips,
                           getHalo(dataflow, sweep, loop, extent), reduces});
  }
}

static void describeCost(const Dataflow &dataflow, const Sweep &sweep,
                         RegionReport &region) {
  Sweep whole{sweep.members, {}, {}};
  for (const SweepTarget &target : sweep.targets)
    whole.targets.push_back({target.node});
  region.bytesSaved =
      priceSweep(dataflow, whole, Tiles(dataflow, whole, {})).bytes;
  SweepCost cost =
      priceSweep(dataflow, sweep, Tiles(dataflow, sweep, sweep.getMiddle()));
  region.bytesSaved -= cost.bytes;
  region.seconds = cost.seconds;
}

void autochunk::explain(const Program &program, const Plan &plan,
                        Report &report) {
  using Names = SetVector<StringRef>;
  const Dataflow &dataflow = *plan.dataflow;
  DenseSet<const Producer *> done;
  Names recomputedWhole;
  for (const Sweep &sweep : plan.sweeps) {
    Names modules, recomputed;
    double freshSeconds = 0;
    for (NodeId member : sweep.members) {
      const Node &node = dataflow[member];
      bool isFresh = done.insert(node.producer).second;
      freshSeconds += isFresh ? node->wholeCost.seconds : 0;
      StringRef path = graph::getModulePath(program.getValue(node).getLoc());
      if (path.empty())
        continue;
      modules.insert(path);
      if (!isFresh)
        (sweep.trips.empty() ? recomputedWhole : recomputed).insert(path);
    }
    if (sweep.trips.empty())
      continue;
    RegionReport &region = report.regions.emplace_back();
    region.modules = {modules.begin(), modules.end()};
    region.recomputed = {recomputed.begin(), recomputed.end()};
    describeAxes(dataflow, sweep, region);
    describeCost(dataflow, sweep, region);
    region.overheadSeconds = std::max(region.seconds - freshSeconds, 0.0);
  }
  report.recomputed = {recomputedWhole.begin(), recomputedWhole.end()};
}
