//===- AttentionGradient.cuh - Attention's backward pass ------------------===//
//
// With the weights P = softmax(S) and their gradient dP = dO * V', that of the
// scores is dS = P (dP - D), where D is each row's sum of dO O. Then
//
//   dQ = scale * dS * K,   dK = scale * dS' * Q,   dV = P' * dO.
//
// In the first pass a warpgroup owns 64 queries and streams the keys past them,
// under an online softmax. In the second it owns 64 keys, and streams the
// queries with the statistics that the first has left. Both compute S and dP,
// but nothing is summed across blocks: the bits are always the same.
//
// A pass takes its tiles from a feed, which has:
//
//   getOwned()       the block's two tiles, which come with the first stage
//   await(n)         the n-th stage of its route, once that has come
//   lookAhead(n)     a call for the time in which that stage's products run
//   release(n)       and one for when this warp has read it
//   turns            at the tensor cores: a warpgroup has one from the end of a
//                    softmax until it has started the next scores
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_ATTENTIONGRADIENT_CUH
#define AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_ATTENTIONGRADIENT_CUH

#include "HeadOrder.cuh"
#include "WarpSoftmax.cuh"
#include "Warpgroup.cuh"

namespace autochunk::rt::cuda::backward {

/// The tokens of a tile that is streamed: as many as the registers allow.
template <int Features>
constexpr int kStreamed = 8192 / Features;

/// A query's weights are exp2((score - maximum) * log2(e) - logTotal). Without
/// a bias no score is extreme, and the maximum is folded into the other.
enum Statistic : uint8_t { kMaximum, kLogTotal, kDelta, kStatistics };

template <int Features>
struct Stage {
  Tile<kStreamed<Features>, Features> tiles[2];
  float statistics[kStatistics][kStreamed<Features>];
};

/// Two operands with the same tokens: the queries and the result's gradient, or
/// the keys and the values.
struct Side {
  const void *data[2];
  /// By batch, token and head.
  int64_t strides[2][3];
  int heads, tokens;
};

struct Arguments {
  Arguments(const AttentionGradientProblem &problem,
            const AttentionGradientOperands &operands, Workspace workspace)
      : p(problem.attention), o(operands), rows(problem.countRows()),
        statistics(static_cast<float *>(workspace.data)),
        pitch(roundUp(p.queries, kQueriesOfStatistics)) {
    int64_t row = p.heads * p.headSize;
    const int64_t *q = p.queryStrides, *k = p.keyStrides, *v = p.valueStrides;
    queries = {{o.query, o.gradient},
               {{q[0], q[1], q[2]}, {p.queries * row, row, p.headSize}},
               int(p.heads),
               int(p.queries)};
    keys = {{o.key, o.value},
            {{k[0], k[1], k[2]}, {v[0], v[1], v[2]}},
            int(p.keyHeads),
            int(p.keys)};
    o.bias = p.numBiases ? o.bias : nullptr;
  }

  __device__ float *getStatistics(int batch, int head) const {
    return statistics + (batch * p.heads + head) * kStatistics * pitch;
  }

  AttentionProblem p;
  AttentionGradientOperands o;
  Side queries, keys;
  /// Those of the output.
  int64_t rows;
  /// [batch, head, statistic, query], for this many queries.
  float *statistics;
  int pitch;
};

/// Where a tile begins.
struct Stop {
  int head, token;
};

/// What a block owns, and the tiles that it streams. Those of each head run
/// from the same token to `end`.
struct Route {
  int batch;
  Stop owned, first;
  int end, tiles;

