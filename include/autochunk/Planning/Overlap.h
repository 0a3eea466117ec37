//===- Overlap.h - Hiding the link behind the work ------------------------===//
//
// A plan waits for each transfer as soon as it has started it. Memory that the
// plan leaves free can then be spent in two ways: on starting uploads early, or
// on keeping weights so that they need none. Both are judged by playing the
// call through, with one queue for the steps and one for each direction.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_PLANNING_OVERLAP_H
#define AUTOCHUNK_PLANNING_OVERLAP_H

#include "autochunk/Planning/Transport.h"

#include <optional>

namespace autochunk {

/// An op outside any loop, or a whole loop.
struct Leg {
  /// Its work, or for a loop the transfers in it if they take longer.
  double seconds = 0;
  bool isLinkBound = false;
  int64_t liveBytes = 0;
  /// The transfers in it, which queue behind all that have started before.
  LinkUse inside = {};
};

/// A transfer that is in flight between legs.
struct Crossing {
  bool isUpload;
  int64_t bytes;
  double seconds;
  /// The legs before which it starts, and is waited for.
  size_t start, wait;
  /// The earliest start of an upload, or the latest wait of a download.
  size_t bound;
  /// The download whose result an upload reads.
  std::optional<size_t> source = {};
  /// The weight that it uploads, if that could be kept instead.
  std::optional<size_t> weight = {};
};

struct Itinerary {
  /// Offers to move the start of an upload, or the wait of a download, as far
  /// as the leg `wanted`. Returns how far there is memory for that.
  using Hold = llvm::function_ref<size_t(size_t crossing, size_t wanted)>;

  /// Starts each upload as early as it can be held, but in order; and waits for
  /// each download no sooner than it should be done.
  void overlap(Hold hold);
  /// The same where memory is a fluid, of which `capacity` bytes can be alive.
  void overlapWithin(int64_t capacity);
  /// Starts each upload as late as costs no time, but no later than in
  /// `latest`.
  void trim(const Itinerary &latest);

  struct Timing {
    /// How long the steps stand still for each crossing.
    std::vector<double> stalls;
    /// When the crossings before each leg start, and when the leg itself does.
    std::vector<double> offers = {}, begins = {};
    double seconds = 0;
  };
  Timing play() const;

  std::vector<Leg> legs;
  /// In the order in which they start.
  std::vector<Crossing> crossings;
};

struct Keeping {
  /// The numbers of the weights.
  std::vector<size_t> weights;
  double seconds;
};

/// At most `mostBytes` of weights to keep, of those with `weightBytes`, if they
/// and the early uploads share `spareBytes` beside an arena of `arenaBytes`. It
/// takes memory for a fluid, less a margin for the gaps that packing leaves.
Keeping chooseKept(const Itinerary &itinerary,
                   llvm::ArrayRef<int64_t> weightBytes, int64_t arenaBytes,
                   int64_t spareBytes, int64_t mostBytes);

} // namespace autochunk

#endif // AUTOCHUNK_PLANNING_OVERLAP_H
