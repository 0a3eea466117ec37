//===- Tilings.h - The chunk sizes that one sweep can take ----------------===//

#ifndef AUTOCHUNK_PLANNING_TILINGS_H
#define AUTOCHUNK_PLANNING_TILINGS_H

#include "Axis.h"
#include "autochunk/Planning/Sweep.h"

namespace autochunk {

/// The ways to chunk a sweep along a first axis, and perhaps a second. They
/// form ladders from few trips to many, whose rungs are priced when first
/// needed. A rung never counts as faster than the one before, so more memory
/// never gives a slower choice.
class Tilings {
public:
  struct Choice {
    SweepCost cost;
    unsigned ladder = 0, rung = 0;
  };

  /// The steps of `excerpt` are the sweep's members, and its results the
  /// targets and the inputs that stay alive. Each of `axes` reaches every
  /// target. The innermost loop runs along the first; with none, it runs whole.
  Tilings(Dataflow excerpt, std::vector<Axis> axes);
  Tilings(const Tilings &) = delete;

  /// The fastest tiling within `budget`, whose bytes are those beyond what is
  /// stored before the sweep begins.
  std::optional<Choice> choose(Budget budget);
  /// Its chunks may be smaller than those of the choice, where that is faster.
  Sweep build(const Choice &choice);

private:
  /// An axis as this sweep sees it, in indices of the axis's seed.
  struct Direction {
    const Axis *axis;
    double span, quantum;
  };
  struct Rung {
    /// The chunk along each of the ladder's directions.
    llvm::SmallVector<double, 2> steps;
    std::optional<SweepCost> cost = {};
    /// How much of the cost's bytes each kind of sliding would save.
    std::array<int64_t, 3> slidingBytes = {};
    /// The steps that it is built with, once they are known.
    llvm::SmallVector<double, 2> settled = {};
  };
  struct Ladder {
    llvm::SmallVector<Direction, 2> directions;
    std::vector<Rung> rungs = {};
  };

  std::optional<Direction> getDirection(const Axis &axis) const;
  void addLadders();
  void addLadder(llvm::ArrayRef<Direction> directions,
                 llvm::function_ref<Shape(int64_t)> getTrips);
  Sweep tile(const Ladder &ladder, const Rung &rung) const;
  void chooseOverwrites(Sweep &tiled, const Tiles &tiles) const;
  int64_t getSlidingBytes(const Sweep &tiled, const Tiles &tiles,
                          Sliding sliding) const;
  bool isTooLongAProgram(const Ladder &ladder, const Rung &rung,
                         const Sweep &tiled, const Tiles &tiles) const;
  SweepCost price(const Ladder &ladder, Rung &rung) const;
  llvm::SmallVector<double, 2> settle(const Ladder &ladder, Rung rung) const;

  Dataflow dataflow;
  std::vector<Axis> axes;
  /// It has no trips yet.
  Sweep sweep;
  /// The inputs that it is the last to read.
  llvm::SmallVector<NodeId, 2> dying;
  /// The time of running whole, which no choice beats.
  double leastSeconds = 0;
  int64_t mostTrips;
  std::vector<Ladder> ladders;
};

} // namespace autochunk

#endif // AUTOCHUNK_PLANNING_TILINGS_H
