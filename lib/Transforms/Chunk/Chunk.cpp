//===- Chunk.cpp - From a limit to the plan that meets it -----------------===//
//
// The search bounds the bytes alive, but the limit is on the packed arena. So
// budgets form a ladder that depends on the model alone, and the plan of each
// rung is built and packed to learn what it truly needs. A limit gets the first
// rung that fits it. Hence a larger limit never gets a slower plan, and every
// limit from the reported minimum up is met.
//
//===----------------------------------------------------------------------===//

#include "Chunk.h"

#include "../Allocate.h"
#include "Program.h"

#include "autochunk/Analysis/CostModel.h"
#include "autochunk/Analysis/Memory.h"
#include "autochunk/Planning/Limit.h"
#include "autochunk/Transforms/Passes.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "llvm/Support/FormatVariadic.h"

#include <cmath>
#include <map>

namespace autochunk {
#define GEN_PASS_DEF_CHUNKPASS
#include "Transforms/Passes.h.inc"
} // namespace autochunk

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

/// Fills in the memory figures of the program in `body`. Returns what is at its
/// peak, as text.
static FailureOr<std::string> measure(Block &body, const Target &target,
                                      Report &report) {
  FailureOr<Buffers> buffers = insertCopies(body, target);
  if (failed(buffers))
    return failure();
  MemoryEstimate estimate(*buffers, target);
  Allocation allocation(estimate);
  report.peakBytes = allocation.getChargedBytes();
  report.arenaBytes = allocation.getArenaBytes();
  report.outputBytes = estimate.getOutputBytes();
  report.liveBytes = estimate.getPeakBytes();
  std::string peak;
  llvm::raw_string_ostream os(peak);
  estimate.printPeak(os);
  return peak;
}

namespace {
class Ladder {
public:
  Ladder(Block &body, const Target &target)
      : program(body, target), target(target), search(program.getDataflow()),
        top(search.getUnchunked().cost.bytes) {}

  /// The first rung that fits `limit`.
  std::optional<int> findFitting(int64_t limit);
  /// The rung that needs the least, of those whose plans take at most
  /// `seconds`.
  int findSmallest(double seconds);

  const std::optional<Plan> &getPlan(int rung);
  /// The least limit that the plan of `rung` is chosen for.
  int64_t getNeed(int rung);
  std::string describePeak(int rung);
  /// Replaces the function's body by that of `rung`. Nothing may follow.
  Report commit(int rung);

private:
  struct Trial {
    OwningOpRef<Operation *> function;
    Report report;
    std::string peak;
  };

  int64_t getBudget(int rung) const {
    constexpr double kRatio = 0.985;
    return static_cast<int64_t>(static_cast<double>(top) *
                                std::pow(kRatio, rung));
  }
  Trial build(int rung);

  Program program;
  Target target;
  Search search;
  int64_t top;
  std::map<int, std::optional<Plan>> plans;
  /// By estimated bytes and seconds, as neighbouring rungs often share a plan.
  std::map<std::pair<int64_t, double>, int64_t> chargedBytes;
};
} // namespace

const std::optional<Plan> &Ladder::getPlan(int rung) {
  auto [entry, isNew] = plans.try_emplace(rung);
  if (isNew && (rung == 0 || getBudget(rung) > 0))
    entry->second = search.solve(getBudget(rung));
  return entry->second;
}

Ladder::Trial Ladder::build(int rung) {
  Block &original = program.getBody();
  Trial trial{original.getParentOp()->cloneWithoutRegions(), {}, {}};
  Block &body = trial.function.get()->getRegion(0).emplaceBlock();
  for (BlockArgument input : original.getArguments())
    body.addArgument(input.getType(), input.getLoc());
  buildLoops(program, *getPlan(rung), body);
  FailureOr<std::string> peak = measure(body, target, trial.report);
  if (failed(peak))
    llvm::reportFatalInternalError("a plan could not be laid out in memory");
  trial.peak = *peak;
  return trial;
}

