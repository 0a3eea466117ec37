#include "Checkpoints.h"

#include <cmath>
#include <limits>

using namespace autochunk;
using llvm::ArrayRef;

constexpr size_t kMostFineStages = 96, kMostCoarseStages = 32;
constexpr int64_t kSlots = 2048;

Checkpoints::Checkpoints(Dataflow steps) : joint(std::move(steps)) {
  chains.emplace_back(joint, kMostFineStages,
                      std::numeric_limits<int64_t>::max());
}

Dataflow Checkpoints::keepEverything() const {
  return chains.front().apply(chains.front().keepEverything());
}

/// Nothing if the program would grow too long to compile.
std::optional<Checkpoints::Option>
Checkpoints::measure(const Chain &chain, ChainSchedule schedule, bool mayChunk,
                     bool keepsDearest) const {
  constexpr NodeId kMostGrowth = 4;
  Dataflow dataflow = chain.apply(schedule, keepsDearest);
  if (dataflow.size() > kMostGrowth * joint.size())
    return std::nullopt;
  return Option{&chain, std::move(schedule), dataflow.getSeconds(),
                mayChunk ? dataflow.getBytesAtCuts()[dataflow.getTurn()]
                         : *llvm::max_element(dataflow.getBytesAtSteps()),
                keepsDearest};
}

/// Adds it again with the dearest tensors kept, if that saves much.
bool Checkpoints::addChunkedOption(const Chain &chain,
                                   const ChainSchedule &schedule) {
  constexpr double kLeastGain = 1.02;
  std::optional<Option> option = measure(chain, schedule, /*mayChunk=*/true);
  if (!option)
    return false;
  options.push_back(*option);
  if (auto keeping =
          measure(chain, schedule, /*mayChunk=*/true, /*keepsDearest=*/true);
      keeping && kLeastGain * keeping->seconds < option->seconds)
    options.push_back(std::move(*keeping));
  return true;
}

/// Returns the least memory in which the step runs without chunking.
int64_t Checkpoints::addWholeOptions() {
  const Chain &chain = chains.front();
  std::vector<ChainStage> stages = chain.measure();
  int64_t tapes = 0, most = 0;
  for (const ChainStage &stage : stages) {
    most = std::max(most, tapes + stage.roundTripPeak);
    tapes += stage.tapeBytes;
  }
  // Each tape may round up by a slot.
  int64_t slots = kSlots + std::ssize(stages);
  Rotor rotor(stages, most / kSlots + 1, slots);

  std::vector<Option> found;
  if (auto option = measure(chain, chain.keepEverything(), /*mayChunk=*/false))
    found.push_back(std::move(*option));
  for (; slots >= 0 && std::isfinite(rotor.getSeconds(slots)); --slots)
    if (slots == 0 || rotor.getSeconds(slots - 1) > rotor.getSeconds(slots))
      if (auto option =
              measure(chain, rotor.getSchedule(slots), /*mayChunk=*/false))
        found.push_back(std::move(*option));
  std::ranges::stable_sort(found, {}, &Option::seconds);
  for (Option &option : found)
    if (options.empty() || option.leastBytes < options.back().leastBytes)
      options.push_back(std::move(option));

  int64_t leastBytes = options.back().leastBytes;
  for (const ChainSchedule &schedule :
       {chain.keepEverything(), options.back().schedule})
    addChunkedOption(chain, schedule);
  return leastBytes;
}

/// Adds the schedule that needs the least, and those for twice as much and so
/// on.
void Checkpoints::addChunkedOptions(const Chain &chain, int64_t mostBytes) {
  constexpr int kMostOptions = 3;
  std::vector<ChainStage> stages = chain.measure();
  ChainStage before;
  for (ChainStage &stage : stages) {
    stage.droppingPeak = std::min(stage.droppingPeak, stage.outputBytes);
    stage.roundTripPeak = std::min(stage.roundTripPeak,
                                   stage.gradientBytes + before.gradientBytes);
    before = stage;
  }
  Rotor rotor(stages, mostBytes / kSlots + 1, kSlots);
  float seconds = INFINITY;
  for (int64_t slots = 1, added = 0; slots <= kSlots && added < kMostOptions;
       ++slots) {
    if (rotor.getSeconds(slots) >= seconds)
      continue;
    seconds = rotor.getSeconds(slots);
    if (addChunkedOption(chain, rotor.getSchedule(slots))) {
      slots *= 2;
      ++added;
    }
  }
}

ArrayRef<Checkpoints::Option> Checkpoints::getOptions() {
  if (!options.empty())
    return options;
  int64_t leastWholeBytes = addWholeOptions();
  // Each chain lacks the widest cuts of the one before, down to none at all.
  constexpr int64_t kNarrowing = 3;
  constexpr size_t kMostChains = 5;
  // A step that is nearly all one tensor, such as the logits, has no cuts.
  if (chains.back().size() == 2)
    addChunkedOptions(chains.back(), leastWholeBytes);
  while (chains.back().size() > 2) {
    int64_t widest = 0;
    for (const ChainStage &stage : chains.back().measure())
      widest = std::max(widest, stage.outputBytes);
    bool isLast = chains.size() + 1 == kMostChains;
    addChunkedOptions(chains.emplace_back(joint, isLast ? 1 : kMostCoarseStages,
                                          widest / kNarrowing),
                      leastWholeBytes);
  }
  std::ranges::stable_sort(options, {}, &Option::seconds);
  return options;
}
