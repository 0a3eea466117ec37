//===- Explain.cpp - A plan in the model's own terms ----------------------===//

#include "Program.h"

#include "autochunk/Report/Report.h"
#include "llvm/ADT/SetVector.h"

#include <cmath>
#include <set>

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

/// The axes are given in terms of the largest tensor that the sweep stores or,
/// if that is a reduction, of the tensor that it reduces.
static void describeAxes(const Program &program, const Dataflow &dataflow,
                         const Sweep &sweep, RegionReport &region) {
  const SweepTarget &target = *llvm::max_element(
      sweep.targets, [&](const SweepTarget &a, const SweepTarget &b) {
        return dataflow[a.node]->getBytes() < dataflow[b.node]->getBytes();
      });
  const Node &node = dataflow[target.node];
  Value shown = program.getValue(dataflow, target.node);
  SmallVector<Access, 4> dims;
  for (int64_t dim = 0; dim < graph::rankOf(shown); ++dim)
    dims.push_back(Access::parallel(dim));
  if (auto kernel = shown.getDefiningOp<graph::KernelOp>())
    if (graph::ReduceOp reduce = kernel.getReduction()) {
      shown = reduce.getInput();
      dims = reduce.getRule().reads.front().dims;
    }
  region.shape = graph::shapeOf(shown).vec();

  for (auto [loop, axis, trips] : llvm::enumerate(target.axes, sweep.trips)) {
    const Access *dim = llvm::find(dims, Access::parallel(axis.loop));
    int64_t extent = node->rule.loops[axis.loop].extent;
    region.axes.push_back({dim == dims.end() ? -1 : dim - dims.begin(), extent,
                           axis.chunk, trips,
                           getHalo(dataflow, sweep, loop, extent),
                           node->rule.reduces(axis.loop)});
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
  region.bytesSaved =
      std::max<int64_t>(region.bytesSaved - cost.bytes + sweep.slidingBytes, 0);
  region.seconds = cost.seconds;
  LinkUse use = getLinkUse(dataflow, sweep);
  region.uploadBytes = use.uploadBytes;
  region.downloadBytes = use.downloadBytes;
  region.isLinkBound = getWorkSeconds(dataflow, sweep) <
                       dataflow.transport->link.getSeconds(use);
}

void autochunk::explain(const Program &program, const Plan &plan,
                        Report &report) {
  using Names = SetVector<StringRef>;
  const Dataflow &dataflow = *plan.dataflow;
  DenseSet<const Producer *> done;
  Names recomputedWhole;
  for (const Sweep &sweep : plan.sweeps) {
    Names modules, recomputed;
    std::set<std::string> sources;
    double freshSeconds = 0;
    for (NodeId member : sweep.members) {
      const Node &node = dataflow[member];
      if (node->isMove())
        continue;
      bool isFresh = done.insert(node.producer).second;
      freshSeconds += isFresh ? node->wholeCost.seconds : 0;
      Location location = program.getValue(dataflow, member).getLoc();
      if (!sweep.trips.empty())
        sources.insert(graph::getSourceLine(location));
      StringRef path = graph::getModulePath(location);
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
    sources.erase("");
    region.sources = {sources.begin(), sources.end()};
    region.recomputed = {recomputed.begin(), recomputed.end()};
    describeAxes(program, dataflow, sweep, region);
    describeCost(dataflow, sweep, region);
    region.overheadSeconds = std::max(region.seconds - freshSeconds, 0.0);
  }
  report.recomputed = {recomputedWhole.begin(), recomputedWhole.end()};
}