int64_t Ladder::getNeed(int rung) {
  SweepCost cost = getPlan(rung)->cost;
  auto [entry, isNew] = chargedBytes.try_emplace({cost.bytes, cost.seconds});
  if (isNew)
    entry->second = build(rung).report.peakBytes;
  return rung == 0
             ? entry->second
             : std::max({entry->second, cost.bytes, getBudget(rung + 1) + 1});
}

std::string Ladder::describePeak(int rung) { return build(rung).peak; }

std::optional<int> Ladder::findFitting(int64_t limit) {
  if (getNeed(0) <= limit)
    return 0;
  int rung = 1;
  while (getBudget(rung + 1) >= std::max<int64_t>(limit, 1))
    ++rung;
  for (; getPlan(rung); ++rung)
    if (getPlan(rung)->cost.bytes <= limit && getNeed(rung) <= limit)
      return rung;
  return std::nullopt;
}

int Ladder::findSmallest(double seconds) {
  auto isAllowed = [&](int rung) {
    return getPlan(rung) && getPlan(rung)->cost.seconds <= seconds;
  };
  int allowed = 0, refused = 64;
  for (; isAllowed(refused); refused += 64)
    allowed = refused;
  while (refused - allowed > 1) {
    int middle = (allowed + refused) / 2;
    (isAllowed(middle) ? allowed : refused) = middle;
  }
  int best = getNeed(allowed) < getNeed(0) ? allowed : 0;
  for (int rung = allowed - 1; rung > 0 && getBudget(rung + 1) < getNeed(best);
       --rung)
    if (getNeed(rung) < getNeed(best))
      best = rung;
  return best;
}

Report Ladder::commit(int rung) {
  Trial trial = build(rung);
  Report &report = trial.report;
  report.unchunkedBytes = getNeed(0);
  report.seconds = getPlan(rung)->cost.seconds;
  report.unchunkedSeconds = getPlan(0)->cost.seconds;
  for (const Node &node : program.getDataflow().nodes)
    report.flops += node->wholeCost.flops;
  explain(program, *getPlan(rung), report);
  program.getBody().getParent()->takeBody(trial.function.get()->getRegion(0));
  return report;
}

//===----------------------------------------------------------------------===//
// Limits
//===----------------------------------------------------------------------===//

static llvm::Error refuse(const Limit &limit, int64_t bytes, int64_t minimum,
                          StringRef peak) {
  std::string text =
      llvm::formatv("the model does not fit in {0}. The smallest limit that "
                    "works is {1} bytes "
                    "({2}).",
                    formatBytes(bytes), minimum, formatBytes(minimum));
  constexpr int64_t kSuspiciouslyFew = 1 << 16;
  if (limit.isBare && bytes <= kSuspiciouslyFew)
    text += llvm::formatv(
        " A bare number counts bytes: did you mean {0}MiB or {0}GiB?", bytes);
  return llvm::make_error<MemoryLimitError>((text + "\n" + peak.rtrim()).str(),
                                            minimum);
}

/// The limit in bytes, if it is a number.
static llvm::Expected<std::optional<int64_t>>
resolve(const Limit &limit, int64_t unchunkedBytes,
        const PipelineOptions &options) {
  switch (limit.kind) {
  case Limit::Kind::None:
  case Limit::Kind::Min:
    return std::nullopt;
  case Limit::Kind::Bytes:
    return limit.bytes;
  case Limit::Kind::Share:
    return static_cast<int64_t>(
        std::min(limit.share * static_cast<double>(unchunkedBytes), 0x1p62));
  case Limit::Kind::Auto:
    break;
  }
  if (!options.freeBytes)
    return llvm::createStringError("'auto' needs a device to ask; give a size");
  llvm::Expected<int64_t> free = options.freeBytes();
  if (!free)
    return free.takeError();
  return *free - *free / 20;
}

