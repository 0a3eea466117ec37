#include "autochunk/Planning/Transport.h"

#include <cmath>

using namespace autochunk;

void LinkUse::add(const LinkUse &other, double times) {
  uploadBytes += std::llround(static_cast<double>(other.uploadBytes) * times);
  downloadBytes +=
      std::llround(static_cast<double>(other.downloadBytes) * times);
  uploadSeconds += other.uploadSeconds * times;
  downloadSeconds += other.downloadSeconds * times;
}

/// The copy engine pauses between the rows of a strided transfer.
constexpr double kSecondsPerRun = 2e-9;

double Link::getSeconds(int64_t bytes, int64_t runs, double rate) const {
  return transferSeconds + static_cast<double>(bytes) / rate +
         static_cast<double>(runs - 1) * kSecondsPerRun;
}

LinkUse Link::upload(int64_t bytes, int64_t runs) const {
  return {.uploadBytes = bytes,
          .uploadSeconds = getSeconds(bytes, runs, uploadRate)};
}

LinkUse Link::download(int64_t bytes, int64_t runs) const {
  return {.downloadBytes = bytes,
          .downloadSeconds = getSeconds(bytes, runs, downloadRate)};
}

double Link::getSeconds(const LinkUse &use) const {
  return std::max(
      {use.uploadSeconds, use.downloadSeconds,
       static_cast<double>(use.uploadBytes + use.downloadBytes) / duplexRate});
}

const Producer *Transport::getMove(const Producer &source, Goal goal) {
  // Above the class of any of the program's own producers.
  constexpr unsigned kFirstClass = 1 << 28;
  auto [entry, isNew] =
      moves.try_emplace({source.shape, source.elementId, goal});
  Producer &move = entry->second;
  if (!isNew)
    return &move;
  move.kind = Producer::Kind::Move;
  move.classId = kFirstClass + moves.size();
  move.shape = source.shape;
  move.elementId = source.elementId;
  move.width = move.partialWidth = source.width;
  move.isOnHost = goal != Goal::Device;
  move.isSpill = goal == Goal::Spill;
  move.isGradient = goal == Goal::Gradient;
  move.rule = Rule::forResult(move.shape);
  Read &read = move.rule.reads.emplace_back(Read{0});
  for (unsigned dim = 0; dim < move.rule.resultRank; ++dim)
    read.dims.push_back(Access::parallel(dim));
  move.operands.resize(1);
  return &move;
}
