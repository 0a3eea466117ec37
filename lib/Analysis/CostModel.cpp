#include "autochunk/Analysis/CostModel.h"

#include "Graph/Library.h"

#include <cmath>

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

static double getFlops(const rt::Machine &machine, rt::DType type,
                       bool allowTF32) {
  if (type == rt::DType::F32)
    return allowTF32 ? machine.tf32Flops : machine.floatFlops;
  return type == rt::DType::F64 ? machine.doubleFlops : machine.halfFlops;
}

/// For one term of all the sums in a row. A GPU's tensor cores work on wide
/// tiles, so a few columns are padded, or else left to its other units.
static double getSecondsPerTerm(const rt::Arithmetic &p,
                                const rt::Machine &machine, bool isCuda) {
  constexpr double kTileFlops = 2 * 96, kPlainShare = 0.6;
  double flops = 2 * static_cast<double>(p.columns),
         rate = getFlops(machine, p.type, p.allowTF32);
  if (!isCuda || p.softmaxPasses || rate <= machine.floatFlops)
    return flops / rate;
  return std::min(std::max(flops, kTileFlops) / rate,
                  flops / (kPlainShare * machine.floatFlops));
}

namespace {
/// The part of a result that one multiprocessor computes at a time, and the
/// share of the best rate that it reaches.
struct BlockSize {
  int64_t rows, columns;
  double efficiency = 1;
};
} // namespace

/// The libraries have several sizes to choose from.
static SmallVector<BlockSize, 4> getBlocks(const auto &) {
  return {{128, 256}, {256, 128}, {128, 128, 0.93}, {128, 64, 0.75}};
}

/// A patch seldom has all of its 256 pixels.
static SmallVector<BlockSize, 4> getBlocks(const rt::NormedConvProblem &) {
  return {{246, 128}};
}

/// Causal blocks differ in length, and so even out, as do those that share
/// keys.
static SmallVector<BlockSize, 4> getBlocks(const rt::AttentionProblem &p) {
  if (p.causal || rt::cuda::canShareKeys(p))
    return {};
  return {{p.headSize <= 96 ? 192 : 128, p.headSize + p.valueSize}};
}

/// For how much of one block's time a multiprocessor idles, on average.
static double getIdleShare(const auto &) { return 0.5; }

static double getIdleShare(const rt::AttentionProblem &p) {
  constexpr double kIdleKeys = 768;
  return rt::cuda::canShareKeys(p) ? kIdleKeys / static_cast<double>(p.keys)
                                   : 0.5;
}

/// The rows that would keep a GPU as long as the best `blocks` do, in whole
/// waves.
static double getRowsInWaves(const rt::Arithmetic &p,
                             ArrayRef<BlockSize> blocks,
                             double multiprocessors) {
  double least = INFINITY;
  for (auto [rows, columns, efficiency] : blocks) {
    auto count = static_cast<double>(p.batch * rt::ceilDiv(p.rows, rows) *
                                     rt::ceilDiv(p.columns, columns));
    double size = static_cast<double>(std::min(rows, p.rows) *
                                      std::min(columns, p.columns)) /
                  static_cast<double>(p.columns);
    least = std::min(least, std::ceil(count / multiprocessors) *
                                multiprocessors * size / efficiency);
  }
  return least;
}

/// The values of a kernel that depend on its inputs, and not on positions
/// alone.
static DenseSet<Value> findLoaded(Block &body) {
  DenseSet<Value> loaded(body.args_begin(), body.args_end());
  for (Operation &op : body)
    if (llvm::any_of(op.getOperands(),
                     [&](Value x) { return loaded.contains(x); }))
      loaded.insert_range(op.getResults());
  return loaded;
}

/// What one element of a kernel takes on a GPU beside its memory, in the time
/// of one of attention's scores: a window's taps, and lookups that no vector
/// serves. One at a computed position costs little more than a tap.
static double getEffort(KernelOp kernel) {
  constexpr double kPerTap = 1, kPerLookup = 7;
  Block &body = *kernel.getBody();
  auto share = [&](Value value) {
    ReduceOp reduce = kernel.getReduction();
    return static_cast<double>(sizeOf(value)) /
           static_cast<double>(std::max<int64_t>(
               sizeOf(reduce ? reduce.getInput() : kernel.getRoot()), 1));
  };
  double effort = 0;
  for (PoolOp pool : body.getOps<PoolOp>())
    effort += kPerTap *
              static_cast<double>(llvm::product_of(pool.getWindow())) *
              std::min(share(pool), 1.0);
  DenseSet<Value> loaded = findLoaded(body);
  for (GatherOp gather : body.getOps<GatherOp>()) {
    if (body.getOps<TransposeOp>().empty() && gather.getDims().back() >= 0)
      continue;
    bool loadsIndices = llvm::any_of(
        gather.getIndices(), [&](Value x) { return loaded.contains(x); });
    effort += (loadsIndices ? kPerLookup : 2 * kPerTap) *
              std::min(share(gather), 1.0);
  }
  return effort;
}

/// The rule of a kernel that is already a tile: it reads all of each input.
static Rule getRuleOfTile(KernelOp kernel) {
  Rule rule = Rule::forResult(*kernel.getExtents());
  rule.resultRank = rankOf(kernel);
  for (auto [number, input] : llvm::enumerate(kernel.getInputs())) {
    Read &read = rule.reads.emplace_back(Read{static_cast<unsigned>(number)});
    for (int64_t size : shapeOf(input))
      read.dims.push_back(Access::whole(size));
  }
  return rule;
}

