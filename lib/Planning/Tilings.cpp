#include "Tilings.h"

#include "llvm/Support/MathExtras.h"

#include <cmath>
#include <limits>

using namespace autochunk;
using llvm::ArrayRef;
using llvm::SmallVector;

constexpr int64_t kTrips[] = {2,    3,    4,    5,    6,     8,     10,   12,
                              14,   16,   20,   24,   28,    32,    40,   48,
                              64,   80,   96,   128,  192,   256,   384,  512,
                              1024, 2048, 4096, 8192, 16384, 32768, 65536};
constexpr SweepCost kUnusable{std::numeric_limits<int64_t>::max(), 0};

Tilings::Tilings(Dataflow excerpt, std::vector<Axis> axes)
    : dataflow(std::move(excerpt)), axes(std::move(axes)) {
  // Planning looks at every iteration, so only huge tensors get very many.
  constexpr int64_t kBytesPerExtraTrip = 4 << 20;
  int64_t largest = 0;
  for (NodeId id = 0; id < dataflow.size(); ++id) {
    const Node &node = dataflow[id];
    if (node.isGiven) {
      if (!node.isResult)
        dying.push_back(id);
      continue;
    }
    sweep.members.push_back(id);
    if (node.isResult)
      sweep.targets.push_back({id});
    leastSeconds += node->wholeCost.seconds;
    largest = std::max(largest, node->getBytes());
  }
  mostTrips = std::clamp<int64_t>(largest / kBytesPerExtraTrip, 1600, 1 << 16);
  addLadders();
}

//===----------------------------------------------------------------------===//
// Ladders
//===----------------------------------------------------------------------===//

std::optional<Tilings::Direction>
Tilings::getDirection(const Axis &axis) const {
  const Axis &first = axes.front();
  double span = INFINITY;
  for (const SweepTarget &target : sweep.targets) {
    const Rule &rule = dataflow[target.node]->rule;
    int loop = axis.getLoop(target.node);
    // Partial results are of no use to the members that would read them.
    if (&axis != &first &&
        (loop == first.getLoop(target.node) ||
         (rule.reduces(loop) && llvm::any_of(sweep.members, [&](NodeId member) {
            return llvm::is_contained(dataflow[member].operands, target.node);
          }))))
      return std::nullopt;
    span = std::min(span, static_cast<double>(rule.loops[loop].extent) /
                              axis.getPitch(target.node).get());
  }
  return Direction{&axis, span, axis.getQuantum(dataflow, sweep.members)};
}

/// Round chunks suit vector accesses and the libraries' own tiles.
static double roundOff(double step, double quantum) {
  double quanta = std::ceil(step / quantum - 1e-9);
  double multiple = quanta >= 1024 ? 128 : quanta >= 64 ? 8 : 1;
  return std::ceil(quanta / multiple) * multiple * quantum;
}

/// The chunk for about `trips` even trips, or zero if there is none.
static double getStep(double span, double quantum, int64_t trips) {
  constexpr int64_t kMostIrregularTrips = 12;
  double step = span / static_cast<double>(trips);
  // Off the quantum, each iteration may need code of its own.
  if (quantum == 0 || step < quantum / 2)
    return trips <= kMostIrregularTrips ? step : quantum;
  return roundOff(step, quantum);
}

void Tilings::addLadder(ArrayRef<Direction> directions,
                        llvm::function_ref<Shape(int64_t)> getTrips) {
  Ladder ladder{SmallVector<Direction, 2>(directions)};
  for (int64_t count : kTrips) {
    Rung rung;
    double total = 1;
    for (auto [direction, trips] : llvm::zip(directions, getTrips(count))) {
      double step = getStep(direction.span, direction.quantum, trips);
      total *= step > 0 && step < direction.span
                   ? std::ceil(direction.span / step)
                   : INFINITY;
      rung.steps.push_back(step);
    }
    if (total <= static_cast<double>(mostTrips) &&
        (ladder.rungs.empty() ||
         rung.steps.back() < ladder.rungs.back().steps.back() ||
         rung.steps.front() < ladder.rungs.back().steps.front()))
      ladder.rungs.push_back(rung);
  }
  if (!ladder.rungs.empty())
    ladders.push_back(std::move(ladder));
}

void Tilings::addLadders() {
  // A short axis, such as a batch or the heads, is best split all the way.
  constexpr double kShortAxis = 32;
  ladders.push_back({{}, {Rung{}}});
  if (axes.empty())
    return;
  std::optional<Direction> inner = getDirection(axes.front());
  addLadder(*inner, [](int64_t trips) { return Shape{trips}; });
  for (const Axis &axis : llvm::drop_begin(axes)) {
    std::optional<Direction> outer = getDirection(axis);
    if (!outer)
      continue;
    double quanta = outer->span / outer->quantum;
    addLadder({*outer, *inner}, [&](int64_t trips) {
      return Shape{quanta <= kShortAxis ? std::llround(std::ceil(quanta))
                                        : trips,
                   trips};
    });
    if (quanta <= kShortAxis && quanta > 4)
      addLadder({*outer, *inner},
                [](int64_t trips) { return Shape{trips, trips}; });
  }
}

