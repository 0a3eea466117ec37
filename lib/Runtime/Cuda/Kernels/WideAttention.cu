//===- WideAttention.cu - Heads of up to 512, on sm_90a -------------------===//
//
// The sums of 128 queries by 512 features would fill every register of a
// multiprocessor, and with fewer queries the keys cannot be read fast enough.
// So a cluster of two blocks shares 128 queries, and each takes half the
// features. For each tile of keys, the two compute partial scores, swap them
// through shared memory, and run the same softmax on the same totals.
//
// A block has two warpgroups of 64 queries, and a third of which one thread
// feeds them tiles. The product with one tile's values runs during the next
// tile's swap and softmax.
//
//===----------------------------------------------------------------------===//

#include "Hopper.cuh"
#include "WarpSoftmax.cuh"

namespace autochunk::rt::cuda {
namespace {

/// A tile is 64 tokens by a block's features.
constexpr int kSide = 64, kFeatures = kMaxWideHead / 2;
using Tokens = Tile<kSide, kFeatures>;
using Block = Roles<2>;
constexpr int kWarps = Block::kWarps, kQueries = 16 * kWarps;

struct Shared {
  Tokens queries[2], keys[2], values[2];
  /// Each warp's partial scores from the other block.
  float4 mail[kWarps][8][32];
  Barrier hasQueries, hasMail[kWarps], mailWasRead[kWarps];
  Ring<2> keyRing, valueRing;

  __device__ void initialize() {
    hasQueries.initialize(1);
    for (int warp = 0; warp < kWarps; ++warp) {
      hasMail[warp].initialize(1);
      mailWasRead[warp].initialize(1);
    }
    keyRing.initialize(kWarps);
    valueRing.initialize(kWarps);
  }
};

/// What a block works on. Blocks 2i and 2i + 1 form a cluster.
struct Place {
  int rank, top, head, batch, tiles;

  __device__ explicit Place(const AttentionProblem &p) {
    int64_t rest = blockIdx.x;
    rank = peel(rest, 2);
    top = peel(rest, (p.queries + kQueries - 1) / kQueries) * kQueries;
    head = peel(rest, p.heads);
    batch = rest;
    tiles = (p.keys + kSide - 1) / kSide;
  }
};

__device__ void feedTiles(Shared &shared, const AttentionTensors &tensors,
                          Place place, int keyHead) {
  auto fetch = [&](Tokens &tile, const CUtensorMap &tensor, int token, int head,
                   Barrier &full) {
    for (int box = 0; box < Tokens::kBoxes; ++box)
      copyBox(tile.boxes[box], tensor,
              {place.rank * kFeatures + box * kBoxColumns, token, head,
               place.batch},
              full);
  };
  auto refill = [&](Tokens *tiles, Ring<2> &ring, const CUtensorMap &tensor,
                    int tile) {
    fetch(tiles[tile % 2], tensor, tile * kSide, keyHead,
          ring.fill(tile, sizeof(Tokens)));
  };
  shared.hasQueries.arriveExpecting(sizeof(shared.queries));
  for (int i = 0; i < 2; ++i)
    fetch(shared.queries[i], tensors.query, place.top + i * kSide, place.head,
          shared.hasQueries);
  refill(shared.keys, shared.keyRing, tensors.key, 0);
  for (int tile = 0; tile < place.tiles; ++tile) {
    if (tile + 1 < place.tiles)
      refill(shared.keys, shared.keyRing, tensors.key, tile + 1);
    refill(shared.values, shared.valueRing, tensors.value, tile);
  }
}

/// One of the warps that compute.
template <typename T>
class Warp {
public:
  __device__ Warp(Shared &shared, const AttentionProblem &p, Place place)
      : shared(shared), p(p), place(place) {}

  __device__ void run(T *output) {
    shared.hasQueries.await(0);
    score(0);
    finishScores<0>(0);
    weights.pack(scores);
    for (int tile = 1; tile < place.tiles; ++tile) {
      score(tile);
      startSums(tile - 1);
      finishScores<1>(tile);
      finishSums(tile - 1);
      if (softmax.hasNewMaximum())
        softmax.rescale(sums);
      weights.pack(scores);
    }
    startSums(place.tiles - 1);
    finishSums(place.tiles - 1);

    int top = place.top + 16 * warp, left = place.rank * kFeatures;
    int64_t row = (place.batch * p.queries + top) * p.heads + place.head;
    softmax.store(p, sums, output + row * p.valueSize + left, p.queries - top,
                  p.valueSize - left);
  }

private:
  __device__ void score(int tile) {
    shared.keyRing.await(tile);
    startScores<T>(scores, shared.queries[warp / 4], 0, shared.keys[tile % 2]);
  }