  __device__ Stop after(Stop stop, int tokens) const {
    return stop.token + tokens < end ? Stop{stop.head, stop.token + tokens}
                                     : Stop{stop.head + 1, first.token};
  }
};

template <typename T>
__device__ float loadBias(const Arguments &a, int batch, int head, int query,
                          int key) {
  const int64_t *s = a.p.biasStrides[0];
  return __ldg(static_cast<const T *>(a.o.bias) + batch * s[0] + head * s[1] +
               min(query, int(a.p.queries) - 1) * s[2] +
               min(key, int(a.p.keys) - 1) * s[3]);
}

/// Writes a warp's first `rows` of sums, each times `factor(row)`, from that
/// row of the output on.
template <typename T, int Groups, typename Factor>
__device__ void store(const Arguments &a, float (&sums)[1][Groups][4],
                      int batch, int keyHead, int64_t top, int rows,
                      Factor factor) {
  forEachPair(sums, [&](int row, int, float &x, float &y) {
    x *= factor(row), y *= factor(row);
  });
  int64_t pitch = a.p.keyHeads * a.p.headSize;
  storeSums(sums,
            static_cast<T *>(a.o.output) + (batch * a.rows + top) * pitch +
                keyHead * a.p.headSize,
            pitch, rows, a.p.headSize);
}

/// Starts the scores and the weights' gradient, as two batches.
template <typename T, typename Matrix, typename Feed, typename Tiles>
__device__ void startBoth(Matrix &scores, Matrix &slopes, Feed &feed,
                          Tiles &streamed, int tile) {
  int top = getWarp() / 4 * 64;
  startScores<T>(scores, feed.getOwned()[0], top, streamed[0]);
  startScores<T>(slopes, feed.getOwned()[1], top, streamed[1]);
  feed.turns.pass();
  feed.lookAhead(tile);
}

/// The first pass, in blocks that own so many queries.
template <typename T, int Features, int Owned>
struct QueryPass {
  using Element = T;
  static constexpr int kFeatures = Features, kKeys = kStreamed<Features>;
  static constexpr bool kReadsStatistics = false;

  __host__ __device__ static const Side &getOwned(const Arguments &a) {
    return a.queries;
  }
  __host__ __device__ static const Side &getStreamed(const Arguments &a) {
    return a.keys;
  }

  /// The blocks cover all of the statistics.
  static HeadOrder getOrder(const Arguments &a) {
    const AttentionProblem &p = a.p;
    return {p.batch * p.heads, a.pitch / Owned,
            ceilDiv(2 * p.keyHeads * p.keys * p.headSize * sizeof(T), p.heads)};
  }

  __device__ static Route findRoute(const Arguments &a, HeadOrder order) {
    auto place = order[blockIdx.x];
    int head = place.head % a.queries.heads,
        top = (order.blocksPerHead - 1 - place.block) * Owned;
    int end = a.p.causal ? min(a.keys.tokens, top + Owned) : a.keys.tokens;
    return {int(place.head / a.queries.heads),
            {head, top},
            {head / (a.queries.heads / a.keys.heads), 0},
            end,
            (end + kKeys - 1) / kKeys};
  }