//===----------------------------------------------------------------------===//
// Rungs
//===----------------------------------------------------------------------===//

Sweep Tilings::tile(const Ladder &ladder, const Rung &rung) const {
  Sweep tiled = sweep;
  for (auto [direction, step] : llvm::zip(ladder.directions, rung.steps)) {
    int64_t &trips = tiled.trips.emplace_back(mostTrips);
    for (SweepTarget &target : tiled.targets) {
      int number = direction.axis->getLoop(target.node);
      Loop loop = dataflow[target.node]->rule.loops[number];
      double granules = step * direction.axis->getPitch(target.node).get() /
                        static_cast<double>(loop.granule);
      int64_t chunk = std::llround(std::ceil(granules - 1e-6)) * loop.granule;
      target.axes.push_back({number, std::max(chunk, loop.granule)});
      trips = std::min<int64_t>(
          trips, llvm::divideCeil(loop.extent, target.axes.back().chunk));
    }
  }
  return tiled;
}

void Tilings::chooseOverwrites(Sweep &tiled, const Tiles &tiles) const {
  SmallVector<NodeId, 2> free = dying;
  for (SweepTarget &target : tiled.targets) {
    const Node &node = dataflow[target.node];
    auto *found = llvm::find_if(free, [&](NodeId input) {
      if (dataflow[input]->getBytes() != node->getBytes() || node->isOnHost)
        return false;
      if (tiled.trips.empty())
        return tiled.members.back() == target.node &&
               llvm::is_contained(node.operands, input) &&
               canOverwrite(node, input);
      // A reduction may build on what it starts from, if nothing else reads it.
      if (tiles.isPartial(target) &&
          (node->partialWidth != node->width || !canOverwrite(node, input) ||
           llvm::any_of(tiled.members, [&](NodeId member) {
             return member != target.node &&
                    llvm::is_contained(dataflow[member].operands, input);
           })))
        return false;
      return dataflow[input]->elementId == node->elementId &&
             tiles.readsOnlyOwned(target, input);
    });
    if (found != free.end()) {
      target.overwrites = *found;
      free.erase(found);
    }
  }
}

int64_t Tilings::getSlidingBytes(const Sweep &tiled, const Tiles &tiles,
                                 Sliding sliding) const {
  int64_t most = 0;
  for (NodeId input : dying) {
    if (tiled.trips.empty() || dataflow[input]->getBytes() <= most ||
        llvm::any_of(tiled.targets, [&](const SweepTarget &target) {
          return target.overwrites == input;
        }))
      continue;
    for (const SweepTarget &target : tiled.targets)
      if (!target.overwrites && dataflow[target.node]->getBytes() > most)
        most = std::max(most, tiles.getSlidingBytes(target, input, sliding));
  }
  return most;
}

/// Each iteration whose halo meets a border has shapes, and so code, of its
/// own.
bool Tilings::isTooLongAProgram(const Ladder &ladder, const Rung &rung,
                                const Sweep &tiled, const Tiles &tiles) const {
  constexpr double kMostBodies = 49, kMostSteps = 3000, kFewBodies = 4;
  double bodies = 1;
  for (auto [direction, step, trips] :
       llvm::zip(ladder.directions, rung.steps, tiled.trips)) {
    double halo = 0;
    for (auto [position, member] : llvm::enumerate(tiled.members)) {
      if (!direction.axis->reaches(member))
        continue;
      int loop = direction.axis->getLoop(member);
      int64_t size = tiles.getLoops(position)[loop].size();
      if (size < dataflow[member]->rule.loops[loop].extent)
        halo = std::max(
            halo, static_cast<double>(size) /
                          (step * direction.axis->getPitch(member).get()) -
                      1);
    }
    bodies *= std::min(static_cast<double>(trips), 3 + std::floor(halo));
  }
  return bodies > kMostBodies ||
         (bodies > kFewBodies &&
          bodies * static_cast<double>(tiled.members.size()) > kMostSteps);
}

