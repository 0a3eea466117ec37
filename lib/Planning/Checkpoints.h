//===- Checkpoints.h - The schedules worth trying for a training step -----===//
//
// Rotor solves a fine chain for every amount of memory. Its model is not exact
// for a graph that is no true chain, so each schedule is applied and measured.
//
// Where a stage alone is too large, only chunking helps. For that, coarser
// chains are solved as if a stage took no room beyond what crosses its ends.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_PLANNING_CHECKPOINTS_H
#define AUTOCHUNK_PLANNING_CHECKPOINTS_H

#include "Chain.h"

#include <deque>

namespace autochunk {

class Checkpoints {
public:
  struct Option {
    const Chain *chain;
    ChainSchedule schedule;
    /// Its time before any chunking.
    double seconds;
    /// No plan of it is looked for in less. Unless it may be chunked, that is
    /// its peak.
    int64_t leastBytes;
    bool keepsDearest;

    Dataflow apply() const { return chain->apply(schedule, keepsDearest); }
  };

  explicit Checkpoints(Dataflow joint);
  Checkpoints(const Checkpoints &) = delete;

  /// The training step with nothing computed twice.
  Dataflow keepEverything() const;
  /// The fastest first.
  llvm::ArrayRef<Option> getOptions();

private:
  std::optional<Option> measure(const Chain &chain, ChainSchedule schedule,
                                bool mayChunk, bool keepsDearest = false) const;
  bool addChunkedOption(const Chain &chain, const ChainSchedule &schedule);
  int64_t addWholeOptions();
  void addChunkedOptions(const Chain &chain, int64_t mostBytes);

  Dataflow joint;
  std::deque<Chain> chains;
  std::vector<Option> options;
};

} // namespace autochunk

#endif // AUTOCHUNK_PLANNING_CHECKPOINTS_H
