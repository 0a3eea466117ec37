//===- Segment.h - Running a stretch of steps in less memory --------------===//
//
// Along an axis, a stretch of steps is one sweep only if chunks can stream from
// end to end. A reduction over the axis, or a tensor that is needed whole, is a
// barrier: it is stored by an earlier sweep, and what both sweeps need is
// computed by each.
//
//   x -> conv -> moments -> apply -> conv -> y      1: conv, moments
//          `---------------^                        2: conv, apply, conv
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_PLANNING_SEGMENT_H
#define AUTOCHUNK_PLANNING_SEGMENT_H

#include "Tilings.h"

namespace autochunk {

class Segment {
public:
  struct Choice {
    SweepCost cost;
    unsigned schedule = 0;
    llvm::SmallVector<Tilings::Choice, 4> tilings = {};
  };

  /// The given nodes of `stretch` are what it reads, and its results what must
  /// outlast it.
  explicit Segment(Dataflow stretch);
  Segment(const Segment &) = delete;

  /// The fastest way to run within `budget`, whose bytes are those beyond what
  /// is alive when the segment begins.
  std::optional<Choice> choose(Budget budget);
  std::vector<Sweep> build(const Choice &choice) const;

private:
  struct Stage {
    Tilings tilings;
    /// How much more is stored when it begins than when the segment does.
    int64_t storedBytes;
  };
  /// Most are ruled out by their bounds at every budget, and keep no stages.
  struct Schedule {
    const Axis &axis;
    bool storesConstants;
    /// No choice costs less. It is zero until the stages have been found once.
    SweepCost least = {};
    std::vector<Stage> stages = {};

    bool mayFit(Budget budget) const {
      return least.bytes <= budget.bytes && least.seconds < budget.seconds;
    }
  };

  void findStages(Schedule &schedule);

  Dataflow dataflow;
  std::vector<Axis> axes;
  std::vector<Schedule> schedules;
};

} // namespace autochunk

#endif // AUTOCHUNK_PLANNING_SEGMENT_H
