//===- Ladder.h - From a limit to the plan that meets it ------------------===//
//
// The search bounds the bytes alive, but the limit is on the packed arena. So
// budgets form a ladder that depends on the model alone, and the plan of a rung
// is built and packed to learn what it truly needs. A limit gets the fastest
// rung that fits it. Hence a larger limit never gets a slower plan, and every
// limit from the reported minimum up is met.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_TRANSFORMS_CHUNK_LADDER_H
#define AUTOCHUNK_TRANSFORMS_CHUNK_LADDER_H

#include "Program.h"

#include "autochunk/Analysis/Memory.h"

#include <map>

namespace autochunk {

class Ladder {
public:
  /// Each budget has a rung for each kind of sliding, as only packing tells
  /// which is best. The default is the top one, which is unchunked.
  struct Rung {
    int depth = 0;
    Sliding sliding = Sliding::None;

    auto operator<=>(const Rung &) const = default;
  };

  Ladder(mlir::Block &body, const Target &target);

  std::optional<Rung> findFitting(int64_t limit);
  /// The rung that needs the least, of those within `slowdown` of the top.
  Rung findSmallest(double slowdown);

  /// The least limit that the plan of `rung` can be chosen for. If that is
  /// above `ceiling`, so is the result, but it may be only a lower bound.
  int64_t getNeed(Rung rung, int64_t ceiling = INT64_MAX);
  std::string describePeak(Rung rung);
  Survey survey(Rung chosen);
  /// Replaces the function's body by that of `rung`. Nothing may follow.
  Report commit(Rung rung);

private:
  struct Trial {
    mlir::OwningOpRef<mlir::Operation *> function;
    Buffers buffers;
  };
  /// Packing is dear, and most plans are ruled out by what they keep alive.
  struct Charge {
    int64_t bytes = 0;
    bool isPacked = false;
  };

  /// A plan that has been built and packed.
  struct Candidate {
    Rung rung;
    mlir::OwningOpRef<mlir::Operation *> function;
    Report report;
  };

  Charge &getCharge(Rung rung);
  int64_t getBudget(int depth) const;
  const std::optional<Plan> &getPlan(Rung rung);
  int findDeepest(Sliding sliding, double seconds);
  Trial build(Rung rung);
  Timeline getTimeline(Rung rung);

  Program program;
  Target target;
  Search search;
  int64_t top;
  std::map<Rung, std::optional<Plan>> plans;
  /// By estimated bytes and seconds, as neighbouring rungs often share a plan.
  std::map<std::pair<int64_t, double>, Charge> charges;
  /// The last that was within its ceiling, and so the likeliest to be chosen.
  std::optional<Candidate> latest;
};

/// Packs a program, and gives a report with only its memory figures.
Report measure(const MemoryEstimate &estimate);

} // namespace autochunk

#endif // AUTOCHUNK_TRANSFORMS_CHUNK_LADDER_H
