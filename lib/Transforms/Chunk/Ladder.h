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

/// A function that runs a plan.
struct Planned {
  mlir::Block &getBody() const { return function.get()->getRegion(0).front(); }

  mlir::OwningOpRef<mlir::Operation *> function;
  Report report;
  /// No smaller limit gets this plan.
  int64_t leastLimit = 0;
};

class Ladder {
public:
  /// Each budget has a rung for each kind of sliding, as only packing tells
  /// which is best. Each may also join concatenations in place, which is faster
  /// and may need more. The default is unchunked, and does not.
  struct Rung {
    int depth = 0;
    Sliding sliding = Sliding::None;
    bool joins = false;

    auto operator<=>(const Rung &) const = default;
  };

  /// If it `keepsWeights`, its plans keep all that can be, and otherwise none.
  Ladder(mlir::Block &body, const Target &target, bool keepsWeights,
         int64_t hostLimit);

  /// What was known of each rung no longer holds.
  void setHostLimit(int64_t bytes);

  /// The rung for no limit.
  Rung getTop() const { return {0, Sliding::None, mayJoin}; }
  double getTopSeconds();
  std::optional<Rung> findFitting(int64_t limit);
  /// A rung within `limit` whose chunks stay in the cache, if that is clearly
  /// faster than `rung`, which fits. Otherwise `rung` itself.
  Rung findCached(Rung rung, int64_t limit);
  /// The rung that needs the least, of those within `slowdown` of the top.
  Rung findSmallest(double slowdown);

  /// The least limit that the plan of `rung` can be chosen for. If that is
  /// above `ceiling`, so is the result, but it may be only a lower bound.
  int64_t getNeed(Rung rung, int64_t ceiling = INT64_MAX);
  /// The size of the host's arena, for a rung that has been found to fit.
  int64_t getSpilledBytes(Rung rung) { return getCharge(rung).hostBytes; }
  /// For a rung that does not join, or that has been found to fit.
  double getSeconds(Rung rung) {
    return getPlan(rung)->cost.seconds - getCharge(rung).savedSeconds;
  }
  /// What whole waves and the cache add to that.
  double getCorrection(Rung rung);
  std::string describePeak(Rung rung);
  /// Its transfers are not overlapped yet, and its report knows only this plan.
  Planned take(Rung rung);

private:
  /// Packing is dear, and most plans are ruled out by what they keep alive.
  struct Charge {
    int64_t bytes = 0;
    bool isPacked = false;
    int64_t hostBytes = 0;
    /// By joining.
    double savedSeconds = 0;
  };

  Charge &getCharge(Rung rung);
  /// With the weights that are kept.
  int64_t getBudget(int depth) const;
  const std::optional<Plan> &getPlan(Rung rung);
  std::optional<Rung> findFitting(int64_t limit, bool joins);
  int findDeepest(Sliding sliding, double seconds);
  Planned build(Rung rung);

  Program program;
  Target target;
  Search search;
  bool keepsWeights, mayJoin;
  int64_t hostLimit, keptBytes = 0, top;
  std::map<Rung, std::optional<Plan>> plans;
  /// By estimated bytes and seconds, as neighbouring rungs often share a plan.
  std::map<std::tuple<int64_t, double, bool>, Charge> charges;
  /// The last that was within its ceiling, and so the likeliest to be chosen.
  std::optional<std::pair<Rung, Planned>> latest;
};

/// The buffers of a program that a plan has given.
Buffers layOutPlan(mlir::Block &body, const Target &target);

/// Packs a program, overlaps its transfers within `limit`, and writes what that
/// takes into `report`. Without transfers, its time stays as it is.
void measure(const MemoryEstimate &estimate, int64_t limit, int64_t hostLimit,
             Report &report);

} // namespace autochunk

#endif // AUTOCHUNK_TRANSFORMS_CHUNK_LADDER_H
