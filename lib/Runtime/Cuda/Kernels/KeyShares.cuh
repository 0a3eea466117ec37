//===- KeyShares.cuh - Attention's last wave, shared along its keys -------===//
//
// Jobs of one length run in waves, of which the last may leave most blocks
// idle. So the tiles of the last jobs are dealt out evenly, as in Osama et
// al.'s Stream-K. A block that has only the first keys of a job leaves its
// result in the output and its statistics in a slot. The next block, which has
// the keys that follow, merges them with its own.
//
// A block works through its share backward. So it rarely waits, and then only
// for a block that started before it.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_KEYSHARES_CUH
#define AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_KEYSHARES_CUH

#include "Elements.cuh"

#include <cuda/atomic>

namespace autochunk::rt::cuda {

/// The maximum and the total of one query's weights, on their way to another
/// block. All of its bits are set until then.
class Slot {
public:
  /// The warp's earlier writes arrive with it.
  __device__ void send(float2 statistics, bool isSender) {
    __threadfence();
    __syncwarp();
    if (isSender)
      Atomic(bits).store(uint64_t{__float_as_uint(statistics.y)} << 32 |
                             __float_as_uint(statistics.x),
                         ::cuda::memory_order_release);
  }

  __device__ float2 receive() {
    uint64_t both;
    do
      both = Atomic(bits).load(::cuda::memory_order_acquire);
    while (both == ~uint64_t{0});
    return {__uint_as_float(both), __uint_as_float(both >> 32)};
  }

private:
  using Atomic = ::cuda::atomic_ref<uint64_t, ::cuda::thread_scope_device>;
  uint64_t bits;
};

class KeyShares {
public:
  /// Each of the `jobs` runs whole.
  KeyShares(unsigned jobs, unsigned blocks) : blocks(blocks), whole(jobs) {}

  /// Shares jobs of so many `tiles` among at `most` blocks, if that pays.
  bool share(unsigned tiles, unsigned most) {
    constexpr unsigned kLeastTiles = 8, kMostSharers = 4, kLeastGain = 50;
    unsigned jobs = whole, waves = std::max(jobs / most, 1U) - 1;
    unsigned count = (jobs - waves * most) * tiles;
    unsigned sharers = std::clamp(
        count / std::max(tiles / kMostSharers, kLeastTiles), 1U, most);
    int64_t before = ceilDiv(jobs, most) * tiles,
            after = int64_t{waves} * tiles + ceilDiv(count, sharers);
    if (before - after < std::max<int64_t>(kLeastTiles, before / kLeastGain))
      return false;
    blocks = sharers, whole = waves * most;
    length = tiles, least = count / sharers, longer = count % sharers;
    return true;
  }

  /// Some tiles of a job, or all of them if `end` is zero.
  struct Piece {
    unsigned job, first, end;
  };

  /// Those of this block.
  __device__ unsigned countPieces() const {
    unsigned begin = getBegin(blockIdx.x), end = getBegin(blockIdx.x + 1);
    return countWhole() +
           (length ? (end - 1) / length - begin / length + 1 : 0);
  }

  __device__ Piece getPiece(unsigned n) const {
    if (n < countWhole())
      return {blockIdx.x + n * blocks};
    unsigned begin = getBegin(blockIdx.x), end = getBegin(blockIdx.x + 1);
    unsigned job = (end - 1) / length - (n - countWhole()),
             start = job * length;
    return {whole + job, max(begin, start) - start, min(end - start, length)};
  }

  unsigned blocks;
  /// The tiles of a job, or zero if none is shared.
  unsigned length = 0;

private:
  __device__ unsigned countWhole() const {
    return (whole + blocks - 1 - blockIdx.x) / blocks;
  }
  __device__ unsigned getBegin(unsigned block) const {
    return block * least + min(block, longer);
  }

  /// The jobs before the shared ones.
  unsigned whole;
  /// The tiles of a share, and how many shares have one more.
  unsigned least = 0, longer = 0;
};

} // namespace autochunk::rt::cuda

#endif // AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_KEYSHARES_CUH
