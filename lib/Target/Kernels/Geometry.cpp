//===- Geometry.cpp - How a kernel is spread over threads -----------------===//

#include "Geometry.h"

#include "autochunk/Runtime/Kernels/Interface.h"

using namespace autochunk;
using rt::ceilDiv;

constexpr int64_t kBlockThreads = kernels::kBlockThreads, kWarpThreads = 32;

/// For `tasks` on the CPU, each of which handles that many `elements`.
static rt::Geometry spreadTasks(int64_t tasks, int64_t elements) {
  constexpr int64_t kElementsPerThread = 1 << 14;
  return {{tasks, 1}, {ceilDiv(kElementsPerThread, elements), 1}};
}

rt::Geometry autochunk::spreadMap(rt::Device device, int64_t vectors,
                                  int64_t lanes) {
  if (device == rt::Device::Cpu)
    return spreadTasks(vectors, lanes);
  return {{ceilDiv(vectors, kBlockThreads), 1}, {kBlockThreads, 1}};
}

/// Gives each of `rows` a team: a power of two of threads, within a warp and
/// `most`.
static rt::Geometry spreadTeams(int64_t rows, int64_t most) {
  int64_t team = 1;
  while (team < kWarpThreads && 2 * team <= most)
    team *= 2;
  return {{ceilDiv(rows * team, kBlockThreads), 1},
          {team, kBlockThreads / team}};
}

std::optional<rt::Geometry> autochunk::spreadRows(rt::Device device,
                                                  int64_t rows, int64_t vectors,
                                                  int64_t lanes) {
  constexpr int64_t kShortRow = 128, kEnoughRows = 2048, kVectorsPerThread = 3;
  if (vectors > kShortRow &&
      rows < (device == rt::Device::Cpu ? 16 : kEnoughRows / 2))
    return std::nullopt;
  if (device == rt::Device::Cpu)
    return spreadTasks(rows, vectors * lanes);
  return spreadTeams(rows, rows < kEnoughRows ? vectors
                                              : vectors / kVectorsPerThread);
}

static rt::Geometry spreadColumns(const ReductionShape &shape,
                                  int64_t enoughBlocks) {
  int64_t groups = shape.outputs / shape.lanes;
  // A small reduction gets narrow blocks, so as to have more of them.
  int64_t widest = 64;
  while (widest > 4 &&
         2 * ceilDiv(groups, widest) * shape.mostSplits < enoughBlocks)
    widest /= 2;
  int64_t blocks =
      ceilDiv(groups, std::max(widest, kBlockThreads / shape.length));
  int64_t across = ceilDiv(groups, blocks);
  return {{ceilDiv(groups, across), 1},
          {across, std::min(kBlockThreads / across, shape.length)}};
}

SpreadReduction autochunk::spreadReduction(rt::Device device,
                                           const ReductionShape &shape) {
  auto [outputs, length, lanes, alongRows, splits] = shape;
  int64_t steps = alongRows ? length / lanes : length;
  if (device == rt::Device::Cpu)
    return {spreadTasks((alongRows ? outputs : outputs / lanes) * splits,
                        ceilDiv(steps * lanes, splits)),
            splits, spreadTasks(outputs, splits)};

  // Blocks along columns need many registers, and should all run at once.
  constexpr int64_t kStepsPerThread = 4;
  int64_t enoughBlocks = alongRows ? 2048 : 384;
  rt::Geometry geometry =
      alongRows ? spreadTeams(outputs, outputs < enoughBlocks
                                           ? steps
                                           : steps / kStepsPerThread)
                : spreadColumns(shape, enoughBlocks);
  int64_t threads = geometry.block[alongRows ? 0 : 1];
  splits = std::min({splits, enoughBlocks / geometry.grid[0],
                     steps / threads / kStepsPerThread});
  geometry.grid[1] = splits = std::max<int64_t>(splits, 1);
  return {geometry, splits, spreadTeams(outputs, splits)};
}
