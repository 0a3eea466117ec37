#include "autochunk/Planning/Rotor.h"

#include "llvm/Support/MathExtras.h"

#include <algorithm>
#include <cmath>

using namespace autochunk;
using llvm::ArrayRef;

Rotor::Rotor(ArrayRef<ChainStage> chain, int64_t bytesPerSlot,
             int64_t mostSlots)
    : stages(chain), mostSlots(mostSlots), table(chain.size() * chain.size()) {
  for (ChainStage &stage : stages)
    for (int64_t *bytes :
         {&stage.outputBytes, &stage.tapeBytes, &stage.gradientBytes,
          &stage.droppingPeak, &stage.keepingPeak, &stage.backwardPeak,
          &stage.roundTripPeak})
      *bytes = llvm::divideCeilSigned(*bytes, bytesPerSlot);
  for (unsigned last = 0; last < stages.size(); ++last)
    for (unsigned first = last + 1; first-- > 0;)
      solve(first, last);
}

std::vector<Rotor::Opening> Rotor::getOpenings(unsigned first,
                                               unsigned last) const {
  const ChainStage &head = stages[first];
  int64_t gradient = stages[last].gradientBytes;
  std::vector<Opening> openings = {
      {first + 1, /*keeps=*/true, static_cast<float>(head.seconds),
       std::max(
           {gradient + head.keepingPeak, head.backwardPeak, head.tapeBytes}),
       head.tapeBytes}};

  double seconds = 0;
  int64_t peak = 0, input = 0;
  for (unsigned next = first + 1; next <= last; ++next) {
    const ChainStage &stage = stages[next - 1];
    seconds += stage.seconds;
    peak = std::max(
        {peak, gradient + input + stage.droppingPeak, stage.outputBytes});
    input = stage.outputBytes;
    openings.push_back(
        {next, /*keeps=*/false, static_cast<float>(seconds), peak, input});
  }
  return openings;
}

void Rotor::solve(unsigned first, unsigned last) {
  std::vector<float> &best = table[first * stages.size() + last];
  best.assign(mostSlots + 1, INFINITY);
  if (first == last) {
    for (int64_t slots = stages[first].roundTripPeak; slots <= mostSlots;
         ++slots)
      best[slots] = static_cast<float>(stages[first].seconds);
    return;
  }
  const std::vector<float> nothing(best.size(), 0);
  for (const Opening &opening : getOpenings(first, last)) {
    ArrayRef<float> ahead = getRow(opening.next, last);
    ArrayRef<float> behind =
        opening.keeps ? ArrayRef(nothing) : getRow(first, opening.next - 1);
    for (int64_t slots = opening.peak; slots <= mostSlots; ++slots)
      best[slots] = std::min(best[slots], opening.seconds +
                                              ahead[slots - opening.stored] +
                                              behind[slots]);
  }
}

void Rotor::trace(unsigned first, unsigned last, int64_t slots,
                  ChainSchedule &schedule) const {
  using enum ChainAction::Kind;
  if (first == last) {
    schedule.insert(schedule.end(), {{Keep, first}, {Backward, first}});
    return;
  }
  auto getSeconds = [&](const Opening &opening) -> float {
    if (opening.peak > slots)
      return INFINITY;
    return opening.seconds +
           getRow(opening.next, last)[slots - opening.stored] +
           (opening.keeps ? 0 : getRow(first, opening.next - 1)[slots]);
  };
  Opening best = std::ranges::min(getOpenings(first, last), {}, getSeconds);

  schedule.push_back({best.keeps ? Keep : Checkpoint, first});
  for (unsigned stage = first + 1; stage < best.next; ++stage)
    schedule.push_back({Advance, stage});
  trace(best.next, last, slots - best.stored, schedule);
  if (best.keeps)
    schedule.push_back({Backward, first});
  else
    trace(first, best.next - 1, slots, schedule);
}

ChainSchedule Rotor::getSchedule(int64_t slots) const {
  ChainSchedule schedule;
  trace(0, stages.size() - 1, slots, schedule);
  return schedule;
}