SweepCost Tilings::price(const Ladder &ladder, Rung &rung) const {
  if (rung.cost)
    return *rung.cost;
  Sweep tiled = tile(ladder, rung);
  Tiles middle(dataflow, tiled, tiled.getMiddle());
  if (llvm::is_contained(tiled.trips, 1) ||
      isTooLongAProgram(ladder, rung, tiled, middle))
    return rung.cost.emplace(kUnusable);
  chooseOverwrites(tiled, middle);
  for (Sliding sliding : {Sliding::ByHalo, Sliding::ByChunk})
    rung.slidingBytes[llvm::to_underlying(sliding)] =
        getSlidingBytes(tiled, middle, sliding);
  SweepCost cost = priceSweep(dataflow, tiled, middle);
  // Of two tilings that seem as fast, the one with fewer trips is.
  constexpr double kSecondsPerTrip = 1e-7;
  cost.seconds =
      std::max(cost.seconds, leastSeconds) +
      kSecondsPerTrip * static_cast<double>(llvm::product_of(tiled.trips) - 1);
  return rung.cost.emplace(cost);
}

std::optional<Tilings::Choice> Tilings::choose(Budget budget) {
  auto getCost = [&](const Ladder &ladder, Rung &rung) {
    SweepCost cost = price(ladder, rung);
    cost.bytes -= rung.slidingBytes[llvm::to_underlying(budget.sliding)];
    return cost;
  };
  std::optional<Choice> best;
  for (auto [number, ladder] : llvm::enumerate(ladders)) {
    // Most ladders are too slow from their first rung on.
    if (ladder.rungs.empty() ||
        price(ladder, ladder.rungs.front()).seconds >= budget.seconds)
      continue;
    while (!ladder.rungs.empty() &&
           price(ladder, ladder.rungs.back()).bytes == kUnusable.bytes)
      ladder.rungs.pop_back();
    if (ladder.rungs.empty() ||
        getCost(ladder, ladder.rungs.back()).bytes > budget.bytes)
      continue;
    double slowest = 0;
    for (auto [index, rung] : llvm::enumerate(ladder.rungs)) {
      SweepCost cost = getCost(ladder, rung);
      cost.seconds = slowest = std::max(slowest, cost.seconds);
      if (cost.seconds >= budget.seconds)
        break;
      if (cost.bytes <= budget.bytes) {
        best = {cost, static_cast<unsigned>(number),
                static_cast<unsigned>(index)};
        budget.seconds = cost.seconds;
        break;
      }
    }
    if (budget.seconds <= leastSeconds)
      break;
  }
  return best;
}

/// Tries smaller chunks, one direction at a time: a little smaller, to fill
/// whole waves of blocks, and much smaller, to stay in the cache.
SmallVector<double, 2> Tilings::settle(const Ladder &ladder, Rung best) const {
  constexpr double kShares[] = {0.97, 0.94, 0.91, 0.88, 0.85, 0.82, 0.79,
                                0.75, 0.7,  0.65, 0.6,  0.5,  0.4,  0.3,
                                0.22, 0.16, 0.12, 0.09, 0.06, 0.04};
  constexpr double kLeastGain = 1.02, kHopeless = 1.5;
  if (llvm::all_of(sweep.members, [&](NodeId member) {
        const StepCost &whole = dataflow[member]->wholeCost;
        return whole.waveSeconds == 0 && whole.cacheSeconds == 0;
      }))
    return best.steps;
  int64_t bytes = best.cost->bytes;
  auto getSeconds = [&](Rung &rung) -> double {
    Sweep tiled = tile(ladder, rung);
    if (llvm::product_of(tiled.trips) > mostTrips ||
        price(ladder, rung).bytes > bytes)
      return INFINITY;
    chooseOverwrites(tiled, Tiles(dataflow, tiled, tiled.getMiddle()));
    return rung.cost->seconds + getCorrection(dataflow, tiled);
  };
  double least = getSeconds(best) / kLeastGain;
  for (auto [number, direction] : llvm::enumerate(ladder.directions)) {
    Rung rung{best.steps};
    for (double first = best.steps[number]; double share : kShares) {
      double step = roundOff(share * first, direction.quantum);
      if (direction.quantum == 0 || step >= rung.steps[number])
        continue;
      rung = {rung.steps};
      rung.steps[number] = step;
      double seconds = getSeconds(rung);
      if (seconds < least)
        std::tie(least, best) = std::tie(seconds, rung);
      if (seconds > kHopeless * least)
        break;
    }
  }
  return best.steps;
}

Sweep Tilings::build(const Choice &choice) {
  Ladder &ladder = ladders[choice.ladder];
  Rung &rung = ladder.rungs[choice.rung];
  if (rung.settled.size() != rung.steps.size())
    rung.settled = settle(ladder, rung);
  Sweep tiled = tile(ladder, {rung.settled});
  tiled.slidingBytes = rung.cost->bytes - choice.cost.bytes;
  if (!tiled.trips.empty())
    chooseOverwrites(tiled, Tiles(dataflow, tiled, tiled.getMiddle()));
  return tiled;
}
