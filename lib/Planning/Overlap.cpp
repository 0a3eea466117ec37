#include "autochunk/Planning/Overlap.h"

#include "llvm/ADT/Sequence.h"

#include <cmath>

using namespace autochunk;
using llvm::ArrayRef;

void Itinerary::overlap(Hold hold) {
  constexpr double kDownloadMargin = 1.25;
  std::vector<double> clock = {0};
  for (const Leg &leg : legs)
    clock.push_back(clock.back() + leg.seconds);
  for (const Crossing &upload : crossings)
    if (upload.source) {
      size_t &latestWait = crossings[*upload.source].bound;
      latestWait = std::min(latestWait, upload.start);
    }
  size_t lastStart = 0;
  double downloadsEnd = 0;
  for (auto [number, crossing] : llvm::enumerate(crossings)) {
    if (crossing.isUpload) {
      size_t wanted =
          std::max({crossing.bound, lastStart,
                    crossing.source ? crossings[*crossing.source].wait : 0});
      if (wanted < crossing.start)
        crossing.start = hold(number, wanted);
      lastStart = crossing.start;
      continue;
    }
    downloadsEnd = std::max(downloadsEnd, clock[crossing.start]) +
                   kDownloadMargin * crossing.seconds;
    size_t done = llvm::lower_bound(clock, downloadsEnd) - clock.begin();
    if (size_t wanted = std::min(crossing.bound, done); wanted > crossing.wait)
      crossing.wait = hold(number, wanted);
  }
}

void Itinerary::overlapWithin(int64_t capacity) {
  overlap([&](size_t number, size_t wanted) {
    const Crossing &crossing = crossings[number];
    auto take = [&](size_t leg) {
      int64_t &live = legs[leg].liveBytes;
      bool fits = live + crossing.bytes <= capacity;
      live += fits ? crossing.bytes : 0;
      return fits;
    };
    size_t reached = crossing.isUpload ? crossing.start : crossing.wait;
    if (crossing.bytes == 0)
      return wanted;
    while (reached > wanted && take(reached - 1))
      --reached;
    while (reached < wanted && take(reached))
      ++reached;
    return reached;
  });
}

void Itinerary::trim(const Itinerary &latest) {
  constexpr double kMargin = 1.05;
  Timing timing = play();
  double next = INFINITY;
  size_t nextStart = legs.size();
  for (auto [crossing, late] :
       llvm::zip(llvm::reverse(crossings), llvm::reverse(latest.crossings))) {
    if (!crossing.isUpload)
      continue;
    next = std::min(next, timing.begins[crossing.wait]) -
           kMargin * crossing.seconds;
    size_t inTime =
        llvm::upper_bound(timing.offers, next) - timing.offers.begin();
    nextStart = crossing.start = std::max(
        crossing.start,
        std::min({std::max<size_t>(inTime, 1) - 1, late.start, nextStart}));
  }
}

Itinerary::Timing Itinerary::play() const {
  // What happens before one leg does so in this order.
  enum Event : uint8_t { EndDownload, Start, EndUpload };
  std::vector<std::tuple<size_t, Event, size_t>> events;
  for (auto [number, crossing] : llvm::enumerate(crossings)) {
    events.emplace_back(crossing.start, Start, number);
    events.emplace_back(crossing.wait,
                        crossing.isUpload ? EndUpload : EndDownload, number);
  }
  llvm::sort(events);

  Timing timing{std::vector<double>(crossings.size())};
  double &now = timing.seconds, uploadsEnd = 0, downloadsEnd = 0;
  std::vector<double> ends(crossings.size());
  auto event = events.begin();
  for (auto [position, leg] : llvm::enumerate(legs)) {
    timing.offers.push_back(now);
    for (; event != events.end() && std::get<0>(*event) == position; ++event) {
      auto [_, kind, number] = *event;
      double &queue = crossings[number].isUpload ? uploadsEnd : downloadsEnd;
      if (kind == Start)
        ends[number] = queue = std::max(queue, now) + crossings[number].seconds;
      else
        now += timing.stalls[number] = std::max(ends[number] - now, 0.0);
    }
    timing.begins.push_back(now);
    now = std::max(
        {now + leg.seconds,
         leg.inside.uploadBytes > 0 ? uploadsEnd + leg.inside.uploadSeconds : 0,
         leg.inside.downloadBytes > 0
             ? downloadsEnd + leg.inside.downloadSeconds
             : 0});
  }
  return timing;
}

//===----------------------------------------------------------------------===//
// Keeping weights
//===----------------------------------------------------------------------===//

namespace {
class Keeper {
public:
  Keeper(const Itinerary &itinerary, ArrayRef<int64_t> weightBytes);

  /// Keeps at most `bytes`, with room for `capacity` bytes alive beside them.
  Keeping choose(int64_t bytes, int64_t capacity);
  int64_t getDearBytes() const { return dearBytes; }

private:
  void offer(size_t weight);
  Itinerary::Timing play(int64_t capacity) const;
  void spread(ArrayRef<double> stalls);

