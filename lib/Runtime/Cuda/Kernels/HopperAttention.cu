//===- HopperAttention.cu - Heads of up to 256, on sm_90a -----------------===//
//
// The method is that of Shah et al.'s FlashAttention-3. Each warpgroup owns 64
// queries, and one thread feeds them all tiles of keys and values. They take
// turns at the tensor cores, so that one's softmax runs beside another's
// products, and beside its own product with the tile before.
//
// A mask that several heads share is first surveyed. Tiles that it hides are
// then skipped, and those that it leaves clear do not read it.
//
//===----------------------------------------------------------------------===//

#include "HeadOrder.cuh"
#include "Hopper.cuh"
#include "KeyShares.cuh"
#include "WarpSoftmax.cuh"

namespace autochunk::rt::cuda {
namespace {

/// A head is padded with zeros to Features. The smaller ones leave registers
/// for a third warpgroup, which they need to hide their softmax.
template <typename T, int Features, bool Biased>
struct Tiling : Roles<Features <= 96 ? 3 : 2> {
  using Element = T;
  static constexpr int kFeatures = Features, kGroups = Tiling::kWarps / 4;
  static constexpr int kQueries = 64 * kGroups;
  /// As many as the registers hold, beside the sums.
  static constexpr int kKeys = Features > 128                  ? 64
                               : kGroups == 3 && Features > 64 ? 96
                                                               : 128;
  static constexpr bool kBiased = Biased;
};

struct Tensors : AttentionTensors {
  CUtensorMap bias;
};

/// What the survey finds in a tile of the bias.
enum Finding : uint8_t { kVisible = 1, kNonZero = 2 };

/// A job is some queries of one head.
struct Jobs {
  HeadOrder order;
  KeyShares shares;
  /// For each block and query, if jobs are shared.
  Slot *slots;
  /// Whether neighbouring jobs differ in the batch, and so share a bias.
  bool isBatchInner;
  int diagonal;
  /// For each tile of the bias, or null.
  const uint8_t *findings;
};

struct Job {
  int batch, head, top;
  /// The tiles of keys that count, and a run of them that need no bias.
  int first, end, firstClear, endClear;

  __device__ bool isBiased(int tile) const {
    return tile < firstClear || tile >= endClear;
  }
};

template <typename Tiles>
struct Shared {
  using Keys = Tile<Tiles::kKeys, Tiles::kFeatures>;
  using Bias = Tile<Tiles::kBiased ? Tiles::kQueries : 1,
                    Tiles::kBiased ? Tiles::kKeys : kBoxColumns>;

  Tile<Tiles::kQueries, Tiles::kFeatures> queries;
  Keys keys[2], values[2];
  Bias biases[Tiles::kBiased ? 2 : 1];
  /// It comes with the queries.
  Job job;
  Ring<1> queryRing;
  Ring<2> keyRing, valueRing, biasRing;
};

/// A block notes what one tile of a bias holds. Its grid is [batch, row of
/// tiles, tile], with size 1 where the bias is broadcast.
template <typename Tiles>
__global__ void survey(const __grid_constant__ AttentionProblem p,
                       const typename Tiles::Element *bias, int rowsOfTiles,
                       uint8_t *findings) {
  constexpr int kAcross = Tiles::kKeys / 8;
  int64_t rest = blockIdx.x;
  int left =
      peel(rest, (p.keys + Tiles::kKeys - 1) / Tiles::kKeys) * Tiles::kKeys;
  int top = peel(rest, rowsOfTiles) * Tiles::kQueries;
  const int64_t *strides = p.biasStrides[0];
  int rows = strides[2] ? min(Tiles::kQueries, int(p.queries) - top) : 1;
  bool isVisible = false, isNonZero = false;
  for (int i = threadIdx.x; i < rows * kAcross; i += blockDim.x) {
    int key = left + i % kAcross * 8;
    const auto *from =
        bias + rest * strides[0] + (top + i / kAcross) * strides[2] + key;
    auto note = [&](float x) {
      isVisible |= x != -INFINITY, isNonZero |= x != 0;
    };
    if (key + 8 <= p.keys) {
      auto vector =
          *reinterpret_cast<const Vector<typename Tiles::Element, 8> *>(from);
      for (auto x : vector.at)
        note(x);
    } else {
      for (; key < p.keys; ++key)
        note(*from++);
    }
  }
  int finding = (__syncthreads_or(isVisible) ? kVisible : 0) |
                (__syncthreads_or(isNonZero) ? kNonZero : 0);
  if (threadIdx.x == 0)
    findings[blockIdx.x] = finding;
}

/// The warp that finds each job, and whose first lane fetches its tiles.
template <typename Tiles>
class Feeder {
public:
  __device__ Feeder(Shared<Tiles> &shared, const AttentionProblem &p,
                    const Tensors &tensors, const Jobs &jobs)
      : shared(shared), p(p), tensors(tensors), jobs(jobs) {}

