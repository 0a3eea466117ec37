//===- Search.h - The fastest plan within a budget ------------------------===//
//
// A plan cuts the sequence of steps into segments, and stores what is alive at
// each cut. That does not depend on how any segment runs, so the best cuts
// follow by dynamic programming. It is repeated for a few variants of the
// dataflow, each of which computes one more long-lived tensor twice. The
// variants of a training step are its schedules of checkpoints.
//
// The plans considered are the same for every budget, and the search finds the
// best of them. So a larger budget never gives a slower plan. If that plan is
// slow, or there is none, a few more variants are tried, which send tensors to
// the host. These do depend on the budget.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_PLANNING_SEARCH_H
#define AUTOCHUNK_PLANNING_SEARCH_H

#include "autochunk/Planning/Sweep.h"

#include <map>
#include <memory>

namespace autochunk {

struct Plan {
  /// A variant of the dataflow, which the search owns.
  const Dataflow *dataflow = nullptr;
  std::vector<Sweep> sweeps;
  /// The most bytes alive at once, and the time, as estimated.
  SweepCost cost;
};

struct SpillLevels {
  /// The most bytes on the device: of one tensor, and of all that lie idle.
  int64_t tensorBytes, idleBytes;
  /// If not, only tensors that lie on the host in any case can leave.
  bool maySpill;

  auto operator<=>(const SpillLevels &) const = default;
};

class Checkpoints;

class Search {
public:
  explicit Search(const Dataflow &dataflow);
  ~Search();

  /// Every step whole, and once, in the order with the lowest peak found.
  Plan getUnchunked();
  /// The fastest plan that keeps within `budget`.
  std::optional<Plan> solve(Budget budget);

private:
  class Variant;
  struct Cache;

  std::optional<Plan> solveInference(Budget budget);
  std::optional<Plan> solveWithHost(Budget budget);
  std::optional<Plan> solveTraining(Budget budget);

  std::unique_ptr<Cache> cache;
  /// Null for inference.
  std::unique_ptr<Checkpoints> checkpoints;
  /// The first computes nothing twice. A later one is null until it is needed.
  std::vector<std::unique_ptr<Variant>> variants;
  bool hasAllVariants = false;
  /// Null where nothing passes the levels.
  std::map<SpillLevels, std::unique_ptr<Variant>> hostVariants;
};

/// Reorders the steps so that less is alive at the peak.
Dataflow reorderForMemory(const Dataflow &dataflow);

/// Drops up to this many long-lived `tensors`, and computes each again before
/// its late use. Returns nothing if none is worth it. If the alternative is to
/// spill those above a size, only they are dropped, and only if that is faster.
std::optional<Dataflow> recomputeMore(const Dataflow &dataflow, int64_t tensors,
                                      std::optional<int64_t> spillsAbove = {});

/// Uploads each input that several steps read once, and holds it on the device.
Dataflow holdInputs(const Dataflow &dataflow);

/// Offers the host as the place of the tensors that pass the `levels`. Returns
/// nothing if there are none.
std::optional<Dataflow> spillAbove(const Dataflow &dataflow,
                                   SpillLevels levels);

} // namespace autochunk

#endif // AUTOCHUNK_PLANNING_SEARCH_H
