//===- Allocation.cpp - Packing a program, and overlapping its transfers --===//

#include "autochunk/Analysis/Memory.h"

#include "mlir/Dialect/SCF/IR/SCF.h"

#include <numeric>

using namespace mlir;
using namespace autochunk;
using namespace autochunk::graph;

constexpr StringLiteral kArenaAttr = "graph.arena";
constexpr StringLiteral kHostMemoryAttr = "graph.host_memory";
constexpr StringLiteral kPlaceAttr = "graph.place";
constexpr StringLiteral kWorkspaceAttr = "graph.workspace";

Allocation::Allocation(const MemoryEstimate &estimate)
    : estimate(estimate), blocks(estimate.blocks),
      packing(pack(blocks, estimate.outputs, estimate.target.getAlignment(),
                   estimate.slides)),
      hostPacking(
          pack(estimate.hostBlocks, {}, estimate.target.getAlignment())),
      slides(blocks.size()) {
  for (const Slide &slide : estimate.slides)
    slides[slide.result] = slides[slide.input] = true;
}

/// The block of the device's end of a crossing, if it is free to live longer.
std::optional<size_t> Allocation::findBlock(size_t crossing) const {
  Operation *start = traffic->starts[crossing];
  Value held = traffic->itinerary.crossings[crossing].isUpload
                   ? start->getResult(0)
                   : start->getOperand(0);
  auto found =
      estimate.blockOfBuffer.find(estimate.buffers.getView(held).buffer);
  if (found == estimate.blockOfBuffer.end() || slides[found->second])
    return std::nullopt;
  return found->second;
}

/// The life of a block, if its crossing starts or ends before `leg`.
Lifetime Allocation::stretch(Lifetime life, size_t leg) const {
  int position = estimate.buffers.getPosition(traffic->ops[leg]);
  return {life.bytes, std::min(life.first, position),
          std::max(life.last, position - 1)};
}

/// Overlaps the crossings further, in the gaps that the packing has left.
void Allocation::fillGaps(Arrangement &arrangement, int64_t capacity) const {
  Itinerary &itinerary = arrangement.itinerary;
  itinerary.overlap([&](size_t number, size_t wanted) {
    const Crossing &crossing = itinerary.crossings[number];
    size_t present = crossing.isUpload ? crossing.start : crossing.wait;
    auto getLeg = [&](size_t distance) {
      return crossing.isUpload ? present - distance : present + distance;
    };
    size_t block = *findBlock(number);
    auto getLife = [&, own = arrangement.blocks[block]](size_t distance) {
      return stretch(own, getLeg(distance));
    };
    size_t most = crossing.isUpload ? present - wanted : wanted - present;
    return getLeg(prolong(arrangement.blocks, arrangement.packing, block,
                          most + 1, getLife, capacity,
                          estimate.target.getAlignment()));
  });
}

/// Packs the blocks afresh, with the lives that hide the most of the link while
/// at most `liveBytes` are alive.
Allocation::Arrangement Allocation::packOverlapped(int64_t liveBytes) const {
  Arrangement arrangement{estimate.blocks, {}, traffic->itinerary};
  auto &[lives, places, itinerary] = arrangement;
  itinerary.overlapWithin(liveBytes);
  itinerary.trim(traffic->itinerary);
  for (auto [number, crossing] : llvm::enumerate(itinerary.crossings))
    if (std::optional<size_t> block = findBlock(number))
      lives[*block] = stretch(lives[*block], crossing.isUpload ? crossing.start
                                                               : crossing.wait);
  places = pack(lives, estimate.outputs, estimate.target.getAlignment(),
                estimate.slides);
  return arrangement;
}