  __device__ void run() {
    for (unsigned n = 0; n < jobs.shares.countPieces(); ++n) {
      KeyShares::Piece piece = jobs.shares.getPiece(n);
      Job job = findJob(piece.job);
      if (piece.end)
        job.first = piece.first, job.end = piece.end;
      if (Tiles::kBiased && jobs.findings)
        readSurvey(job);
      if (threadIdx.x % 32 == 0)
        feed(job);
      __syncwarp();
    }
  }

private:
  /// The last queries go first: a causal mask leaves them most.
  __device__ Job findJob(unsigned index) const {
    unsigned heads = p.heads, batch = p.batch;
    auto [plane, block] = jobs.order[index];
    Job job{};
    job.batch = jobs.isBatchInner ? plane % batch : plane / heads;
    job.head = jobs.isBatchInner ? plane / batch : plane % heads;
    job.top = (jobs.order.blocksPerHead - 1 - block) * Tiles::kQueries;
    int keys = p.keys, bottom = min(job.top + Tiles::kQueries, int(p.queries));
    keys = p.causal ? min(keys, jobs.diagonal + bottom) : keys;
    job.end = (keys + Tiles::kKeys - 1) / Tiles::kKeys;
    return job;
  }

  __device__ void readSurvey(Job &job) const {
    const int64_t *strides = p.biasStrides[0];
    unsigned row = strides[0] ? job.batch : 0;
    if (strides[2])
      row = row * jobs.order.blocksPerHead + job.top / Tiles::kQueries;
    const uint8_t *findings =
        jobs.findings + row * ((int(p.keys) + Tiles::kKeys - 1) / Tiles::kKeys);
    int first = job.end - 1, end = 0, firstClear = job.end, endClear = job.end;
    for (int tile = threadIdx.x % 32; tile < job.end; tile += 32) {
      if (findings[tile] & kVisible)
        first = min(first, tile), end = tile + 1;
      if (!(findings[tile] & kNonZero))
        firstClear = min(firstClear, tile);
    }
    job.firstClear = __reduce_min_sync(~0u, firstClear);
    for (int tile = job.firstClear + threadIdx.x % 32; tile < job.end;
         tile += 32)
      if (findings[tile] & kNonZero)
        endClear = min(endClear, tile);
    job.endClear = __reduce_min_sync(~0u, endClear);
    // If all is hidden, one tile shows it.
    job.first = __reduce_min_sync(~0u, first);
    job.end = max(__reduce_max_sync(~0u, end), job.first + 1);
  }

  __device__ void feed(const Job &job) {
    int keyHead =
        unsigned(job.head) / (unsigned(p.heads) / unsigned(p.keyHeads));
    auto refill = [&](auto *stages, Ring<2> &ring, unsigned n,
                      const CUtensorMap &tensor, int4 at) {
      copyTile(stages[n % 2], tensor, at, ring.fill(n, sizeof(*stages)));
    };
    auto fetchKeys = [&](int tile, unsigned n) {
      refill(shared.keys, shared.keyRing, n, tensors.key,
             {0, tile * Tiles::kKeys, keyHead, job.batch});
      const int64_t *strides = p.biasStrides[0];
      if (Tiles::kBiased && job.isBiased(tile))
        refill(shared.biases, shared.biasRing, biases++, tensors.bias,
               {tile * Tiles::kKeys, strides[2] ? job.top : 0,
                strides[1] ? job.head : 0, strides[0] ? job.batch : 0});
    };
    fetchKeys(job.first, tiles);
    Barrier &hasQueries = shared.queryRing.fill(done++, sizeof(shared.queries),
                                                [&] { shared.job = job; });
    copyTile(shared.queries, tensors.query, {0, job.top, job.head, job.batch},
             hasQueries);
    for (int tile = job.first; tile < job.end; ++tile, ++tiles) {
      if (tile + 1 < job.end)
        fetchKeys(tile + 1, tiles + 1);
      refill(shared.values, shared.valueRing, tiles, tensors.value,
             {0, tile * Tiles::kKeys, keyHead, job.batch});
    }
  }

  Shared<Tiles> &shared;
  const AttentionProblem &p;
  const Tensors &tensors;
  const Jobs &jobs;
  /// How many have passed through each ring.
  unsigned done = 0, tiles = 0, biases = 0;
};

/// One of the warps that compute.
template <typename Tiles>
class Warp {
  using T = typename Tiles::Element;
  static constexpr int kKeys = Tiles::kKeys;

public:
  __device__ Warp(Shared<Tiles> &shared, const AttentionProblem &p,
                  const Jobs &jobs)
      : shared(shared), p(p), jobs(jobs), turns(warp / 4) {}

