//===- Obstacle.cpp - Why a plan cannot be any smaller --------------------===//
//
// At the plan's peak, the largest thing alive is a stored tensor or a tile. The
// rules of its producer and its readers say which of them needs it whole.
//
//===----------------------------------------------------------------------===//

#include "Program.h"

#include "autochunk/Planning/Limit.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;
using llvm::formatv;

namespace {
class Obstacle {
public:
  Obstacle(const Program &program, const Plan &plan);

  std::string describe() const;

private:
  /// A dimension of a tensor that `node` takes only as a whole.
  struct Whole {
    NodeId node;
    size_t dim;
    int64_t size;
  };

  std::string name(NodeId id) const;
  std::optional<Whole> findWhole(NodeId tensor) const;
  std::string explain(NodeId tensor, bool isTile) const;

  const Program &program;
  const Dataflow &dataflow;
  ArrayRef<Sweep> sweeps;
  /// For each stored tensor, the last sweep that reads it, and the reader
  /// there.
  DenseMap<NodeId, std::pair<size_t, NodeId>> lastReads;
  size_t peak = 0;
  /// What is stored while that sweep runs.
  SmallVector<NodeId> alive;
};
} // namespace

Obstacle::Obstacle(const Program &program, const Plan &plan)
    : program(program), dataflow(*plan.dataflow), sweeps(plan.sweeps) {
  for (auto [number, sweep] : llvm::enumerate(sweeps))
    for (NodeId member : sweep.members)
      for (NodeId operand : dataflow[member].operands)
        if (!sweep.findMember(operand))
          lastReads[operand] = {number, member};

  SmallVector<NodeId> stored;
  int64_t most = -1;
  for (size_t number = 0; number < sweeps.size(); ++number) {
    const Sweep &sweep = sweeps[number];
    int64_t bytes =
        priceSweep(dataflow, sweep, Tiles(dataflow, sweep, sweep.getMiddle()))
            .bytes -
        sweep.slidingBytes;
    for (NodeId id : stored)
      bytes += dataflow[id].getCountedBytes();
    for (const SweepTarget &target : sweep.targets)
      stored.push_back(target.node);
    if (bytes > most)
      std::tie(most, peak, alive) = std::tie(bytes, number, stored);
    llvm::erase_if(stored, [&](NodeId id) {
      return !dataflow[id].isResult && lastReads.lookup(id).first <= number;
    });
  }
}

/// Such as "the attention in blocks.0.attn (model.py:12)".
std::string Obstacle::name(NodeId id) const {
  Value value = program.getValue(dataflow, id);
  Operation *op = value.getDefiningOp();
  if (!op)
    return "an input";
  StringRef kind = op->getName().stripDialect();
  if (auto kernel = dyn_cast<KernelOp>(op)) {
    ReduceOp reduce = kernel.getReduction();
    kind = reduce ? stringifyReducer(reduce.getReducer())
           : kernel.getOps<GatherOp>().empty() ? "elementwise step"
                                               : "gather";
  }
  StringRef path = getModulePath(value.getLoc());
  std::string source = getSourceLine(value.getLoc());
  return formatv("the {0}{1}{2}{3}", kind, path.empty() ? "" : " in ", path,
                 source.empty() ? "" : " (" + source + ")");
}

/// The longest, of those that its producer writes or any reader reads.
std::optional<Obstacle::Whole> Obstacle::findWhole(NodeId tensor) const {
  ArrayRef<int64_t> shape = dataflow[tensor]->shape;
  std::optional<Whole> longest;
  auto offer = [&](NodeId node, size_t dim) {
    if (shape[dim] > (longest ? longest->size : 1))
      longest = {node, dim, shape[dim]};
  };
  for (NodeId id = tensor + 1; id < dataflow.size(); ++id) {
    const Rule &rule = dataflow[id]->rule;
    for (const Read &read : rule.reads)
      for (auto [dim, access] : llvm::enumerate(read.dims))
        if (dataflow[id].operands[read.operand] == tensor &&
            (access.loop == Access::kNoLoop ||
             rule.loops[access.loop].isBlocked()) &&
            access.apply(rule.wholeLoops()).size() == shape[dim])
          offer(id, dim);
  }
  for (size_t dim = 0; dim < dataflow[tensor]->rule.resultRank; ++dim)
    if (dataflow[tensor]->rule.loops[dim].isBlocked())
      offer(tensor, dim);
  return longest;
}

std::string Obstacle::explain(NodeId tensor, bool isTile) const {
  if (!isTile && dataflow[tensor].isResult)
    return "It is a result, which is returned on the device.";
  auto [sweep, reader] = lastReads.lookup(tensor);
  if (!isTile && sweep > peak && !sweeps[peak].findTarget(tensor))
    return formatv("It waits for {0}.", name(reader));
  // A short dimension, such as the channels of an image, is in no loop's way.
  std::optional<Whole> whole = findWhole(tensor);
  if (whole && (isTile ||
                2 * whole->size >= *llvm::max_element(dataflow[tensor]->shape)))
    return formatv("It cannot be split along dimension {0}, as {1} {2} all {3} "
                   "of that at once.",
                   whole->dim, name(whole->node),
                   whole->node == tensor ? "makes" : "needs", whole->size);
  if (isTile || !lastReads.contains(tensor))
    return "No smaller chunk is worth its halo and its launches.";
  return formatv(
      "It is stored for {0}, which no loop can run together with it.",
      name(reader));
}

std::string Obstacle::describe() const {
  if (sweeps.empty())
    return "";
  // The bytes, whether they are a tile's, and the tensor.
  std::tuple<int64_t, bool, NodeId> largest;
  auto offer = [&](int64_t bytes, bool isTile, NodeId id) {
    if (bytes > std::get<int64_t>(largest))
      largest = {bytes, isTile, id};
  };
  for (NodeId id : alive)
    offer(dataflow[id].getCountedBytes(), /*isTile=*/false, id);
  const Sweep &sweep = sweeps[peak];
  Tiles tiles(dataflow, sweep, sweep.getMiddle());
  auto offerTile = [&](NodeId id, ArrayRef<Interval> box) {
    offer(volume(box) * dataflow[id]->width, /*isTile=*/true, id);
  };
  for (auto [position, member] : llvm::enumerate(sweep.members))
    if (!sweep.findTarget(member) && !dataflow[member]->isMove())
      offerTile(member, tiles.getResult(position));
  for (const Upload &upload : findUploads(dataflow, sweep, tiles))
    offerTile(upload.tensor, upload.box);

  auto [bytes, isTile, tensor] = largest;
  if (bytes == 0)
    return "";
  ArrayRef<int64_t> shape = dataflow[tensor]->shape;
  auto weight = program.getValue(dataflow, tensor).getDefiningOp<WeightOp>();
  return formatv(
      "The largest part of that is {0} for {1}{2}, of shape [{3}]. {4}",
      formatBytes(bytes), isTile ? "a chunk of " : "",
      weight                     ? "the weight " + weight.getKey().str()
      : dataflow[tensor].isGiven ? name(tensor)
                                 : "the result of " + name(tensor),
      llvm::make_range(shape.begin(), shape.end()), explain(tensor, isTile));
}

std::string autochunk::explainObstacle(const Program &program,
                                       const Plan &plan) {
  return Obstacle(program, plan).describe();
}
