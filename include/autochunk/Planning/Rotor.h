//===- Rotor.h - Optimal checkpointing for a chain of stages --------------===//
//
// The dynamic programme of Beaumont, Eyraud-Dubois, Herrmann, Joly and Shilova,
// "Optimal checkpointing for heterogeneous chains". To run the stages s to t
// forward and then backward, given the input of s and the gradient of t's
// output:
//
//   keep        run s and keep its tape, solve s+1..t, and run s backward; or
//   checkpoint  run s..k-1 for the last output alone, solve k..t, solve s..k-1.
//
// That is optimal among persistent schedules: those in which whatever is stored
// stays until its backward step. Memory is counted in slots, rounding up.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_PLANNING_ROTOR_H
#define AUTOCHUNK_PLANNING_ROTOR_H

#include "llvm/ADT/ArrayRef.h"

#include <cstdint>
#include <vector>

namespace autochunk {

/// No figure in bytes includes the stage's own input.
struct ChainStage {
  /// Of its forward run. Each stage runs backward once in any schedule.
  double seconds = 0;
  int64_t outputBytes = 0;
  /// What its backward run needs of the forward one, with the output.
  int64_t tapeBytes = 0;
  /// The gradient of its output.
  int64_t gradientBytes = 0;
  /// The most alive in a forward run that makes only the output, and in one
  /// that makes the tape.
  int64_t droppingPeak = 0, keepingPeak = 0;
  /// The most alive in its backward run, with the tape and both gradients.
  int64_t backwardPeak = 0;
  /// The same for a forward run and the backward one, with nothing between.
  int64_t roundTripPeak = 0;
};

struct ChainAction {
  enum class Kind : uint8_t {
    /// Forward runs: one that frees its input, one that holds on to it, and one
    /// that also makes the tape.
    Advance,
    Checkpoint,
    Keep,
    Backward
  };

  Kind kind;
  unsigned stage;

  bool operator==(const ChainAction &) const = default;
};

using ChainSchedule = std::vector<ChainAction>;

class Rotor {
public:
  /// Solves the chain for every number of slots up to `mostSlots`, in time
  /// proportional to that and to the cube of the chain's length.
  Rotor(llvm::ArrayRef<ChainStage> stages, int64_t bytesPerSlot,
        int64_t mostSlots);

  /// The time of all forward runs; infinite if no schedule fits.
  float getSeconds(int64_t slots) const {
    return getRow(0, stages.size() - 1)[slots];
  }
  /// The fastest schedule. There must be one.
  ChainSchedule getSchedule(int64_t slots) const;

private:
  /// One way to begin on a range of stages.
  struct Opening {
    /// The first stage that does not run yet.
    unsigned next;
    bool keeps;
    float seconds;
    /// The slots that it needs, and those that stay taken.
    int64_t peak, stored;
  };

  std::vector<Opening> getOpenings(unsigned first, unsigned last) const;
  void solve(unsigned first, unsigned last);
  void trace(unsigned first, unsigned last, int64_t slots,
             ChainSchedule &schedule) const;

  /// The least time for a range of stages, by the number of slots.
  llvm::ArrayRef<float> getRow(unsigned first, unsigned last) const {
    return table[first * stages.size() + last];
  }

  /// With slots in place of bytes.
  std::vector<ChainStage> stages;
  int64_t mostSlots;
  std::vector<std::vector<float>> table;
};

} // namespace autochunk

#endif // AUTOCHUNK_PLANNING_ROTOR_H