  __device__ void run(T *output) {
    for (unsigned done = 0, count = jobs.shares.countPieces(); done < count;
         ++done) {
      shared.queryRing.await(done);
      job = shared.job;
      WarpSoftmax<1> softmax;
      float sums[1][Tiles::kFeatures / 8][4] = {};

      score();
      finishScores<0>(job.first, softmax);
      weights.pack(scores);
      for (int tile = job.first + 1; tile < job.end; ++tile) {
        ++tiles;
        turns.await();
        score();
        startSums(sums, tiles - 1);
        turns.pass();
        finishScores<1>(tile, softmax);
        finishSums(sums, tiles - 1);
        if (softmax.hasNewMaximum())
          softmax.rescale(sums);
        weights.pack(scores);
      }
      shared.queryRing.release(done);
      startSums(sums, tiles);
      finishSums(sums, tiles++);

      finish(softmax, sums, output);
    }
  }

private:
  template <typename Sums>
  __device__ void finish(WarpSoftmax<1> &softmax, Sums &sums, T *output) {
    int top = job.top + 16 * warp, rows = p.queries - top;
    output +=
        ((job.batch * p.queries + top) * p.heads + job.head) * p.valueSize;
    auto getSlot = [&](unsigned block, int row) -> Slot & {
      return jobs.slots[block * Tiles::kQueries + 16 * warp + 8 * row +
                        threadIdx.x % 32 / 4];
    };
    bool isShared = !Tiles::kBiased && jobs.slots;
    if (isShared && job.first > 0) {
      float2 earlier[] = {getSlot(blockIdx.x - 1, 0).receive(),
                          getSlot(blockIdx.x - 1, 1).receive()};
      softmax.merge(p, sums, earlier, output, rows, p.valueSize);
    }
    softmax.store(p, sums, output, rows, p.valueSize);
    if (isShared && job.end < jobs.shares.length)
#pragma unroll
      for (int row = 0; row < 2; ++row)
        getSlot(blockIdx.x, row)
            .send({softmax.getMaximum(row), softmax.getTotal(row)},
                  threadIdx.x % 4 == 0);
  }

  __device__ void score() {
    shared.keyRing.await(tiles);
    startScores<T>(scores, shared.queries, warp / 4 * 64,
                   shared.keys[tiles % 2]);
  }

  /// Leaves the tile's weights in `scores`.
  template <int Pending>
  __device__ void finishScores(int tile, WarpSoftmax<1> &softmax) {
    awaitProducts<Pending>(scores);
    shared.keyRing.release(tiles);
    auto end = [&](int row) {
      int keys = p.keys, seen = jobs.diagonal + job.top + 16 * warp + row + 1;
      return (p.causal ? min(keys, seen) : keys) - tile * kKeys;
    };
    bool isCut = end(0) < kKeys;
    if constexpr (Tiles::kBiased) {
      // A row that is cut off whole could keep an extreme maximum.
      if (job.isBiased(tile) || isCut) {
        if (job.isBiased(tile))
          addBias();
        else
          forEachPair(scores, [&](int, int, float &a, float &b) {
            a *= float(p.scale), b *= float(p.scale);
          });
        if (isCut)
          softmax.mask(scores, end);
        return softmax.exponentiate(scores, 1, /*extreme=*/true);
      }
    } else if (isCut) {
      softmax.mask(scores, end);
    }
    softmax.exponentiate(scores, p.scale, /*extreme=*/false);
  }

  /// scores = scores * scale + bias.
  __device__ void addBias() {
    int row = p.biasStrides[0][2] ? 16 * warp + threadIdx.x % 16 : 0;
    float scale = p.scale;
    shared.biasRing.await(biases);
    combineWith<T>(
        scores[0], shared.biases[biases % 2], row,
        [&](float score, float term) { return fmaf(score, scale, term); });
    shared.biasRing.release(biases++);
  }

  template <typename Sums>
  __device__ void startSums(Sums &sums, unsigned n) {
    shared.valueRing.await(n);
    weights.startAdding(sums, shared.values[n % 2]);
  }

  template <typename Sums>
  __device__ void finishSums(Sums &sums, unsigned n) {
    awaitProducts<0>(sums);
    shared.valueRing.release(n);
  }