/// Gaps that were left by chance are often of the wrong size. So the blocks are
/// also packed with their longer lives, in as much memory as is found to work.
void Allocation::overlap(int64_t limit) {
  constexpr int kMostPackings = 5;
  if (!estimate.buffers.hasTransfers())
    return;
  int64_t capacity =
      *llvm::partition_point(
          llvm::seq(packing.arenaBytes + 1,
                    std::max(limit, packing.arenaBytes) + 1),
          [&](int64_t bytes) { return estimate.charge(bytes) <= limit; }) -
      1;
  traffic.emplace(estimate.getTraffic());
  for (auto [number, crossing] : llvm::enumerate(traffic->itinerary.crossings))
    if (!findBlock(number))
      crossing.bound = crossing.isUpload ? crossing.start : crossing.wait;

  Arrangement best{blocks, packing, traffic->itinerary};
  fillGaps(best, capacity);
  int64_t fits = capacity / 2, tooMuch = capacity + estimate.getOutputBytes();
  for (int round = 0; round < kMostPackings; ++round) {
    int64_t liveBytes = round == 0 ? tooMuch : std::midpoint(fits, tooMuch);
    Arrangement next = packOverlapped(liveBytes);
    if (next.packing.arenaBytes > capacity) {
      tooMuch = liveBytes;
      continue;
    }
    fits = liveBytes;
    fillGaps(next, capacity);
    if (next.itinerary.play().seconds < best.itinerary.play().seconds)
      best = std::move(next);
    if (fits == tooMuch)
      break;
  }
  blocks = std::move(best.blocks);
  packing = std::move(best.packing);
  traffic->itinerary = std::move(best.itinerary);
}

HostMemory Allocation::getHostMemory(int64_t hostLimit) const {
  constexpr int64_t kLeastStaging = 1 << 20, kMostStaging = 64 << 20;
  int64_t callers = 0;
  for (const Buffer &buffer : estimate.buffers.getBuffers())
    if (buffer.isOnHost && !buffer.isSpill())
      callers += bytesOf(buffer.origin);
  int64_t staging = std::min({kMostStaging, hostLimit - hostPacking.arenaBytes,
                              std::max(callers, kLeastStaging)});
  return {hostPacking.arenaBytes,
          callers == 0 || staging < kLeastStaging ? 0 : staging};
}

std::vector<int64_t> Allocation::getLiveBytesByPosition() const {
  std::vector<Lifetime> everything = blocks;
  llvm::append_range(everything, estimate.outputs);
  everything.push_back(
      {estimate.keptBytes, 0, estimate.buffers.getEndPosition()});
  std::vector<int64_t> bytes = autochunk::getLiveBytes(everything);
  for (const Slide &slide : estimate.slides) {
    const Lifetime &result = estimate.blocks[slide.result];
    const Lifetime &input = estimate.blocks[slide.input];
    Place lower = packing.places[slide.result],
          upper = packing.places[slide.input];
    int64_t shared =
        std::min(lower.offset + result.bytes, upper.offset + input.bytes) -
        std::max(lower.offset, upper.offset);
    if (lower.space == upper.space && shared > 0)
      for (int position = result.first; position <= input.last; ++position)
        bytes[position] -= shared;
  }
  return bytes;
}

int64_t Allocation::getLiveBytes() const {
  return *llvm::max_element(getLiveBytesByPosition());
}