  template <typename Feed>
  __device__ static void run(const Arguments &a, const Route &route,
                             Feed &feed) {
    const AttentionProblem &p = a.p;
    int queries = p.queries, keys = p.keys,
        sharing = a.queries.heads / a.keys.heads;
    int batch = route.batch, head = route.owned.head;
    int warpTop = route.owned.token + 16 * getWarp(), lane = threadIdx.x % 32;

    float deltas[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int query = warpTop + 8 * half + lane / 4, features = p.headSize;
      int64_t start = ((batch * p.queries + query) * p.heads + head) * features;
      const T *result = static_cast<const T *>(a.o.result) + start,
              *gradient = static_cast<const T *>(a.o.gradient) + start;
#pragma unroll 8
      for (int i = lane % 4; i < (query < queries ? features : 0); i += 4)
        deltas[half] += float(result[i]) * float(gradient[i]);
      deltas[half] = sumQuad(deltas[half]);
    }

    WarpSoftmax<1> softmax;
    float scores[1][kKeys / 8][4] = {}, slopes[1][kKeys / 8][4] = {};
    float sums[1][Features / 8][4] = {}, scale = p.scale;
    // A row of dS sums to zero, but for the rounding of O. That corrects D.
    float excess[1][1][4] = {};
    feed.turns.await();
    for (int tile = 0, left = 0; tile < route.tiles; ++tile, left += kKeys) {
      auto &streamed = feed.await(tile).tiles;
      startBoth<T>(scores, slopes, feed, streamed, tile);

      awaitProducts<1>(scores);
      if (a.o.bias)
        forEachPair(scores, [&](int row, int column, float &x, float &y) {
          x = fmaf(x, scale,
                   loadBias<T>(a, batch, head, warpTop + row, left + column));
          y = fmaf(
              y, scale,
              loadBias<T>(a, batch, head, warpTop + row, left + column + 1));
        });
      auto end = [&](int row) {
        return (p.causal ? min(keys, warpTop + row + 1) : keys) - left;
      };
      if (end(0) < kKeys)
        softmax.mask(scores, end);
      softmax.exponentiate(scores, a.o.bias ? 1 : scale, /*extreme=*/a.o.bias);

      awaitProducts<0>(slopes);
      if (softmax.hasNewMaximum()) {
        softmax.rescale(sums);
        softmax.rescale(excess);
      }
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        scores[0][i / 4][i % 4] *= slopes[0][i / 4][i % 4] - deltas[i / 2 % 2];
        excess[0][0][i % 4] += scores[0][i / 4][i % 4];
      }
      Weights<T, kKeys> weights;
      weights.pack(scores);
      feed.turns.await();
      weights.startAdding(sums, streamed[0]);
      awaitProducts<0>(sums);
      feed.release(tile);
    }
    feed.turns.pass();

    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int query = warpTop + 8 * half + lane / 4;
      float total = softmax.getTotal(half);
      float error =
          sumQuad(excess[0][0][2 * half] + excess[0][0][2 * half + 1]);
      bool counts = query < queries && total != 0;
      float maximum = counts ? softmax.getMaximum(half) : 0;
      factors[half] = counts ? scale / total : 0;
      float *statistics = a.getStatistics(batch, head) + query;
      if (lane % 4 == 0) {
        statistics[kMaximum * a.pitch] = maximum;
        statistics[kLogTotal * a.pitch] =
            counts ? log2f(total) + (a.o.bias ? 0 : maximum * kLog2E)
                   : INFINITY;
        statistics[kDelta * a.pitch] =
            deltas[half] + (counts ? error / total : 0);
      }
    }
    store<T>(a, sums, batch, head / sharing,
             head % sharing * p.queries + warpTop, queries - warpTop,
             [&](int row) { return row < 8 ? factors[0] : factors[1]; });
  }
};

/// The second pass, in blocks that own so many keys.
template <typename T, int Features, int Owned>
struct KeyPass {
  using Element = T;
  static constexpr int kFeatures = Features, kQueries = kStreamed<Features>;
  static constexpr bool kReadsStatistics = true;

  __host__ __device__ static const Side &getOwned(const Arguments &a) {
    return a.keys;
  }
  __host__ __device__ static const Side &getStreamed(const Arguments &a) {
    return a.queries;
  }

  static HeadOrder getOrder(const Arguments &a) {
    const AttentionProblem &p = a.p;
    return {p.batch * p.keyHeads, ceilDiv(p.keys, Owned),
            2 * p.heads / p.keyHeads * p.queries * p.headSize * int(sizeof(T))};
  }

  /// It passes through each query head that shares the keys.
  __device__ static Route findRoute(const Arguments &a, HeadOrder order) {
    auto place = order[blockIdx.x];
    int head = place.head % a.keys.heads, top = place.block * Owned;
    int sharing = a.queries.heads / a.keys.heads, end = a.queries.tokens;
    int first = a.p.causal ? top / kQueries * kQueries : 0;
    return {int(place.head / a.keys.heads),
            {head, top},
            {head * sharing, first},
            end,
            sharing * max((end - first + kQueries - 1) / kQueries, 0)};
  }