  Shared<Tiles> &shared;
  const AttentionProblem &p;
  const Jobs &jobs;
  int warp = getWarp();
  Turns<Tiles::kGroups> turns;
  Job job;
  unsigned tiles = 0, biases = 0;
  float scores[1][kKeys / 8][4] = {};
  Weights<T, kKeys> weights;
};

template <typename Tiles>
__global__ void __launch_bounds__(Tiles::kThreads, 1)
    hopperAttention(const __grid_constant__ AttentionProblem p,
                    const __grid_constant__ Tensors tensors,
                    const __grid_constant__ Jobs jobs,
                    typename Tiles::Element *output) {
  auto &shared = getShared<Shared<Tiles>>();
  if (threadIdx.x == 0) {
    shared.queryRing.initialize(Tiles::kWarps);
    for (auto *ring : {&shared.keyRing, &shared.valueRing, &shared.biasRing})
      ring->initialize(Tiles::kWarps);
  }
  __syncthreads();
  awaitEarlierKernels();
  if (Tiles::isFeeder()) {
    Tiles::giveRegisters();
    if (getWarp() == Tiles::kWarps)
      Feeder<Tiles>(shared, p, tensors, jobs).run();
  } else {
    Tiles::takeRegisters();
    Warp<Tiles>(shared, p, jobs).run(output);
  }
}

template <typename Tiles>
cudaError_t launch(const AttentionProblem &p, const AttentionOperands &o,
                   Workspace workspace, cudaStream_t stream) {
  using T = typename Tiles::Element;
  Tensors tensors;
  if (!tensors.describeAll(p, o, Tiles::kQueries, Tiles::kKeys))
    return cudaErrorNotSupported;
  int64_t keyBytes =
      p.keyHeads * p.keys * (p.headSize + p.valueSize) * sizeof(T);
  HeadOrder order(p.batch * p.heads, ceilDiv(p.queries, Tiles::kQueries),
                  ceilDiv(keyBytes, p.heads));
  unsigned count = order.size(), resident = countMultiprocessors();
  Jobs jobs{order, {count, std::min(count, resident)}};
  jobs.diagonal = std::min(p.getDiagonal(), p.keys);

  if constexpr (Tiles::kBiased) {
    const int64_t *s = p.biasStrides[0];
    int64_t batch = s[0] ? p.batch : 1,
            rows = s[2] ? jobs.order.blocksPerHead : 1;
    if (!describe(tensors.bias, o.biases[0],
                  {p.keys, s[2] ? p.queries : 1, s[1] ? p.heads : 1, batch},
                  {s[2], s[1], s[0]}, Tiles::kQueries))
      return cudaErrorNotSupported;
    jobs.isBatchInner = s[0] == 0 && s[1] != 0;
    int64_t tiles = batch * rows * ceilDiv(p.keys, Tiles::kKeys);
    if (s[1] == 0 && (p.heads > 1 || s[2] == 0) && tiles <= workspace.bytes) {
      auto *findings = static_cast<uint8_t *>(workspace.data);
      survey<Tiles><<<tiles, s[2] ? kBlockThreads : 32, 0, stream>>>(
          p, static_cast<const T *>(o.biases[0]), rows, findings);
      jobs.findings = findings;
    }
  }

  // A block that stays fetches its next job during this one. But if long jobs
  // differ in length, the hardware spreads them better.
  if ((p.causal || jobs.findings) && p.keys > 8 * Tiles::kKeys)
    jobs.shares = {count, count};
  int64_t slotBytes = resident * Tiles::kQueries * sizeof(Slot);
  if (canShareKeys(p) && slotBytes <= workspace.bytes &&
      jobs.shares.share(ceilDiv(p.keys, Tiles::kKeys), resident)) {
    jobs.slots = static_cast<Slot *>(workspace.data);
    cudaMemsetAsync(jobs.slots, ~0, slotBytes, stream);
  }
  return launchEarly<Shared<Tiles>>(hopperAttention<Tiles>, jobs.shares.blocks,
                                    Tiles::kThreads, stream, p, tensors, jobs,
                                    static_cast<T *>(o.output));
}

template <typename T>
auto chooseLaunch(const AttentionProblem &p) {
  int64_t features = std::max(p.headSize, p.valueSize);
  if (p.numBiases)
    return features <= 64    ? launch<Tiling<T, 64, true>>
           : features <= 128 ? launch<Tiling<T, 128, true>>
                             : launch<Tiling<T, 256, true>>;
  return features <= 32    ? launch<Tiling<T, 32, false>>
         : features <= 64  ? launch<Tiling<T, 64, false>>
         : features <= 80  ? launch<Tiling<T, 80, false>>
         : features <= 96  ? launch<Tiling<T, 96, false>>
         : features <= 128 ? launch<Tiling<T, 128, false>>
                           : launch<Tiling<T, 256, false>>;
}

} // namespace

cudaError_t launchHopperAttention(const AttentionProblem &p,
                                  const AttentionOperands &o,
                                  Workspace workspace, cudaStream_t stream) {
  auto launch = p.type == DType::F16 ? chooseLaunch<__half>(p)
                                     : chooseLaunch<__nv_bfloat16>(p);
  return launch(p, o, workspace, stream);
}

} // namespace autochunk::rt::cuda