Timeline Allocation::getTimeline() const {
  const Buffers &buffers = estimate.buffers;
  std::vector<int64_t> live = getLiveBytesByPosition();
  std::vector<int64_t> spilled = autochunk::getLiveBytes(estimate.hostBlocks);
  spilled.resize(live.size());
  Traffic now(buffers, estimate.target, live);
  if (traffic)
    now.itinerary.crossings = traffic->itinerary.crossings;
  std::vector<double> stalls(now.ops.size());
  for (auto [crossing, stall] :
       llvm::zip(now.itinerary.crossings, now.itinerary.play().stalls))
    stalls[crossing.wait] += stall;

  using enum Timeline::Kind;
  Timeline timeline;
  Operation *previous = nullptr;
  for (auto [op, leg, stall] : llvm::zip(now.ops, now.itinerary.legs, stalls)) {
    auto begin = [&](Timeline::Kind kind, double seconds) {
      timeline.spans.push_back({kind, seconds, leg.liveBytes,
                                spilled[buffers.getPosition(op)],
                                getModulePath(op->getLoc()).str()});
    };
    if (stall > 0)
      begin(Stall, stall);
    if (leg.seconds == 0)
      continue;
    bool isLoop = isa<scf::ForOp>(op);
    // The loops of one region share their location.
    if (!isLoop || !previous || previous->getLoc() != op->getLoc())
      begin(leg.isLinkBound ? Stall : isLoop ? Loop : Step, 0);
    previous = isLoop ? op : nullptr;
    Timeline::Span &span = timeline.spans.back();
    span.seconds += leg.seconds;
    span.bytes = std::max(span.bytes, leg.liveBytes);
  }
  if (timeline.spans.empty())
    return timeline;

  auto getBytes = [&](Operation *step) {
    return live[buffers.getPosition(step)];
  };
  for (Value value :
       estimate.getAlive(std::ranges::max(buffers.getSteps(), {}, getBytes))) {
    std::string type;
    llvm::raw_string_ostream(type) << value.getType();
    timeline.peak.push_back({bytesOf(value), type,
                             getModulePath(value.getLoc()).str(),
                             getSourceLine(value.getLoc())});
  }
  return timeline;
}

int64_t Allocation::getChargedBytes() const {
  return estimate.charge(packing.arenaBytes);
}

void Allocation::annotate(ModuleOp module, int64_t hostLimit) const {
  Builder builder(module.getContext());
  module->setAttr(kArenaAttr, builder.getI64IntegerAttr(packing.arenaBytes));
  if (auto [arena, staging] = getHostMemory(hostLimit); arena + staging > 0)
    module->setAttr(kHostMemoryAttr,
                    builder.getDenseI64ArrayAttr({arena, staging}));
  else
    module->removeAttr(kHostMemoryAttr);
  auto place = [&](unsigned buffer, Place where) {
    estimate.buffers.getBuffers()[buffer].origin.getDefiningOp()->setAttr(
        kPlaceAttr, builder.getDenseI64ArrayAttr({where.space, where.offset}));
  };
  for (auto [buffer, block] : estimate.blockOfBuffer)
    place(buffer, packing.places[block]);
  for (auto [buffer, block] : estimate.hostBlockOfBuffer)
    place(buffer, {Place::kHostArena, hostPacking.places[block].offset});
  for (auto [buffer, output] : estimate.outputOfBuffer)
    place(buffer, {output, 0});
  for (Operation *step : estimate.buffers.getSteps())
    step->removeAttr(kWorkspaceAttr);
  for (auto [step, block] : estimate.blockOfWorkspace) {
    Place where = packing.places[block];
    step->setAttr(kWorkspaceAttr,
                  builder.getDenseI64ArrayAttr({where.space, where.offset,
                                                estimate.blocks[block].bytes}));
  }
  if (traffic)
    traffic->reorder();
}

std::optional<int64_t> autochunk::getArenaBytes(ModuleOp module) {
  if (auto bytes = module->getAttrOfType<IntegerAttr>(kArenaAttr))
    return bytes.getValue().trySExtValue();
  return std::nullopt;
}

HostMemory autochunk::getHostMemory(ModuleOp module) {
  auto numbers = module->getAttrOfType<DenseI64ArrayAttr>(kHostMemoryAttr);
  if (!numbers || numbers.size() != 2)
    return {};
  return {numbers[0], numbers[1]};
}

std::optional<Place> autochunk::getPlace(const Buffer &buffer) {
  auto numbers =
      buffer.origin.getDefiningOp()->getAttrOfType<DenseI64ArrayAttr>(
          kPlaceAttr);
  if (!numbers || numbers.size() != 2)
    return std::nullopt;
  return Place{numbers[0], numbers[1]};
}

WorkspacePlace autochunk::getWorkspace(Operation *step) {
  auto numbers = step->getAttrOfType<DenseI64ArrayAttr>(kWorkspaceAttr);
  if (!numbers || numbers.size() != 3)
    return {};
  return {{numbers[0], numbers[1]}, numbers[2]};
}
