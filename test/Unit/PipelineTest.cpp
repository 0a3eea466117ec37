//===- PipelineTest.cpp - What holds for the plans of every limit ---------===//

#include "Context.h"

#include "autochunk/Transforms/Pipeline.h"

using namespace autochunk;

class Limits : public WithContext,
               public testing::WithParamInterface<rt::Device> {
protected:
  llvm::Expected<Report> plan(const std::string &limit) {
    auto module =
        mlir::parseSourceFile<mlir::ModuleOp>(EXAMPLES "/unet.mlir", &context);
    PipelineOptions options;
    options.maxMemory = limit;
    options.maxHostMemory = hostLimit;
    options.device = GetParam();
    return runPipeline(*module, options);
  }

  /// The minimum that the refusal of `limit` names, or 0 if it is met.
  int64_t getMinimum(int64_t limit) {
    int64_t minimum = 0;
    llvm::handleAllErrors(plan(std::to_string(limit)).takeError(),
                          [&](const MemoryLimitError &error) {
                            minimum = error.getMinimumBytes();
                          });
    return minimum;
  }

  std::string hostLimit;
};

TEST_P(Limits, TheMinimumIsExact) {
  int64_t minimum = getMinimum(1);
  EXPECT_EQ(getMinimum(minimum), 0);
  EXPECT_EQ(getMinimum(minimum - 1), minimum);
}

TEST_P(Limits, MoreMemoryIsNeverSlower) {
  hostLimit = "0";
  Report unchunked = llvm::cantFail(plan(""));
  double seconds = INFINITY;
  for (int64_t limit = getMinimum(1); limit < unchunked.peakBytes;
       limit += limit / 23) {
    Report report = llvm::cantFail(plan(std::to_string(limit)));
    EXPECT_LE(report.peakBytes, limit);
    EXPECT_LE(report.seconds, seconds * (1 + 1e-12)) << limit;
    seconds = report.seconds;
  }
  EXPECT_LE(unchunked.seconds, seconds);
}

TEST_P(Limits, AmpleMemoryGivesNoLoops) {
  Report report = llvm::cantFail(plan("100%"));
  EXPECT_THAT(report.regions, testing::IsEmpty());
  EXPECT_THAT(report.recomputed, testing::IsEmpty());
  EXPECT_LE(report.arenaBytes, report.liveBytes + report.liveBytes / 20);
}

TEST_P(Limits, MinKeepsToItsSlowdown) {
  Report report = llvm::cantFail(plan("min"));
  EXPECT_LT(report.peakBytes, report.unchunkedBytes);
  EXPECT_LE(report.seconds, 2 * report.unchunkedSeconds);
}

INSTANTIATE_TEST_SUITE_P(Devices, Limits,
                         testing::Values(rt::Device::Cpu, rt::Device::Cuda));

using Streaming = WithContext;

/// Between the limits at which all weights stream and all are kept lie those at
/// which a streaming plan comes to keep them all.
TEST_F(Streaming, TheReportCountsWhatThePlanKeeps) {
  for (int percent = 50; percent <= 100; percent += 5) {
    auto module =
        mlir::parseSourceFile<mlir::ModuleOp>(EXAMPLES "/unet.mlir", &context);
    PipelineOptions options;
    options.maxMemory = std::to_string(percent) + "%";
    options.onHost = {"weights"};
    options.device = rt::Device::Cpu;
    Report report = llvm::cantFail(runPipeline(*module, options));
    int64_t kept = 0;
    module->walk([&](graph::WeightOp weight) {
      if (weight.getHome() == graph::Home::Kept)
        kept += graph::bytesOf(weight);
    });
    EXPECT_GE(report.keptBytes, kept) << percent;
    EXPECT_EQ(report.peakBytes,
              report.arenaBytes + report.outputBytes + report.keptBytes);
    EXPECT_LE(report.peakBytes, report.limitBytes);
  }
}
