//===- Chunk.cpp - The forms of a limit, and the pass that meets it -------===//

#include "../Allocate.h"
#include "Forms.h"

#include "Graph/Phase.h"
#include "autochunk/Planning/Limit.h"
#include "autochunk/Support/Sizes.h"
#include "autochunk/Transforms/Passes.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "llvm/Support/FormatVariadic.h"

#include <cmath>

namespace autochunk {
#define GEN_PASS_DEF_CHUNKPASS
#include "Transforms/Passes.h.inc"
} // namespace autochunk

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

/// The bytes of some of the results, on one side of the link.
static int64_t sumResults(Block &body, bool ofWeights, bool onHost = false) {
  int64_t bytes = 0;
  for (auto [number, result] :
       llvm::enumerate(body.getTerminator()->getOperands()))
    if ((getGradient(body, number) == Gradient::OfWeight) == ofWeights &&
        isReturnedOnHost(body, number) == onHost)
      bytes += bytesOf(result);
  return bytes;
}

static llvm::Error refuse(Block &body, const Limit &limit, int64_t bytes,
                          int64_t hostLimit,
                          const Residency::Shortfall &shortfall) {
  const auto &[minimum, peak, hostBytes] = shortfall;
  std::string text =
      llvm::formatv("the model does not fit in {0}. The smallest limit that "
                    "works is {1} bytes "
                    "({2}).",
                    formatBytes(bytes), minimum, formatBytes(minimum));
  if (hostBytes)
    text += llvm::formatv(" It would fit with {0} bytes ({1}) of the host's "
                          "memory to spill to, where the limit is {2}.",
                          *hostBytes, formatBytes(*hostBytes),
                          formatBytes(hostLimit));
  if (int64_t outputs = sumResults(body, /*ofWeights=*/false); outputs > bytes)
    text += " The outputs alone take " + formatBytes(outputs) + ".";
  constexpr int64_t kSuspiciouslyFew = 1 << 16;
  if (limit.isBare && bytes <= kSuspiciouslyFew)
    text += llvm::formatv(
        " A bare number counts bytes: did you mean {0}MiB or {0}GiB?", bytes);
  return llvm::make_error<MemoryLimitError>(
      (text + "\n" + StringRef(peak).rtrim()).str(), minimum, hostBytes);
}

namespace {
class Chunk : public autochunk::impl::ChunkPassBase<Chunk> {
public:
  using Base::Base;

  void runOnOperation() override;

  FreeBytesQuery getFreeBytes;
  ReportHandler handler;

private:
  llvm::Expected<Report> plan(Block &body);
  llvm::Expected<Report> checkChunked(Block &body, const Limit &limit);
  llvm::Expected<Report> searchAndBuild(Block &body, const Limit &limit);
  llvm::Expected<std::optional<int64_t>>
  resolve(const Limit &limit, Block &body, int64_t unchunkedBytes);
  llvm::Error resolveHostLimit(Block &body);

  Target target;
  /// Nothing if the host has no part in the plan.
  std::optional<int64_t> hostLimit;
};
} // namespace

/// The limit in bytes, if it is a number.
llvm::Expected<std::optional<int64_t>>
Chunk::resolve(const Limit &limit, Block &body, int64_t unchunkedBytes) {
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
  if (!getFreeBytes)
    return llvm::createStringError("'auto' needs a device to ask; give a size");
  llvm::Expected<int64_t> free = getFreeBytes(target.device);
  if (!free)
    return free.takeError();
  return std::max<int64_t>(
      getAutomaticLimit(*free) - sumResults(body, /*ofWeights=*/true), 0);
}

static bool usesHost(Block &body) {
  return llvm::any_of(body.getArguments(), originatesOnHost) ||
         llvm::any_of(body.getOps<WeightOp>(),
                      [](WeightOp weight) {
                        return weight.getHome() != Home::Device;
                      }) ||
         llvm::any_of(llvm::seq(body.getTerminator()->getNumOperands()),
                      [&](unsigned i) { return isReturnedOnHost(body, i); }) ||
         !body.getOps<WaitOp>().empty();
}

/// The CPU has one memory, so it spills only where asked to simulate a GPU.
llvm::Error Chunk::resolveHostLimit(Block &body) {
  llvm::Expected<Limit> limit = Limit::parseForHost(maxHostMemory);
  if (!limit)
    return limit.takeError();
  hostLimit.reset();
  if (limit->kind == Limit::Kind::Bytes)
    hostLimit = limit->bytes;
  if (hostLimit ||
      (limit->kind == Limit::Kind::None && !target.isCuda() && !usesHost(body)))
    return llvm::Error::success();
  llvm::Expected<int64_t> free =
      getFreeBytes ? getFreeBytes(rt::Device::Cpu) : INT64_MAX / 4;
  if (!free)
    return free.takeError();
  hostLimit = std::max<int64_t>(
      getAutomaticLimit(*free) -
          sumResults(body, /*ofWeights=*/false, /*onHost=*/true) -
          sumResults(body, /*ofWeights=*/true, /*onHost=*/true),
      0);
  return llvm::Error::success();
}

