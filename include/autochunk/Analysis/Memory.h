//===- Memory.h - What a fused program keeps alive, and where -------------===//
//
// Memory here is what the limit covers: all that a call puts on the device, and
// the weights that are kept there. Inputs and weights that lie there already do
// not count. In a training step it also holds the gradients of outputs and
// inputs, but not those of weights.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_ANALYSIS_MEMORY_H
#define AUTOCHUNK_ANALYSIS_MEMORY_H

#include "autochunk/Analysis/Traffic.h"
#include "autochunk/Planning/Packing.h"
#include "autochunk/Report/Report.h"

namespace autochunk {

/// The lifetimes of a program's memory. Buffers that overwrite one another
/// count as one block.
class MemoryEstimate {
public:
  MemoryEstimate(const Buffers &buffers, const Target &target);

  int64_t getLiveBytes(mlir::Operation *step) const;
  int64_t getPeakBytes() const { return peakBytes; }
  int64_t getOutputBytes() const;
  int64_t getWeightGradientBytes() const { return weightGradientBytes; }
  /// The weights that stay on the device between calls.
  int64_t getKeptBytes() const { return keptBytes; }
  Traffic getTraffic() const { return {buffers, target, liveBytes}; }
  /// No allocation counts for less against the limit.
  int64_t getLeastChargedBytes() const;

  /// Lists each step with its live bytes, and then the peak regions.
  void printTimeline(llvm::raw_ostream &os) const;
  /// Names the steps at the peak, and the largest tensors alive there.
  std::string describePeak() const;

private:
  friend class Allocation;

  /// The tensors alive at `step`, the largest first.
  llvm::SmallVector<mlir::Value> getAlive(mlir::Operation *step) const;
  int64_t charge(int64_t arenaBytes) const;
  void addGradients();
  void findSlides();

  const Buffers &buffers;
  Target target;
  std::vector<Lifetime> blocks, outputs, hostBlocks;
  /// For each buffer that lies in one of `blocks` or `hostBlocks`, and each
  /// step's workspace.
  llvm::DenseMap<unsigned, size_t> blockOfBuffer, hostBlockOfBuffer;
  llvm::DenseMap<mlir::Operation *, size_t> blockOfWorkspace;
  /// For each buffer that lies in one of `outputs`.
  llvm::DenseMap<unsigned, unsigned> outputOfBuffer;
  std::vector<Slide> slides;
  std::vector<int64_t> liveBytes;
  int64_t peakBytes = 0, weightGradientBytes = 0, keptBytes = 0;
};

/// What the runtime takes of the host's memory.
struct HostMemory {
  int64_t arenaBytes = 0;
  /// For the ring through which pageable memory is copied.
  int64_t stagingBytes = 0;
};

/// A place for each buffer and workspace.
class Allocation {
public:
  explicit Allocation(const MemoryEstimate &estimate);

  /// Starts uploads early and waits for downloads late, as far as the gaps in
  /// the arena allow. That may grow until the whole reaches `limit`.
  void overlap(int64_t limit);
  /// Nothing unless the program has transfers, and they have been overlapped.
  const std::optional<Traffic> &getTraffic() const { return traffic; }

  /// Staging gets what the arena leaves of `hostLimit`, as far as it is useful.
  HostMemory getHostMemory(int64_t hostLimit) const;
  int64_t getArenaBytes() const { return packing.arenaBytes; }
  /// The most bytes in use at once. Those that two buffers share count once.
  int64_t getLiveBytes() const;
  /// What the arena, the outputs and the kept weights count for against the
  /// limit.
  int64_t getChargedBytes() const;
  Timeline getTimeline() const;

  /// Writes the places into the program's attributes, and moves its transfers.
  /// After that, its buffers must be found again.
  void annotate(mlir::ModuleOp module, int64_t hostLimit) const;

private:
  /// Where the blocks are, and how long the crossings hold them.
  struct Arrangement {
    std::vector<Lifetime> blocks;
    Packing packing;
    Itinerary itinerary;
  };

  std::vector<int64_t> getLiveBytesByPosition() const;
  std::optional<size_t> findBlock(size_t crossing) const;
  Lifetime stretch(Lifetime life, size_t leg) const;
  void fillGaps(Arrangement &arrangement, int64_t capacity) const;
  Arrangement packOverlapped(int64_t liveBytes) const;

  const MemoryEstimate &estimate;
  std::vector<Lifetime> blocks;
  Packing packing, hostPacking;
  /// Whether each block shares memory with another, and so cannot move.
  std::vector<bool> slides;
  std::optional<Traffic> traffic;
};

struct WorkspacePlace {
  Place place;
  int64_t bytes = 0;
};

/// Read back what `Allocation::annotate` wrote.
std::optional<int64_t> getArenaBytes(mlir::ModuleOp module);
HostMemory getHostMemory(mlir::ModuleOp module);
std::optional<Place> getPlace(const Buffer &buffer);
WorkspacePlace getWorkspace(mlir::Operation *step);

/// Checks the places in `module`, trusting nothing of how they were chosen:
/// each is aligned and in bounds, and no two blocks overlap while both are
/// alive, unless a step overwrites its operand element for element, or loops
/// write behind what they read. Each pass of a training step touches only the
/// arguments and outputs that it is given.
mlir::LogicalResult verifyAllocation(mlir::ModuleOp module,
                                     const Buffers &buffers);

/// The part of that which needs no places: only transfers touch the host, and
/// nothing touches what is in flight.
mlir::LogicalResult verifyTransfers(const Buffers &buffers);

} // namespace autochunk

#endif // AUTOCHUNK_ANALYSIS_MEMORY_H
