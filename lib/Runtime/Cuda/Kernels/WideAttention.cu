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

/// A box is 64 tokens by 64 features, and a tile is a block's boxes of them.
constexpr int kSide = 64, kBoxBytes = kSide * kSide * 2;
constexpr int kBoxes = 4, kFeatures = kBoxes * kSide;
constexpr int kTileBytes = kBoxes * kBoxBytes;
constexpr int kWarps = 8, kQueries = 16 * kWarps, kThreads = 32 * kWarps + 128;
static_assert(2 * kFeatures == kMaxWideHead);

struct Tensors {
  CUtensorMap query, key, value;
};

/// Whether each of two tiles in rotation has arrived, and has been read.
struct Ring {
  Barrier full[2], empty[2];
};

/// The swizzle needs tiles on multiples of 1024 bytes.
struct Shared {
  char queries[2][kTileBytes], keys[2][kTileBytes], values[2][kTileBytes];
  /// Each warp's partial scores from the other block.
  float4 mail[kWarps][8][32];
  Barrier hasQueries, hasMail[kWarps], mailWasRead[kWarps];
  Ring keyRing, valueRing;

  __device__ void initialize() {
    hasQueries.initialize(2);
    for (int warp = 0; warp < kWarps; ++warp) {
      hasMail[warp].initialize(1);
      mailWasRead[warp].initialize(1);
    }
    for (Ring *ring : {&keyRing, &valueRing})
      for (int i = 0; i < 2; ++i) {
        ring->full[i].initialize(1);
        ring->empty[i].initialize(kWarps);
      }
  }
};
constexpr int kSharedBytes = sizeof(Shared) + 1024;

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

__device__ void feedTiles(Shared &shared, const Tensors &tensors, Place place,
                          int keyHead) {
  auto fetch = [&](char *tile, const CUtensorMap &tensor, int token, int head,
                   Barrier &full) {
    full.arriveExpecting(kTileBytes);
    for (int box = 0; box < kBoxes; ++box)
      copyBox(sharedAddress(tile) + box * kBoxBytes, tensor,
              {place.rank * kFeatures + box * kSide, token, head, place.batch},
              full);
  };
  auto refill = [&](char (*tiles)[kTileBytes], Ring &ring,
                    const CUtensorMap &tensor, int tile) {
    ring.empty[tile % 2].await(tile / 2 - 1);
    fetch(tiles[tile % 2], tensor, tile * kSide, keyHead, ring.full[tile % 2]);
  };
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
    startScores(0);
    finishScores<0>(0);
    packScores();
    for (int tile = 1; tile < place.tiles; ++tile) {
      startScores(tile);
      startSums(tile - 1);
      finishScores<1>(tile);
      finishSums(tile - 1);
      if (softmax.hasNewMaximum())
        softmax.rescale(sums);
      packScores();
    }
    startSums(place.tiles - 1);
    finishSums(place.tiles - 1);

    int top = place.top + 16 * warp, left = place.rank * kFeatures;
    int64_t row = (place.batch * p.queries + top) * p.heads + place.head;
    softmax.store(p, sums, output + row * p.valueSize + left, p.queries - top,
                  p.valueSize - left);
  }