/// A program that is planned already is only held against the limit.
llvm::Expected<Report> Chunk::checkChunked(Block &body, const Limit &limit) {
  if (limit.kind == Limit::Kind::Share || limit.kind == Limit::Kind::Min)
    return llvm::createStringError("the model is chunked already; give a size, "
                                   "or the model as it was exported");
  FailureOr<Buffers> buffers = layOut(body, target);
  if (failed(buffers))
    return llvm::createStringError(
        "the model's loops cannot be laid out in memory");
  Report report;
  if (llvm::Error error = resolve(limit, body, 0).moveInto(report.limitBytes))
    return error;
  MemoryEstimate estimate(*buffers, target);
  measure(estimate,
          report.limitBytes.value_or(
              getLimit(getOperation(), kLimitAttr).value_or(0)),
          hostLimit.value_or(0), report);
  report.unchunkedBytes = report.peakBytes;
  if (report.limitBytes && report.peakBytes > *report.limitBytes)
    return refuse(body, limit, *report.limitBytes, 0,
                  {report.peakBytes, estimate.describePeak(), std::nullopt});
  return report;
}

llvm::Expected<Report> Chunk::searchAndBuild(Block &body, const Limit &limit) {
  if (llvm::Error error = Forms::prepare(body, target))
    return error;
  Forms forms(getOperation(), target, hostLimit.value_or(0));
  std::optional<int64_t> bytes;
  if (llvm::Error error =
          resolve(limit, body, forms.getUnchunkedBytes()).moveInto(bytes))
    return error;
  std::optional<Planned> planned = bytes ? forms.plan(*bytes)
                                   : limit.kind == Limit::Kind::Min
                                       ? forms.planSmallest(maxSlowdown)
                                       : forms.planUnlimited();
  if (!planned)
    return refuse(body, limit, *bytes, hostLimit.value_or(0),
                  forms.explainShortfall(*bytes, hostLimit.has_value()));

  Report &report = planned->report;
  report.limitBytes = bytes;
  if (surveys)
    report.survey = forms.survey(*planned);
  bool isPlain = !isTrainingStep(body) && report.regions.empty() &&
                 planned->getBody().getOps<WaitOp>().empty() &&
                 planned->getBody().getOps<tensor::EmptyOp>().empty();
  body.getParent()->takeBody(planned->function.get()->getRegion(0));
  setPhase(getOperation(), isPlain ? Phase::Fused : Phase::Chunked);
  return std::move(report);
}

llvm::Expected<Report> Chunk::plan(Block &body) {
  ModuleOp module = getOperation();
  llvm::Expected<Limit> limit = Limit::parse(maxMemory);
  if (!limit)
    return limit.takeError();
  if (!(maxSlowdown >= 1))
    return llvm::createStringError("the slowdown allowed must be at least 1");
  target = Target::of(module);
  if (llvm::Error error = resolveHostLimit(body))
    return error;
  llvm::Expected<Report> report = getPhase(module) == Phase::Chunked
                                      ? checkChunked(body, *limit)
                                      : searchAndBuild(body, *limit);
  if (!report)
    return report;
  for (WeightOp weight : getMainBody(module)->getOps<WeightOp>())
    report->weightBytes += bytesOf(weight);
  Builder builder(module);
  if (report->limitBytes)
    module->setAttr(kLimitAttr, builder.getI64IntegerAttr(*report->limitBytes));
  if (hostLimit && !getMainBody(module)->getOps<WaitOp>().empty()) {
    report->hostLimitBytes = hostLimit;
    module->setAttr(kHostLimitAttr, builder.getI64IntegerAttr(*hostLimit));
  }
  return report;
}

void Chunk::runOnOperation() {
  ModuleOp module = getOperation();
  Block *body = getMainBody(module);
  if (!body ||
      failed(verifyPhase(module, std::max(getPhase(module), Phase::Fused))))
    return signalPassFailure();
  llvm::Expected<Report> report = plan(*body);
  if (!report)
    signalPassFailure();
  if (handler)
    handler(std::move(report));
  else if (!report)
    emitError(UnknownLoc::get(&getContext()), toString(report.takeError()));
}

std::unique_ptr<Pass> autochunk::createChunkPass(ChunkPassOptions options,
                                                 FreeBytesQuery getFreeBytes,
                                                 ReportHandler handler) {
  auto pass = std::make_unique<Chunk>(std::move(options));
  pass->getFreeBytes = std::move(getFreeBytes);
  pass->handler = std::move(handler);
  return pass;
}