/// A program that has loops already is only held against the limit.
static llvm::Expected<Report> checkChunked(Block &body, const Target &target,
                                           const Limit &limit,
                                           const PipelineOptions &options) {
  if (limit.kind == Limit::Kind::Share || limit.kind == Limit::Kind::Min)
    return llvm::createStringError("the model is chunked already; give a size, "
                                   "or the model as it was exported");
  Report report;
  FailureOr<std::string> peak = measure(body, target, report);
  if (failed(peak))
    return llvm::createStringError(
        "the model's loops cannot be laid out in memory");
  report.unchunkedBytes = report.peakBytes;
  if (llvm::Error error =
          resolve(limit, 0, options).moveInto(report.limitBytes))
    return error;
  if (report.limitBytes && report.peakBytes > *report.limitBytes)
    return refuse(limit, *report.limitBytes, report.peakBytes, *peak);
  return report;
}

static llvm::Expected<Report> searchAndBuild(Block &body, const Target &target,
                                             const Limit &limit,
                                             const PipelineOptions &options) {
  if (failed(insertCopies(body, target)))
    return llvm::createStringError("chunking needs a fused graph");
  Ladder ladder(body, target);
  std::optional<int64_t> bytes;
  if (llvm::Error error =
          resolve(limit, ladder.getNeed(0), options).moveInto(bytes))
    return error;

  int rung = 0;
  if (limit.kind == Limit::Kind::Min) {
    rung = ladder.findSmallest(options.maxSlowdown *
                               ladder.getPlan(0)->cost.seconds);
  } else if (bytes) {
    std::optional<int> fitting = ladder.findFitting(*bytes);
    if (!fitting) {
      int smallest = ladder.findSmallest(INFINITY);
      return refuse(limit, *bytes, ladder.getNeed(smallest),
                    ladder.describePeak(smallest));
    }
    rung = *fitting;
  }
  Report report = ladder.commit(rung);
  report.limitBytes = bytes;
  return report;
}

llvm::Expected<Report> autochunk::chunk(ModuleOp module,
                                        const PipelineOptions &options) {
  llvm::Expected<Limit> limit = Limit::parse(options.maxMemory);
  if (!limit)
    return limit.takeError();
  if (!(options.maxSlowdown >= 1))
    return llvm::createStringError("the slowdown allowed must be at least 1");
  Block *body = getMainBody(module);
  if (!body)
    return llvm::createStringError("the module is not a model");
  bool hasLoops = llvm::any_of(*body, [](Operation &op) {
    return !isa<GraphDialect>(op.getDialect()) &&
           !op.hasTrait<OpTrait::IsTerminator>();
  });
  llvm::Expected<Report> report = (hasLoops ? checkChunked : searchAndBuild)(
      *body, Target::of(module), *limit, options);
  if (!report)
    return report;
  for (WeightOp weight : getMainBody(module)->getOps<WeightOp>())
    report->weightBytes += bytesOf(weight);
  if (report->limitBytes)
    module->setAttr(kLimitAttr,
                    Builder(module).getI64IntegerAttr(*report->limitBytes));
  return report;
}

namespace {
struct Chunk : autochunk::impl::ChunkPassBase<Chunk> {
  using Base::Base;

  void runOnOperation() override {
    PipelineOptions options;
    options.maxMemory = maxMemory;
    options.maxSlowdown = maxSlowdown;
    if (getFreeBytes)
      options.freeBytes = [&] {
        return getFreeBytes(Target::of(getOperation()).device);
      };
    if (llvm::Error error = chunk(getOperation(), options).takeError()) {
      emitError(UnknownLoc::get(&getContext()), toString(std::move(error)));
      signalPassFailure();
    }
  }

  FreeBytesQuery getFreeBytes;
};
} // namespace

std::unique_ptr<Pass> autochunk::createChunkPass(ChunkPassOptions options,
                                                 FreeBytesQuery getFreeBytes) {
  auto pass = std::make_unique<Chunk>(std::move(options));
  pass->getFreeBytes = std::move(getFreeBytes);
  return pass;
}