  /// Leaves the tile's weights in `scores`.
  template <int Pending>
  __device__ void finishScores(int tile) {
    awaitProducts<Pending>(scores);
    shared.keyRing.release(tile);
    addOtherBlocksScores(tile);
    if (int end = p.keys - tile * kSide; end < kSide)
      softmax.mask(scores, [&](int) { return end; });
    softmax.exponentiate(scores, scale, /*extreme=*/false);
  }

  __device__ void addOtherBlocksScores(int tile) {
    uint32_t other = place.rank ^ 1;
    auto &mail = shared.mail[warp];
    uint32_t box = inBlock(sharedAddress(&mail[0][lane]), other);
    uint32_t flag = inBlock(shared.hasMail[warp].address(), other);
    shared.mailWasRead[warp].await(tile - 1);
#pragma unroll
    for (int group = 0; group < 8; ++group)
      sendFloats(box + group * sizeof(mail[0]), scores[0][group], flag);

    if (lane == 0)
      shared.hasMail[warp].arriveExpecting(sizeof(mail));
    shared.hasMail[warp].await(tile);
#pragma unroll
    for (int group = 0; group < 8; ++group) {
      auto [a, b, c, d] = mail[group][lane];
      float *mine = scores[0][group];
      mine[0] += a, mine[1] += b, mine[2] += c, mine[3] += d;
    }
    __syncwarp();
    if (lane == 0)
      shared.mailWasRead[warp].arriveIn(other);
  }

  __device__ void startSums(int tile) {
    shared.valueRing.await(tile);
    weights.startAdding(sums, shared.values[tile % 2]);
  }

  __device__ void finishSums(int tile) {
    awaitProducts<0>(sums);
    shared.valueRing.release(tile);
  }

  Shared &shared;
  const AttentionProblem &p;
  Place place;
  int warp = getWarp(), lane = threadIdx.x % 32;
  float scale = p.scale;
  float scores[1][8][4] = {}, sums[1][kFeatures / 8][4] = {};
  Weights<T, kSide> weights;
  WarpSoftmax<1> softmax;
};

template <typename T>
__global__ void __cluster_dims__(2) __launch_bounds__(Block::kThreads, 1)
    wideAttention(const __grid_constant__ AttentionProblem p,
                  const __grid_constant__ AttentionTensors tensors, T *output) {
  auto &shared = getShared<Shared>();
  if (threadIdx.x == 0)
    shared.initialize();
  syncCluster();

  // Neither block may end while the other can still write to it.
  Place place(p);
  if (Block::isFeeder()) {
    Block::giveRegisters();
    if (threadIdx.x == 32 * kWarps)
      feedTiles(shared, tensors, place,
                place.head / (int(p.heads) / int(p.keyHeads)));
    __syncwarp();
    syncCluster();
  } else {
    Block::takeRegisters();
    Warp<T>(shared, p, place).run(output);
    syncCluster();
  }
}

template <typename T>
void launch(const AttentionProblem &p, const AttentionTensors &tensors,
            void *output, cudaStream_t stream) {
  unsigned blocks = 2 * p.batch * p.heads * ceilDiv(p.queries, kQueries);
  if (allowSharedBytes<kSharedBytes<Shared>, kHopperSharedBytes>(
          wideAttention<T>))
    wideAttention<<<blocks, Block::kThreads, kSharedBytes<Shared>, stream>>>(
        p, tensors, static_cast<T *>(output));
}

} // namespace

cudaError_t launchWideAttention(const AttentionProblem &p,
                                const AttentionOperands &o,
                                cudaStream_t stream) {
  AttentionTensors tensors;
  if (!tensors.describeAll(p, o, kSide, kSide))
    return cudaErrorNotSupported;
  if (p.type == DType::F16)
    launch<__half>(p, tensors, o.output, stream);
  else
    launch<__nv_bfloat16>(p, tensors, o.output, stream);
  return cudaGetLastError();
}

} // namespace autochunk::rt::cuda
