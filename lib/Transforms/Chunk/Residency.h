//===- Residency.h - Sharing a limit between activations and weights ------===//
//
// Weights on the host can all be kept on the device, beside a plan for what is
// left of the limit. Or they stream, and then a plan that needs less leaves
// room to keep some, and to send the others early. Each way has a ladder. A few
// rungs of the second are played through, and the fastest of all wins.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_TRANSFORMS_CHUNK_RESIDENCY_H
#define AUTOCHUNK_TRANSFORMS_CHUNK_RESIDENCY_H

#include "Ladder.h"

namespace autochunk {

class Residency {
public:
  Residency(mlir::Block &body, const Target &target, int64_t hostLimit);

  /// With every weight kept, and no loops.
  int64_t getUnchunkedBytes() { return resident.getNeed(resident.getTop()); }
  double getUnchunkedSeconds() { return resident.getTopSeconds(); }
  /// With no loops, and no weight kept.
  double getStreamedSeconds() { return getLeanest().getSeconds({}); }
  /// The least limit that has a plan.
  int64_t getMinimum();

  /// It has loops only where their chunks gain by staying in the cache.
  Planned planUnlimited();
  std::optional<Planned> plan(int64_t limit);
  /// The plan that needs the least, of those within `slowdown` of one that is
  /// unchunked and keeps no weights.
  Planned planSmallest(double slowdown);

  struct Shortfall {
    int64_t minimum;
    std::string peak;
    /// A limit for the host with which the device's would do.
    std::optional<int64_t> hostBytes;
  };
  /// For a `limit` that has no plan.
  Shortfall explainShortfall(int64_t limit, bool mayRaiseHostLimit);

  /// `plan` is asked for each of the other limits.
  Survey survey(const Planned &chosen,
                llvm::function_ref<std::optional<Planned>(int64_t)> plan);

private:
  Ladder &getLeanest() { return streaming ? *streaming : resident; }
  Planned finish(Planned planned, int64_t limit);
  Planned takeResident(Ladder::Rung rung, int64_t limit);
  Planned keepSome(Ladder::Rung rung, int64_t limit);
  std::optional<Planned> planStreaming(int64_t limit);
  std::optional<int64_t> findHostBytes(int64_t limit);
  Timeline getTimeline(const Planned &planned) const;

  Target target;
  int64_t hostLimit;
  Ladder resident;
  /// Null if no weight could be kept.
  std::optional<Ladder> streaming;
};

} // namespace autochunk

#endif // AUTOCHUNK_TRANSFORMS_CHUNK_RESIDENCY_H
