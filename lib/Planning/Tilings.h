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

  /// `sweep` has no trips yet. `dying` are the stored tensors that it is the
  /// last to read. Without a `first` axis it can only run whole.
  Tilings(const Dataflow &dataflow, Sweep sweep, llvm::ArrayRef<NodeId> dying,
          const Axis *first, llvm::ArrayRef<Axis> others);

  /// The time of running whole, which no choice beats.
  double getLeastSeconds() const { return leastSeconds; }

  /// The fastest tiling within `budget`, whose bytes are those beyond what is
  /// stored before the sweep begins.
  std::optional<Choice> choose(Budget budget);
  Sweep build(const Choice &choice) const;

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

  const Dataflow &dataflow;
  Sweep sweep;
  llvm::SmallVector<NodeId, 2> dying;
  const Axis *first;
  llvm::ArrayRef<Axis> others;
  double leastSeconds = 0;
  int64_t mostTrips;
  std::vector<Ladder> ladders;
};

} // namespace autochunk

#endif // AUTOCHUNK_PLANNING_TILINGS_H
