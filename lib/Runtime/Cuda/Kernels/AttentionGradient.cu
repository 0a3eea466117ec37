//===- AttentionGradient.cu - Attention's backward pass -------------------===//
//
// With the weights P = softmax(S) and their gradient dP = dO * V', that of the
// scores is dS = P (dP - D), where D is each row's sum of dO O. Then
//
//   dQ = scale * dS * K,   dK = scale * dS' * Q,   dV = P' * dO.
//
// In the first pass a block owns 64 queries and streams the keys past them,
// under an online softmax. In the second it owns 64 keys, and streams the
// queries with the statistics that the first has left. Both compute S and dP,
// but nothing is summed across blocks: the bits are always the same.
//
//===----------------------------------------------------------------------===//

#include "HeadOrder.cuh"
#include "WarpSoftmax.cuh"
#include "Warpgroup.cuh"

namespace autochunk::rt::cuda {
namespace {

constexpr int kThreads = 128, kOwned = 64;

/// The tokens of a tile that is streamed: as many as the registers allow.
template <int Features>
constexpr int kStreamed = 8192 / Features;

/// A query's weights are exp2((score - maximum) * log2(e) - logTotal). Without
/// a bias no score is extreme, and the maximum is folded into the other.
enum Statistic : uint8_t { kMaximum, kLogTotal, kDelta, kStatistics };

template <int Features>
struct Shared {
  Tile<kOwned, Features> owned[2];
  Tile<kStreamed<Features>, Features> streamed[2][2];
  float statistics[2][kStatistics][kStreamed<Features>];
};

struct Arguments {
  AttentionProblem p;
  AttentionGradientOperands o;
  /// Those of the result and its gradient, and the rows of the output.
  int64_t packedStrides[3], rows;
  /// [batch, head, statistic, query], for this many queries.
  float *statistics;
  int pitch;
  bool isAligned;
};

/// One head of an operand.
template <typename T>
struct Tokens {
  __device__ Tokens(const Arguments &a, const void *operand,
                    const int64_t *strides, int batch, int head, int count)
      : data(static_cast<const T *>(operand) + batch * strides[0] +
             head * strides[2]),
        stride(strides[1]), count(count), features(a.p.headSize),
        isAligned(a.isAligned) {}

  /// Starts to copy the tokens from `top` on, with zeros past the edges.
  template <int Rows, int Features>
  __device__ void fetch(Tile<Rows, Features> &tile, int top) const {
    constexpr int kAcross = Features / 8, kDown = kThreads / kAcross;
    int row = threadIdx.x / kAcross, column = threadIdx.x % kAcross * 8;
    int rows = column < features ? count - top - row : 0;
    const T *from = data + (top + row) * stride + column;
    uint4 *to = tile.at(row, column);
    if (isAligned) {
#pragma unroll
      for (int down = 0; down < Rows; down += kDown)
        copyAsync(to + 8 * down, down < rows ? from + down * stride : data,
                  down < rows ? kVectorBytes : 0);
      return;
    }
#pragma unroll 1
    for (int i = 0; i < Rows / kDown * 8; ++i) {
      int down = i / 8 * kDown;
      reinterpret_cast<T *>(to + 8 * down)[i % 8] =
          down < rows && column + i % 8 < features ? from[down * stride + i % 8]
                                                   : T(0);
    }
  }

  const T *data;
  int64_t stride;
  int count, features;
  bool isAligned;
};

/// Waits until the block and its products can read all that it has fetched.
__device__ void awaitTiles() {
  awaitCopies();
  publishShared();
  __syncthreads();
}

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

template <typename T, int Features>
__global__ void __launch_bounds__(kThreads, 2)
    gradientOfQueries(const __grid_constant__ Arguments a, HeadOrder order) {
  constexpr int kKeys = kStreamed<Features>;
  auto &shared = getShared<Shared<Features>>();
  const AttentionProblem &p = a.p;
  int queries = p.queries, keys = p.keys,
      sharing = int(p.heads) / int(p.keyHeads);
  auto place = order[blockIdx.x];
  int batch = place.head / int(p.heads), head = place.head % int(p.heads);
  int top = (order.blocksPerHead - 1 - place.block) * kOwned;
  int warpTop = top + 16 * getWarp(), lane = threadIdx.x % 32;

  Tokens<T> key(a, a.o.key, p.keyStrides, batch, head / sharing, keys);
  Tokens<T> value(a, a.o.value, p.valueStrides, batch, head / sharing, keys);
  Tokens<T> gradient(a, a.o.gradient, a.packedStrides, batch, head, queries);
  auto fetch = [&](int tile) {
    key.fetch(shared.streamed[tile % 2][0], tile * kKeys);
    value.fetch(shared.streamed[tile % 2][1], tile * kKeys);
  };
  Tokens<T>(a, a.o.query, p.queryStrides, batch, head, queries)
      .fetch(shared.owned[0], top);
  gradient.fetch(shared.owned[1], top);
  fetch(0);

  float deltas[2] = {};
  Tokens<T> result(a, a.o.result, a.packedStrides, batch, head, queries);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    int query = warpTop + 8 * half + lane / 4;
#pragma unroll 8
    for (int i = lane % 4; i < (query < queries ? result.features : 0); i += 4)
      deltas[half] += float(result.data[query * result.stride + i]) *
                      float(gradient.data[query * result.stride + i]);
    deltas[half] = sumQuad(deltas[half]);
  }

