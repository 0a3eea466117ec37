//===- Allocation.cpp - Packing a program, and overlapping its transfers --===//

#include "autochunk/Analysis/Memory.h"

#include "mlir/Dialect/SCF/IR/SCF.h"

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

/// Prolongs the life of the device's end of a crossing.
size_t Allocation::hold(size_t number, size_t wanted, int64_t capacity) {
  const Buffers &buffers = estimate.buffers;
  const Crossing &crossing = traffic->itinerary.crossings[number];
  Operation *start = traffic->starts[number];
  Value held = crossing.isUpload ? start->getResult(0) : start->getOperand(0);
  size_t present = crossing.isUpload ? crossing.start : crossing.wait;
  auto found = estimate.blockOfBuffer.find(buffers.getView(held).buffer);
  if (found == estimate.blockOfBuffer.end() || slides[found->second])
    return present;

  auto getLeg = [&](size_t distance) {
    return crossing.isUpload ? present - distance : present + distance;
  };
  auto getLife = [&, own = blocks[found->second]](size_t distance) {
    int position = buffers.getPosition(traffic->ops[getLeg(distance)]);
    return Lifetime{own.bytes, std::min(own.first, position),
                    std::max(own.last, position - 1)};
  };
  size_t most = crossing.isUpload ? present - wanted : wanted - present;
  return getLeg(prolong(blocks, packing, found->second, most + 1, getLife,
                        capacity, estimate.target.getAlignment()));
}

void Allocation::overlap(int64_t limit) {
  if (!estimate.buffers.hasTransfers())
    return;
  int64_t capacity =
      *llvm::partition_point(
          llvm::seq(packing.arenaBytes + 1,
                    std::max(limit, packing.arenaBytes) + 1),
          [&](int64_t bytes) { return estimate.charge(bytes) <= limit; }) -
      1;
  traffic.emplace(estimate.getTraffic());
  traffic->itinerary.overlap([&](size_t crossing, size_t wanted) {
    return hold(crossing, wanted, capacity);
  });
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