  const Itinerary &itinerary;
  ArrayRef<int64_t> weightBytes;
  /// The time of each weight's uploads.
  std::vector<double> seconds;
  /// Those that take far more of it than others of their size, the worst first:
  /// tiny ones, and those that are sent often.
  std::vector<size_t> dear;
  int64_t dearBytes = 0;

  std::vector<bool> isKept;
  int64_t left = 0;
};
} // namespace

Keeper::Keeper(const Itinerary &itinerary, ArrayRef<int64_t> weightBytes)
    : itinerary(itinerary), weightBytes(weightBytes),
      seconds(weightBytes.size()) {
  constexpr double kDear = 1.5;
  for (const Crossing &crossing : itinerary.crossings)
    if (crossing.weight)
      seconds[*crossing.weight] += crossing.seconds;
  double usual =
      llvm::sum_of(seconds) / static_cast<double>(llvm::sum_of(weightBytes));
  auto getPrice = [&](size_t weight) {
    return seconds[weight] / static_cast<double>(weightBytes[weight]);
  };
  for (size_t weight : llvm::seq(weightBytes.size()))
    if (getPrice(weight) > kDear * usual)
      dearBytes += weightBytes[dear.emplace_back(weight)];
  std::ranges::stable_sort(dear, std::greater(), getPrice);
}

void Keeper::offer(size_t weight) {
  if (isKept[weight] || weightBytes[weight] > left)
    return;
  isKept[weight] = true;
  left -= weightBytes[weight];
}

Itinerary::Timing Keeper::play(int64_t capacity) const {
  Itinerary trial = itinerary;
  for (Crossing &crossing : trial.crossings)
    if (crossing.weight && isKept[*crossing.weight])
      crossing.seconds = 0, crossing.bytes = 0;
  trial.overlapWithin(capacity);
  return trial.play();
}

/// The link must not idle, so what is kept is spread evenly: first over the
/// time that the steps wait, and then over the rest. As in dithering, each
/// weight adds its share to a debt, and is kept if that comes to half of it.
void Keeper::spread(ArrayRef<double> stalls) {
  std::vector<double> late(weightBytes.size());
  for (auto [crossing, stall] : llvm::zip(itinerary.crossings, stalls))
    if (std::optional<size_t> weight = crossing.weight;
        weight && !isKept[*weight])
      late[*weight] +=
          stall / seconds[*weight] * static_cast<double>(weightBytes[*weight]);
  double allLate = llvm::sum_of(late), all = 0;
  for (auto [weight, bytes] : llvm::enumerate(weightBytes))
    all += isKept[weight] ? 0 : static_cast<double>(bytes);
  auto room = static_cast<double>(left);
  double shareOfLate = allLate > room ? room / allLate : 1;
  double shareOfRest =
      room > allLate && all > allLate ? (room - allLate) / (all - allLate) : 0;

  double debt = 0;
  for (size_t weight : llvm::seq(weightBytes.size())) {
    if (isKept[weight])
      continue;
    auto bytes = static_cast<double>(weightBytes[weight]);
    debt += shareOfLate * late[weight] + shareOfRest * (bytes - late[weight]);
    if (debt >= bytes / 2)
      offer(weight);
    debt -= isKept[weight] ? bytes : 0;
  }
}

Keeping Keeper::choose(int64_t bytes, int64_t capacity) {
  isKept.assign(weightBytes.size(), false);
  left = bytes;
  for (size_t weight : dear)
    offer(weight);
  spread(play(capacity).stalls);
  for (size_t weight : llvm::seq(weightBytes.size()))
    offer(weight);

  Keeping keeping{{}, play(capacity).seconds};
  for (size_t weight : llvm::seq(weightBytes.size()))
    if (isKept[weight])
      keeping.weights.push_back(weight);
  return keeping;
}

Keeping autochunk::chooseKept(const Itinerary &itinerary,
                              ArrayRef<int64_t> weightBytes, int64_t arenaBytes,
                              int64_t spareBytes, int64_t mostBytes) {
  // Of two choices that seem about as fast, the one with more room for early
  // uploads is: it loses less to packing.
  constexpr double kUsableShare = 0.75, kLeastGain = 1.002;
  Keeper keeper(itinerary, weightBytes);
  int64_t least = std::min({keeper.getDearBytes(), spareBytes / 8, mostBytes});
  Keeping best{{}, INFINITY};
  for (int64_t sixtyFourths : {0, 16, 32, 48, 56, 60, 62, 64}) {
    int64_t kept = std::clamp(spareBytes / 64 * sixtyFourths, least, mostBytes);
    Keeping keeping = keeper.choose(
        kept, arenaBytes + std::llround(kUsableShare * static_cast<double>(
                                                           spareBytes - kept)));
    if (keeping.seconds * kLeastGain < best.seconds)
      best = std::move(keeping);
  }
  return best;
}
