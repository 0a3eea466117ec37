//===- Staging.h - The sweeps that a stretch of steps takes along an axis -===//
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

#ifndef AUTOCHUNK_PLANNING_STAGING_H
#define AUTOCHUNK_PLANNING_STAGING_H

#include "Axis.h"
#include "autochunk/Planning/Sweep.h"

namespace autochunk {

class Staging {
public:
  /// Unless it `storesConstants`, each iteration makes the large ones anew.
  Staging(const Dataflow &dataflow, const Axis &axis, bool storesConstants);

  /// Whether `storesConstants` makes any difference.
  static bool hasLargeConstants(const Dataflow &dataflow, const Axis &axis);

  /// No tiling of the sweeps adds fewer bytes to what is given, or takes less
  /// time. This is found in one pass, and rules out most stretches.
  SweepCost getLeastCost() const;

  /// The sweeps in order, without trips, or none if they would compute too much
  /// again. One whose target the axis does not reach must run whole.
  std::vector<Sweep> findSweeps() const;

private:
  class MemberFinder;

  std::vector<int> getTurns() const;

  const Dataflow &dataflow;
  std::vector<int> stages;
  std::vector<bool> isStored;
  int numStages = 0;
};

} // namespace autochunk

#endif // AUTOCHUNK_PLANNING_STAGING_H