  WarpSoftmax<1> softmax;
  float scores[1][kKeys / 8][4] = {}, slopes[1][kKeys / 8][4] = {};
  float sums[1][Features / 8][4] = {}, scale = p.scale;
  // A row of dS sums to zero, but for the rounding of O. That corrects D.
  float excess[1][1][4] = {};
  int visible = p.causal ? min(keys, top + kOwned) : keys;
  for (int tile = 0, left = 0; left < visible; ++tile, left += kKeys) {
    auto &streamed = shared.streamed[tile % 2];
    awaitTiles();
    startScores<T>(scores, shared.owned[0], 0, streamed[0]);
    startScores<T>(slopes, shared.owned[1], 0, streamed[1]);
    if (left + kKeys < visible)
      fetch(tile + 1);

    awaitProducts<1>(scores);
    if (a.o.bias)
      forEachPair(scores, [&](int row, int column, float &x, float &y) {
        x = fmaf(x, scale,
                 loadBias<T>(a, batch, head, warpTop + row, left + column));
        y = fmaf(y, scale,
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
    weights.startAdding(sums, streamed[0]);
    awaitProducts<0>(sums);
  }

  float factors[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    int query = warpTop + 8 * half + lane / 4;
    float total = softmax.getTotal(half);
    float error = sumQuad(excess[0][0][2 * half] + excess[0][0][2 * half + 1]);
    bool counts = query < queries && total != 0;
    float maximum = counts ? softmax.getMaximum(half) : 0;
    factors[half] = counts ? scale / total : 0;
    float *statistics =
        a.statistics + int64_t(place.head) * kStatistics * a.pitch + query;
    if (lane % 4 == 0) {
      statistics[kMaximum * a.pitch] = maximum;
      statistics[kLogTotal * a.pitch] =
          counts ? log2f(total) + (a.o.bias ? 0 : maximum * kLog2E) : INFINITY;
      statistics[kDelta * a.pitch] =
          deltas[half] + (counts ? error / total : 0);
    }
  }
  store<T>(a, sums, batch, head / sharing, head % sharing * p.queries + warpTop,
           queries - warpTop,
           [&](int row) { return row < 8 ? factors[0] : factors[1]; });
}

template <typename T, int Features>
__global__ void __launch_bounds__(kThreads, 2)
    gradientOfKeys(const __grid_constant__ Arguments a, HeadOrder order) {
  constexpr int kQueries = kStreamed<Features>;
  auto &shared = getShared<Shared<Features>>();
  const AttentionProblem &p = a.p;
  int queries = p.queries, keys = p.keys,
      sharing = int(p.heads) / int(p.keyHeads);
  auto place = order[blockIdx.x];
  int batch = place.head / int(p.keyHeads),
      keyHead = place.head % int(p.keyHeads);
  int top = place.block * kOwned, warpTop = top + 16 * getWarp();

  // The tiles of each query head that shares these keys follow one another.
  int first = p.causal ? top / kQueries * kQueries : 0;
  int nextHead = keyHead * sharing, nextLeft = first;
  int tiles = sharing * max((queries - first + kQueries - 1) / kQueries, 0);
  auto fetch = [&](int stage) {
    Tokens<T>(a, a.o.query, p.queryStrides, batch, nextHead, queries)
        .fetch(shared.streamed[stage][0], nextLeft);
    Tokens<T>(a, a.o.gradient, a.packedStrides, batch, nextHead, queries)
        .fetch(shared.streamed[stage][1], nextLeft);
    int statistic = threadIdx.x / (kQueries / 4),
        query = threadIdx.x % (kQueries / 4) * 4;
    int64_t line = (batch * p.heads + nextHead) * kStatistics + statistic;
    if (statistic < kStatistics)
      copyAsync(&shared.statistics[stage][statistic][query],
                a.statistics + line * a.pitch + nextLeft + query, kVectorBytes);
  };
  if (tiles > 0) {
    Tokens<T>(a, a.o.key, p.keyStrides, batch, keyHead, keys)
        .fetch(shared.owned[0], top);
    Tokens<T>(a, a.o.value, p.valueStrides, batch, keyHead, keys)
        .fetch(shared.owned[1], top);
    fetch(0);
  }

  float ofKeys[1][Features / 8][4] = {}, ofValues[1][Features / 8][4] = {};
  float scale = p.scale, factor = a.o.bias ? kLog2E : scale * kLog2E;
  for (int tile = 0; tile < tiles; ++tile) {
    auto &streamed = shared.streamed[tile % 2];
    auto getPair = [&](Statistic statistic, int column) {
      return *reinterpret_cast<float2 *>(
          &shared.statistics[tile % 2][statistic][column]);
    };
    int head = nextHead, left = nextLeft;
    if ((nextLeft += kQueries) >= queries)
      ++nextHead, nextLeft = first;
    float scores[1][kQueries / 8][4], slopes[1][kQueries / 8][4];
    awaitTiles();
    startScores<T>(scores, shared.owned[0], 0, streamed[0]);
    startScores<T>(slopes, shared.owned[1], 0, streamed[1]);
    if (tile + 1 < tiles)
      fetch((tile + 1) % 2);

    awaitProducts<1>(scores);
    if (a.o.bias)
      forEachPair(scores, [&](int row, int column, float &x, float &y) {
        float2 maxima = getPair(kMaximum, column);
        x = fmaf(x, scale,
                 loadBias<T>(a, batch, head, left + column, warpTop + row)) -
            maxima.x;
        y = fmaf(
                y, scale,
                loadBias<T>(a, batch, head, left + column + 1, warpTop + row)) -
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
      slope = scores[0][i / 4][i % 4] * (slope - (i % 2 ? deltas.y : deltas.x));
    }
    Weights<T, kQueries> weights, gradients;
    weights.pack(scores);
    gradients.pack(slopes);
    weights.startAdding(ofValues, streamed[1]);
    gradients.startAdding(ofKeys, streamed[0]);
    awaitProducts<0>(ofValues);
    awaitProducts<0>(ofKeys);
  }

  int64_t row = sharing * p.queries + warpTop;
  store<T>(a, ofKeys, batch, keyHead, row, keys - warpTop,
           [&](int) { return scale; });
  store<T>(a, ofValues, batch, keyHead, row + keys, keys - warpTop,
           [](int) { return 1.F; });
}

template <typename T, int Features>
void launch(const Arguments &a, cudaStream_t stream) {
  const AttentionProblem &p = a.p;
  auto launchPass = [&](auto kernel, int64_t heads, int64_t owned,
                        int64_t streamed) {
    constexpr int kBytes = kSharedBytes<Shared<Features>>;
    HeadOrder order(p.batch * heads, ceilDiv(owned, kOwned),
                    ceilDiv(2 * streamed * p.headSize * sizeof(T), heads));
    if (allowSharedBytes<kBytes>(kernel))
      kernel<<<order.size(), kThreads, kBytes, stream>>>(a, order);
  };
  launchPass(gradientOfQueries<T, Features>, p.heads, a.pitch,
             p.keyHeads * p.keys);
  launchPass(gradientOfKeys<T, Features>, p.keyHeads, p.keys,
             p.heads * p.queries);
}

} // namespace

cudaError_t launchAttentionGradient(const AttentionGradientProblem &problem,
                                    const AttentionGradientOperands &o,
                                    Workspace workspace, cudaStream_t stream) {
  const AttentionProblem &p = problem.attention;
  int64_t strides = p.headSize, row = p.heads * p.headSize;
  for (int i = 0; i < 3; ++i)
    strides |= p.queryStrides[i] | p.keyStrides[i] | p.valueStrides[i];
  Arguments a{p,
              o,
              {p.queries * row, row, p.headSize},
              problem.countRows(),
              static_cast<float *>(workspace.data),
              int(roundUp(p.queries, kQueriesOfStatistics)),
              commonAlignment(o.query, o.key, o.value, o.gradient,
                              strides * byteWidth(p.type)) == kVectorBytes};
  a.o.bias = p.numBiases ? o.bias : nullptr;
  auto choose = [&]<typename T>(T) {
    return p.headSize <= 64 ? launch<T, 64> : launch<T, 128>;
  };
  (p.type == DType::F16 ? choose(__half()) : choose(__nv_bfloat16()))(a,
                                                                      stream);
  return cudaGetLastError();
}

} // namespace autochunk::rt::cuda