int64_t autochunk::getReductionSplits(int64_t outputs, int64_t length) {
  constexpr int64_t kLeastPerSplit = 128, kPartials = 1 << 17,
                    kMostSplits = 1024;
  int64_t splits =
      std::min({length / kLeastPerSplit, kPartials / outputs, kMostSplits});
  return splits < 8 ? 1 : splits;
}

CostModel::CostModel(Operation *step, const Target &target)
    : step(step), target(target) {
  auto kernel = dyn_cast<KernelOp>(step);
  rule = kernel && kernel.getExtents() ? getRuleOfTile(kernel)
                                       : cast<RuleOpInterface>(step).getRule();
  if (kernel && target.isCuda())
    effort = getEffort(kernel);
}

int64_t CostModel::getWorkspaceBytes(Operation *step, const Target &target) {
  auto kernel = dyn_cast<KernelOp>(step);
  if (isa<TransferOp>(step) || (kernel && !kernel.getReduction()))
    return 0;
  return CostModel(step, target).getCost().workspaceBytes;
}

double CostModel::getCopySeconds(int64_t bytes, const Target &target) {
  rt::Machine machine = target.getMachine();
  return machine.kernelLaunchSeconds +
         2 * static_cast<double>(bytes) / machine.bytesPerSecond;
}

StepCost CostModel::getCost(ArrayRef<Interval> loops) const {
  rt::Machine machine = target.getMachine();
  auto kernel = dyn_cast<KernelOp>(step);
  Value result = step->getResult(0);
  int64_t outputs = volume(loops.take_front(rule.resultRank));
  int64_t length = volume(loops.drop_front(rule.resultRank));
  if (outputs == 0)
    return {};

  int64_t bytes = outputs * byteWidth(elementOf(result));
  for (const Read &read : rule.reads) {
    Value operand = step->getOperand(read.operand);
    int64_t elements = volume(read.apply(loops));
    // A gather reads little of a large table.
    if (kernel)
      elements = std::min(elements, 4 * outputs * length);
    bytes += elements * byteWidth(elementOf(operand));
  }
  double memorySeconds = static_cast<double>(bytes) / machine.bytesPerSecond,
         cachedSeconds =
             std::min(memorySeconds,
                      static_cast<double>(bytes) / machine.cacheBytesPerSecond);

  if (kernel) {
    double workSeconds = effort * static_cast<double>(outputs * length) /
                         machine.softmaxElements,
           seconds = std::hypot(memorySeconds, workSeconds);
    StepCost cost{.seconds = machine.kernelLaunchSeconds + seconds,
                  .cacheSeconds =
                      seconds - std::hypot(cachedSeconds, workSeconds)};
    ReduceOp reduce = kernel.getReduction();
    int64_t statistics = reduce ? getNumStatistics(reduce.getReducer()) : 0;
    int64_t splits =
        getReductionSplits(outputs / std::max<int64_t>(statistics, 1), length);
    if (splits > 1) {
      // A position travels with the value found there.
      bool findsPosition = reduce.getReducer() == Reducer::ArgMax ||
                           reduce.getReducer() == Reducer::ArgMin;
      cost.workspaceBytes = splits * outputs * (findsPosition ? 2 : 1) *
                            byteWidth(computeType(elementOf(result)));
      cost.seconds += machine.kernelLaunchSeconds;
    }
    return cost;
  }

  return std::visit(
      [&](const auto &problem) {
        constexpr int64_t kBlock = 128, kLeastRows = 16;
        rt::Arithmetic p = getArithmetic(problem);
        auto times = [](auto... factors) {
          return (static_cast<double>(factors) * ...);
        };
        // The two kinds of work overlap in part.
        double secondsPerRow =
            times(p.depth,
                  std::hypot(getSecondsPerTerm(p, machine, target.isCuda()),
                             times(p.softmaxPasses) / machine.softmaxElements));
        // A block of attention takes whole rows; others take kBlock columns.
        double blocksPerRow =
            p.softmaxPasses ? 1 : std::max(times(p.columns) / kBlock, 1.0);
        double idleRows = times(machine.multiprocessors,
                                target.isCuda() ? getIdleShare(problem) : 0.5,
                                std::min(p.rows, kBlock)) /
                          blocksPerRow;
        double arithmeticSeconds =
            secondsPerRow *
            (times(p.batch, llvm::alignTo(p.rows, kLeastRows)) + idleRows);
        SmallVector<BlockSize, 4> blocks = getBlocks(problem);
        double inWaves =
            target.isCuda() && !blocks.empty() && arithmeticSeconds > 0
                ? secondsPerRow *
                      getRowsInWaves(p, blocks, machine.multiprocessors)
                : arithmeticSeconds;
        double smooth = std::max(memorySeconds, arithmeticSeconds),
               exact = std::max(memorySeconds, inWaves);
        return StepCost{machine.libraryLaunchSeconds + smooth,
                        times(p.batch, p.rows, p.columns, p.depth, 2),
                        rt::workspaceBytes(problem, target.device),
                        exact - smooth,
                        exact - std::max(cachedSeconds, inWaves)};
      },
      LibraryCall::of(step, {rule, loops, target.convTF32, target.matmulTF32})
          .problem);
}
