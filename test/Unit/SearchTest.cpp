//===- SearchTest.cpp - The search, on dataflows that no model made -------===//

#include "autochunk/Planning/Search.h"

#include <gmock/gmock.h>

#include <cmath>
#include <deque>
#include <random>

using namespace autochunk;

namespace {
/// A chain of layers on a matrix, which counts the tiles that are priced.
class Layers {
public:
  Layers() {
    dataflow.transport = &transport;
    Producer &input = producers.emplace_back();
    input.kind = Producer::Kind::Input;
    input.shape = {kRows, kColumns};
    input.width = 1;
    dataflow.nodes.push_back({&input, {}, false, /*isGiven=*/true});
  }

  /// Widens each row, perhaps scales it by its columns' sums, and narrows it.
  void add(int64_t width, bool normalizes) {
    NodeId input = dataflow.size() - 1;
    NodeId wide = addStep({kRows, width}, {input}, {rowsOf(0, kColumns)});
    if (normalizes) {
      NodeId sums =
          addStep({width}, {wide}, {{0, {along(1), along(0)}}}, kRows);
      wide = addStep({kRows, width}, {wide, sums},
                     {{0, {along(0), along(1)}}, {1, {along(1)}}});
    }
    addStep({kRows, kColumns}, {wide, input},
            {rowsOf(0, width), {1, {along(0), along(1)}}});
  }

  const Dataflow &finish() {
    dataflow.results = {dataflow.size() - 1};
    dataflow.nodes.back().isResult = true;
    return dataflow;
  }

  static constexpr int64_t kRows = 4096, kColumns = 64;
  int64_t tilesPriced = 0;

private:
  static constexpr double kLaunch = 1e-5;

  static Access along(int loop) { return Access::parallel(loop); }
  static Read rowsOf(unsigned operand, int64_t columns) {
    return {operand, {along(0), Access::whole(columns)}};
  }

  NodeId addStep(const Shape &shape, llvm::ArrayRef<NodeId> operands,
                 llvm::ArrayRef<Read> reads, int64_t reduced = 0) {
    Producer &step = producers.emplace_back();
    step.shape = shape;
    step.width = step.partialWidth = 1;
    step.rule = Rule::forResult(shape);
    if (reduced)
      step.rule.loops.push_back({reduced});
    step.rule.reads.assign(reads);
    step.operands.resize(operands.size());
    step.getCost = [this](llvm::ArrayRef<Interval> loops) {
      ++tilesPriced;
      return StepCost{kLaunch + 1e-9 * static_cast<double>(volume(loops))};
    };
    step.wholeCost = step.getCost(step.rule.wholeLoops());
    step.classId = llvm::find_if(producers,
                                 [&](const Producer &other) {
                                   return other.rule == step.rule;
                                 }) -
                   producers.begin();
    dataflow.nodes.push_back({&step, llvm::SmallVector<NodeId, 4>(operands)});
    return dataflow.size() - 1;
  }

  Transport transport{[](int64_t) { return kLaunch; },
                      {1e8, 1e8, 2e8, kLaunch}};
  std::deque<Producer> producers;
  Dataflow dataflow;
};
} // namespace

TEST(Search, RepeatedBlocksArePlannedOnce) {
  auto countTiles = [](int depth) {
    Layers layers;
    for (int i = 0; i < depth; ++i)
      layers.add(1024, /*normalizes=*/true);
    Search search(layers.finish());
    layers.tilesPriced = 0;
    EXPECT_TRUE(search.solve(
        {search.getUnchunked().cost.bytes / 4, INFINITY, Sliding::ByHalo}));
    return layers.tilesPriced;
  };
  EXPECT_GT(countTiles(20), 0);
  EXPECT_EQ(countTiles(200), countTiles(20));
}

/// A bound that is too high would rule a plan out before it is priced, and what
/// is shared wrongly would make a plan depend on those before it.
TEST(Search, APlanIsFoundAgainAtItsOwnPeak) {
  std::mt19937 random(3); // NOLINT(bugprone-random-generator-seed)
  int found = 0;
  for (int trial = 0; trial < 20; ++trial) {
    Layers layers;
    for (int i = 0; i < 6; ++i)
      layers.add(int64_t{64} << random() % 4, random() % 2);
    const Dataflow &dataflow = layers.finish();
    Search used(dataflow);
    int64_t bytes = used.getUnchunked().cost.bytes;
    while (auto plan = used.solve({bytes, INFINITY, Sliding::None})) {
      ASSERT_LE(plan->cost.bytes, bytes);
      auto again =
          Search(dataflow).solve({plan->cost.bytes, INFINITY, Sliding::None});
      ASSERT_TRUE(again);
      ASSERT_NEAR(again->cost.seconds, plan->cost.seconds, 1e-12);
      bytes = plan->cost.bytes - plan->cost.bytes / 8;
      ++found;
    }
  }
  EXPECT_GT(found, 60);
}