private:
  __device__ void startScores(int tile) {
    SwizzledMatrix queries(sharedAddress(shared.queries[warp / 4]));
    SwizzledMatrix keys(sharedAddress(shared.keys[tile % 2]));
    shared.keyRing.full[tile % 2].await(tile / 2);
    beginProducts();
    startProduct<T, false>(scores[0], queries, keys);
#pragma unroll
    for (int feature = 16; feature < kFeatures; feature += 16) {
      int offset = feature / kSide * kBoxBytes + feature % kSide * sizeof(T);
      startProduct<T, true>(scores[0], queries + offset, keys + offset);
    }
    commitProducts();
  }

  /// Leaves the tile's weights in `scores`.
  template <int Pending>
  __device__ void finishScores(int tile) {
    awaitProducts<Pending>(scores[0]);
    if (lane == 0)
      shared.keyRing.empty[tile % 2].arrive();
    addOtherBlocksScores(tile);
    if (int end = p.keys - tile * kSide; end < kSide)
      softmax.mask(scores, [&](int) { return end; });
    softmax.exponentiate(scores, factor, /*extreme=*/false);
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

  __device__ void packScores() {
#pragma unroll
    for (int step = 0; step < 4; ++step)
      packWeights<T>(weights[step], scores[0] + 2 * step);
  }

  __device__ void startSums(int tile) {
    SwizzledMatrix values(sharedAddress(shared.values[tile % 2]));
    shared.valueRing.full[tile % 2].await(tile / 2);
    beginProducts();
#pragma unroll
    for (int step = 0; step < 4; ++step)
#pragma unroll
      for (int box = 0; box < kBoxes; ++box)
        startProduct<T>(sums[0] + 8 * box, weights[step],
                        values + (box * kBoxBytes + step * kBoxBytes / 4));
    commitProducts();
  }

  __device__ void finishSums(int tile) {
    awaitProducts<0>(sums[0]);
    if (lane == 0)
      shared.valueRing.empty[tile % 2].arrive();
  }

  Shared &shared;
  const AttentionProblem &p;
  Place place;
  /// The shuffle tells the compiler that a warp's lanes agree.
  int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  float factor = float(p.scale) * kLog2E;
  float scores[1][8][4] = {}, sums[1][8 * kBoxes][4] = {};
  uint32_t weights[4][4];
  WarpSoftmax<1> softmax;
};

template <typename T>
__global__ void __cluster_dims__(2) __launch_bounds__(kThreads, 1)
    wideAttention(const __grid_constant__ AttentionProblem p,
                  const __grid_constant__ Tensors tensors, T *output) {
  extern __shared__ char memory[];
  auto &shared =
      *reinterpret_cast<Shared *>(memory + -sharedAddress(memory) % 1024);
  if (threadIdx.x == 0)
    shared.initialize();
  syncCluster();

  // Neither block may end while the other can still write to it.
  Place place(p);
  if (threadIdx.x >= 32 * kWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == 32 * kWarps)
      feedTiles(shared, tensors, place,
                place.head / (int(p.heads) / int(p.keyHeads)));
    __syncwarp();
    syncCluster();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    Warp<T>(shared, p, place).run(output);
    syncCluster();
  }
}

/// Describes [batch, head, token, feature] to the copy engine, which reads
/// zeros past the ends.
bool describe(CUtensorMap &map, const void *data, const int64_t *strides,
              cuuint64_t batch, cuuint64_t heads, cuuint64_t tokens,
              cuuint64_t features) {
  static auto encode = [] {
    void *function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                     cudaEnableDefault);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint64_t sizes[] = {features, tokens, heads, batch};
  const cuuint64_t bytes[] = {cuuint64_t(2 * strides[1]),
                              cuuint64_t(2 * strides[2]),
                              cuuint64_t(2 * strides[0])};
  const cuuint32_t box[] = {kSide, kSide, 1, 1}, steps[] = {1, 1, 1, 1};
  return encode &&
         encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4,
                const_cast<void *>(data), sizes, bytes, box, steps,
                CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

template <typename T>
void launch(const AttentionProblem &p, const Tensors &tensors, void *output,
            cudaStream_t stream) {
  unsigned blocks = 2 * p.batch * p.heads * ceilDiv(p.queries, kQueries);
  if (allowSharedBytes(wideAttention<T>, kSharedBytes))
    wideAttention<<<blocks, kThreads, kSharedBytes, stream>>>(
        p, tensors, static_cast<T *>(output));
}

} // namespace

cudaError_t launchWideAttention(const AttentionProblem &p,
                                const AttentionOperands &o,
                                cudaStream_t stream) {
  Tensors tensors;
  if (!describe(tensors.query, o.query, p.queryStrides, p.batch, p.heads,
                p.queries, p.headSize) ||
      !describe(tensors.key, o.key, p.keyStrides, p.batch, p.keyHeads, p.keys,
                p.headSize) ||
      !describe(tensors.value, o.value, p.valueStrides, p.batch, p.keyHeads,
                p.keys, p.valueSize))
    return cudaErrorNotSupported;
  if (p.type == DType::F16)
    launch<__half>(p, tensors, o.output, stream);
  else
    launch<__nv_bfloat16>(p, tensors, o.output, stream);
  return cudaGetLastError();
}

} // namespace autochunk::rt::cuda
