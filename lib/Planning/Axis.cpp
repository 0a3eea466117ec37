#include "Axis.h"

#include <deque>

using namespace autochunk;
using llvm::ArrayRef;

/// Bounds the terms of ratios, so that products of two cannot overflow.
constexpr int64_t kLargestTerm = int64_t{1} << 30;

/// The pitch on the other side of `maps`, if it is usable.
static std::optional<Ratio> mapPitch(Ratio pitch, ArrayRef<IndexMap> maps,
                                     bool isForward) {
  for (const IndexMap &map : maps) {
    if (map.scale == 0 ||
        std::max(std::abs(map.scale), map.divisor) > kLargestTerm)
      return std::nullopt;
    int64_t scale = std::abs(map.scale);
    if (scale == map.divisor)
      continue;
    pitch = isForward ? pitch.times(map.divisor, scale)
                      : pitch.times(scale, map.divisor);
    if (std::max(pitch.numerator, pitch.denominator) > kLargestTerm)
      return std::nullopt;
  }
  return pitch;
}

static bool canChunk(const Node &node, int loop) {
  if (node.isGiven)
    return node->kind != Producer::Kind::Weight && node->shape[loop] > 1;
  return !node->rule.loops[loop].isBlocked();
}

Axis::Axis(const Dataflow &dataflow, const Consumers &consumers, NodeId seed,
           int loop)
    : Axis(dataflow.size()) {
  struct Offer {
    NodeId node;
    int loop;
    Ratio pitch;
  };
  std::deque<Offer> offers = {{seed, loop, {}}};
  while (!offers.empty()) {
    Offer offer = offers.front();
    offers.pop_front();
    const Node &node = dataflow[offer.node];
    if (reaches(offer.node) || !canChunk(node, offer.loop))
      continue;
    loops[offer.node] = offer.loop;
    pitches[offer.node] = offer.pitch;

    for (const Read &read : node.isGiven ? ArrayRef<Read>() : node->rule.reads)
      for (auto [dim, access] : llvm::enumerate(read.dims))
        if (access.loop == offer.loop)
          if (auto pitch =
                  mapPitch(offer.pitch, access.maps, /*isForward=*/false))
            offers.push_front(
                {node.operands[read.operand], static_cast<int>(dim), *pitch});

    if (offer.loop >= std::ssize(node->shape))
      continue;
    for (NodeId consumer : consumers[offer.node])
      for (const Read &read : dataflow[consumer]->rule.reads) {
        if (dataflow[consumer].operands[read.operand] != offer.node)
          continue;
        const Access &access = read.dims[offer.loop];
        if (access.loop != Access::kNoLoop)
          if (auto pitch =
                  mapPitch(offer.pitch, access.maps, /*isForward=*/true))
            offers.push_back({consumer, access.loop, *pitch});
      }
  }
}

Axis Axis::restrictedTo(const Excerpt &excerpt) const {
  Axis part(excerpt.dataflow.size());
  for (NodeId id = excerpt.dataflow.getFirstStep();
       id < excerpt.dataflow.size(); ++id) {
    part.loops[id] = loops[excerpt.origins[id]];
    part.pitches[id] = pitches[excerpt.origins[id]];
  }
  return part;
}

void Axis::sign(Signature &signature) const {
  llvm::append_range(signature, loops);
  for (auto [loop, pitch] : llvm::zip(loops, pitches))
    if (loop != Access::kNoLoop) {
      signature.push_back(static_cast<int32_t>(pitch.numerator));
      signature.push_back(static_cast<int32_t>(pitch.denominator));
    }
}

bool Axis::streams(const Dataflow &dataflow, NodeId consumer,
                   NodeId operand) const {
  const Node &node = dataflow[consumer];
  if (!reaches(consumer) || !reaches(operand) ||
      loops[operand] >= std::ssize(dataflow[operand]->shape))
    return false;
  return llvm::all_of(node->rule.reads, [&](const Read &read) {
    return node.operands[read.operand] != operand ||
           read.dims[loops[operand]].loop == loops[consumer];
  });
}

double Axis::getQuantum(const Dataflow &dataflow,
                        ArrayRef<NodeId> members) const {
  // The quantum is the least common multiple of the inverse pitches.
  int64_t numerator = 1, denominator = 0;
  auto include = [&](Ratio pitch) {
    if (numerator <= kLargestTerm)
      numerator = std::lcm(numerator, pitch.denominator);
    denominator = std::gcd(denominator, pitch.numerator);
  };
  for (NodeId member : members) {
    if (!reaches(member))
      continue;
    const Rule &rule = dataflow[member]->rule;
    include(pitches[member].times(
        1, std::min(rule.loops[loops[member]].granule, kLargestTerm)));
    for (const Read &read : rule.reads)
      for (const Access &access : read.dims)
        for (size_t n = 1;
             access.loop == loops[member] && n <= access.maps.size(); ++n)
          if (auto pitch =
                  mapPitch(pitches[member], ArrayRef(access.maps).take_front(n),
                           /*isForward=*/false))
            include(*pitch);
  }
  return numerator > kLargestTerm ? 0 : Ratio{numerator, denominator}.get();
}

std::vector<Axis> autochunk::findAxes(const Dataflow &dataflow) {
  NodeId last = dataflow.size() - 1, largest = last;
  for (NodeId id = dataflow.getFirstStep(); id < last; ++id)
    if (dataflow[id]->getBytes() > dataflow[largest]->getBytes())
      largest = id;

  Axis::Consumers consumers(dataflow.size());
  for (NodeId id = 0; id < dataflow.size(); ++id)
    for (NodeId operand : dataflow[id].operands)
      consumers[operand].push_back(id);

  std::vector<Axis> axes;
  for (NodeId seed : {largest, last})
    for (int loop = 0; loop < static_cast<int>(dataflow[seed]->rule.resultRank);
         ++loop) {
      if (!canChunk(dataflow[seed], loop))
        continue;
      Axis axis(dataflow, consumers, seed, loop);
      if (!llvm::is_contained(axes, axis))
        axes.push_back(std::move(axis));
    }
  return axes;
}
