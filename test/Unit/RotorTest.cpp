#include "autochunk/Planning/Rotor.h"

#include <gtest/gtest.h>

#include <cmath>
#include <map>
#include <optional>
#include <random>
#include <set>

using namespace autochunk;
using enum ChainAction::Kind;

namespace {
/// Runs a chain one action at a time, and knows nothing of the recurrence.
class Machine {
public:
  struct State {
    enum class Held : uint8_t { Nothing, Output, Checkpoint, Tape };
    /// What is stored of each stage's forward run.
    std::vector<Held> held;
    /// The stages that have still to run backward.
    unsigned remaining;

    auto operator<=>(const State &) const = default;
  };

  Machine(std::vector<ChainStage> stages, int64_t limit)
      : stages(std::move(stages)), limit(limit) {}

  State getStart() const {
    return {std::vector(stages.size(), State::Held::Nothing),
            static_cast<unsigned>(stages.size())};
  }
  double getSeconds(ChainAction action) const {
    return action.kind == Backward ? 0 : stages[action.stage].seconds;
  }

  /// Nothing if the action is impossible, does not fit, or is not persistent.
  std::optional<State> run(State state, ChainAction action) const {
    using Held = State::Held;
    auto [kind, number] = action;
    const ChainStage &stage = stages[number];
    Held given = Held::Checkpoint;
    Held &input = number == 0 ? given : state.held[number - 1];
    int64_t stored = 0;
    for (unsigned i = 0; i < stages.size(); ++i) {
      // Work goes on from the last thing stored.
      if (i > number && state.held[i] != Held::Nothing)
        return std::nullopt;
      if (i < number && state.held[i] != Held::Nothing)
        stored += state.held[i] == Held::Tape ? stages[i].tapeBytes
                                              : stages[i].outputBytes;
    }
    if (input == Held::Nothing || number >= state.remaining)
      return std::nullopt;

    if (kind == Backward) {
      if (number + 1 != state.remaining || state.held[number] != Held::Tape ||
          stored + stage.backwardPeak > limit)
        return std::nullopt;
      state.held[number] = Held::Nothing;
      input = input == Held::Tape ? input : Held::Nothing;
      --state.remaining;
      return state;
    }
    stored += stages[state.remaining - 1].gradientBytes;
    if (state.held[number] != Held::Nothing ||
        stored + (kind == Keep ? stage.keepingPeak : stage.droppingPeak) >
            limit ||
        (kind == Advance && input != Held::Output))
      return std::nullopt;
    if (input == Held::Output)
      input = kind == Advance ? Held::Nothing : Held::Checkpoint;
    state.held[number] = kind == Keep ? Held::Tape : Held::Output;
    return state;
  }

  /// Dijkstra's search over every sequence of actions.
  double findLeastSeconds() const {
    std::set<State> seen;
    std::multimap<double, State> frontier = {{0, getStart()}};
    while (!frontier.empty()) {
      auto [seconds, state] = *frontier.begin();
      frontier.erase(frontier.begin());
      if (state.remaining == 0)
        return seconds;
      if (!seen.insert(state).second)
        continue;
      for (unsigned stage = 0; stage < stages.size(); ++stage)
        for (ChainAction::Kind kind : {Advance, Checkpoint, Keep, Backward})
          if (std::optional<State> next = run(state, {kind, stage}))
            frontier.emplace(seconds + getSeconds({kind, stage}), *next);
    }
    return INFINITY;
  }

private:
  std::vector<ChainStage> stages;
  int64_t limit;
};

std::vector<ChainStage> makeChain(std::mt19937 &random) {
  auto draw = [&](int64_t most) {
    return std::uniform_int_distribution<int64_t>(0, most)(random);
  };
  std::vector<ChainStage> stages(1 + draw(6));
  for (ChainStage &stage : stages) {
    stage.seconds = static_cast<double>(1 + draw(8));
    stage.outputBytes = 1 + draw(3);
    stage.tapeBytes = stage.outputBytes + draw(5);
    stage.gradientBytes = draw(3);
    stage.droppingPeak = stage.outputBytes + draw(3);
    stage.keepingPeak = std::max(stage.tapeBytes + draw(2), stage.droppingPeak);
    stage.backwardPeak = stage.tapeBytes + stage.gradientBytes + draw(4);
    stage.roundTripPeak =
        std::max(stage.gradientBytes + stage.keepingPeak, stage.backwardPeak);
  }
  return stages;
}
} // namespace

TEST(Rotor, MatchesABruteForceSearchAndItsSchedulesRun) {
  constexpr int64_t kMostBytes = 40;
  std::mt19937 random(6); // NOLINT(bugprone-random-generator-seed)
  int recomputing = 0;
  for (int trial = 0; trial < 60; ++trial) {
    std::vector<ChainStage> stages = makeChain(random);
    Rotor rotor(stages, 1, kMostBytes);
    for (int64_t limit = 0; limit <= kMostBytes; ++limit) {
      Machine machine(stages, limit);
      ASSERT_EQ(rotor.getSeconds(limit), machine.findLeastSeconds())
          << "chain " << trial << " in " << limit;
      if (std::isinf(rotor.getSeconds(limit)))
        continue;
      Machine::State state = machine.getStart();
      double seconds = 0;
      ChainSchedule schedule = rotor.getSchedule(limit);
      for (ChainAction action : schedule) {
        std::optional<Machine::State> next = machine.run(state, action);
        ASSERT_TRUE(next) << "chain " << trial << " in " << limit;
        state = next.value_or(state);
        seconds += machine.getSeconds(action);
      }
      EXPECT_EQ(state.remaining, 0U);
      EXPECT_EQ(seconds, rotor.getSeconds(limit));
      recomputing += schedule.size() > 2 * stages.size();
    }
  }
  EXPECT_GT(recomputing, 100);
}

TEST(Rotor, AmpleMemoryRunsEachStageOnce) {
  std::mt19937 random(7); // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 20; ++trial) {
    std::vector<ChainStage> stages = makeChain(random);
    EXPECT_EQ(Rotor(stages, 3, 50).getSchedule(50).size(), 2 * stages.size());
  }
}
