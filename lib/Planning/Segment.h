//===- Segment.h - Running a stretch of steps in less memory --------------===//
//
// A segment tries each axis through its steps: the axis decides the sweeps, and
// each sweep then takes the fastest tiling that fits beside what is stored.
// Every level is worked out only once the bounds of the one above allow it.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_PLANNING_SEGMENT_H
#define AUTOCHUNK_PLANNING_SEGMENT_H

#include "Excerpt.h"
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
  Segment(Dataflow stretch, Shared<Tilings> &tilings);
  Segment(const Segment &) = delete;

  /// The fastest way to run within `budget`, whose bytes are those beyond what
  /// is alive when the segment begins.
  std::optional<Choice> choose(Budget budget);
  std::vector<Sweep> build(const Choice &choice) const;

private:
  struct Stage {
    llvm::SmallVector<NodeId, 2> members, targets;
    /// The tensors on the device that it is the last to read, and the bytes of
    /// such in the host's arena.
    llvm::SmallVector<NodeId, 2> dying = {};
    int64_t dyingHostBytes = 0;
    /// How much more is stored when it begins than when the segment does, and
    /// the time of running whole.
    SweepCost least = {};
    Tilings *tilings = nullptr;
  };
  /// Most are ruled out by their bounds at every budget, and keep no stages.
  struct Schedule {
    const Axis &axis;
    bool storesConstants;
    /// No choice costs less.
    SweepCost least;
    std::vector<Stage> stages = {};
    /// The most that it adds to the host's arena. Known with the stages.
    int64_t hostBytes = 0;

    bool mayFit(Budget budget) const {
      return least.bytes <= budget.bytes && least.seconds < budget.seconds &&
             hostBytes <= budget.hostBytes;
    }
  };

  void findStages(Schedule &schedule) const;
  Excerpt getExcerpt(const Stage &stage) const;
  Tilings &getTilings(Stage &stage, const Axis &axis);

  Dataflow dataflow;
  Shared<Tilings> &sharedTilings;
  std::vector<Axis> axes;
  std::vector<Schedule> schedules;
};

} // namespace autochunk

#endif // AUTOCHUNK_PLANNING_SEGMENT_H