  template <typename Feed>
  __device__ static void run(const Arguments &a, const Route &route,
                             Feed &feed) {
    const AttentionProblem &p = a.p;
    int keys = p.keys, sharing = a.queries.heads / a.keys.heads;
    int batch = route.batch, keyHead = route.owned.head;
    int warpTop = route.owned.token + 16 * getWarp();

    float ofKeys[1][Features / 8][4] = {}, ofValues[1][Features / 8][4] = {};
    float scale = p.scale, factor = a.o.bias ? kLog2E : scale * kLog2E;
    Stop next = route.first;
    feed.turns.await();
    for (int tile = 0; tile < route.tiles; ++tile) {
      auto &stage = feed.await(tile);
      auto &streamed = stage.tiles;
      auto getPair = [&](Statistic statistic, int column) {
        return *reinterpret_cast<float2 *>(
            &stage.statistics[statistic][column]);
      };
      int head = next.head, left = next.token;
      next = route.after(next, kQueries);
      float scores[1][kQueries / 8][4], slopes[1][kQueries / 8][4];
      startBoth<T>(scores, slopes, feed, streamed, tile);

      awaitProducts<1>(scores);
      if (a.o.bias)
        forEachPair(scores, [&](int row, int column, float &x, float &y) {
          float2 maxima = getPair(kMaximum, column);
          x = fmaf(x, scale,
                   loadBias<T>(a, batch, head, left + column, warpTop + row)) -
              maxima.x;
          y = fmaf(y, scale,
                   loadBias<T>(a, batch, head, left + column + 1,
                               warpTop + row)) -
              maxima.y;
        });
      forEachPair(scores, [&](int, int column, float &x, float &y) {
        float2 logs = getPair(kLogTotal, column);
        x = fastExp2(fmaf(x, factor, -logs.x));
        y = fastExp2(fmaf(y, factor, -logs.y));
      });
      if (p.causal && left < warpTop + 16)
        forEachPair(scores, [&](int row, int column, float &x, float &y) {
          x = left + column < warpTop + row ? 0 : x;
          y = left + column + 1 < warpTop + row ? 0 : y;
        });

      awaitProducts<0>(slopes);
#pragma unroll
      for (int i = 0; i < kQueries / 2; ++i) {
        float2 deltas = getPair(kDelta, i / 4 * 8 + threadIdx.x % 4 * 2);
        float &slope = slopes[0][i / 4][i % 4];
        slope =
            scores[0][i / 4][i % 4] * (slope - (i % 2 ? deltas.y : deltas.x));
      }
      Weights<T, kQueries> weights, gradients;
      weights.pack(scores);
      gradients.pack(slopes);
      feed.turns.await();
      weights.startAdding(ofValues, streamed[1]);
      gradients.startAdding(ofKeys, streamed[0]);
      awaitProducts<0>(ofValues);
      awaitProducts<0>(ofKeys);
      feed.release(tile);
    }
    feed.turns.pass();

    int64_t row = sharing * p.queries + warpTop;
    store<T>(a, ofKeys, batch, keyHead, row, keys - warpTop,
             [&](int) { return scale; });
    store<T>(a, ofValues, batch, keyHead, row + keys, keys - warpTop,
             [](int) { return 1.F; });
  }
};

/// Calls `launch(pass)` for both passes.
template <int Owned, typename Launch>
cudaError_t launchPasses(const AttentionProblem &p, Launch launch) {
  auto launchBoth = [&]<typename T, int Features>() {
    cudaError_t error = launch(QueryPass<T, Features, Owned>());
    return error ? error : launch(KeyPass<T, Features, Owned>());
  };
  auto choose = [&]<typename T>(T) {
    return p.headSize <= 64 ? launchBoth.template operator()<T, 64>()
                            : launchBoth.template operator()<T, 128>();
  };
  return p.type == DType::F16 ? choose(__half()) : choose(__nv_bfloat16());
}

} // namespace autochunk::rt::cuda::backward

#endif // AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_ATTENTIONGRADIENT_CUH
