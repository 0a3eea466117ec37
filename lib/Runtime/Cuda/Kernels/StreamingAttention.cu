//===- StreamingAttention.cu - Attention that never stores scores ---------===//
//
// A block of four warps owns some queries of one head, and streams tiles of
// keys and values through shared memory, two stages deep. Scores live in
// registers, under an online softmax (as in Dao's FlashAttention-2). A head is
// padded with zeros to the next size for which there is a kernel.
//
// With small heads the exponentials bound the time, and not the products.
//
//===----------------------------------------------------------------------===//

#include "WarpSoftmax.cuh"

namespace autochunk::rt::cuda {
namespace {

constexpr int kWarps = 4, kThreads = 32 * kWarps;

/// Exact asks for f32's accuracy, where T is float.
/// Short is for so few queries that two bands to a warp would leave warps idle.
template <typename T, int Features, bool Exact, bool Short = false>
struct Tiling {
  using Element = T;
  static constexpr int kFeatures = Features;
  static constexpr bool kExact = Exact;
  /// The elements in 16 bytes.
  static constexpr int kVector = kVectorBytes / sizeof(T);
  /// A warp owns this many bands of 16 queries.
  static constexpr int kBands =
      !Short && Features <= (kIsHalf<T> ? 64 : 16) ? 2 : 1;
  /// Small heads need many warps on a multiprocessor to hide their latencies.
  static constexpr int minBlocks(bool plain) {
    constexpr int kRowBytes = Features * sizeof(T);
    if (Short)
      return kRowBytes > 64 ? 4 : 5;
    if (Exact || kRowBytes > 64)
      return 2;
    return plain && kRowBytes <= 32 ? 4 : 3;
  }
  static constexpr int kWarpQueries = 16 * kBands;
  static constexpr int kQueries = kWarps * kWarpQueries;
  static constexpr int kKeys = !kIsHalf<T> && Features == 64 ? 32 : 64;
  /// Rows are padded, to spread a column over the banks of shared memory.
  static constexpr int kPitch = Features + kVector, kBiasPitch = kKeys + 8;
  /// A stage holds a tile of keys and then one of values.
  static constexpr int kStage = 2 * kKeys * kPitch;
  static_assert(kQueries <= 2 * kKeys, "queries pass through one stage");

  /// The rows that a warp keeps of a bias.
  __host__ __device__ static int biasRows(const AttentionProblem &p, int bias) {
    if (bias >= p.numBiases)
      return 0;
    return p.biasStrides[bias][2] == 0 ? 1 : kWarpQueries;
  }
};

/// Which operands can be copied 16 bytes at a time.
struct Vectorizable {
  bool query, key, value, biases[2];
};

/// A matrix in global memory, which reads as zero past its edges.
template <typename T>
struct Matrix {
  const T *data;
  int64_t rowStride, columnStride;
  int rows, columns;
  bool vectorizable;
};

/// Starts to copy the tile at (top, left) to shared memory. `thread` is one of
/// the Threads that share the work.
template <int Rows, int Columns, int Pitch, int Threads, typename T>
__device__ void fetchTile(T *tile, const Matrix<T> &matrix, int top, int left,
                          int thread) {
  constexpr int kVector = kVectorBytes / sizeof(T);
  constexpr int kAcross = Columns / kVector, kDown = Threads / kAcross;
  int row = thread / kAcross, column = thread % kAcross * kVector;
  int width = max(0, min(matrix.columns - left - column, kVector));
  const T *from = matrix.data + (top + row) * matrix.rowStride;
  tile += row * Pitch + column;
  if (Rows < kDown && row >= Rows)
    return;
  if (matrix.vectorizable) {
    from += left + column;
    int rows = width ? matrix.rows - top - row : 0;
#pragma unroll
    for (int down = 0; down < Rows; down += kDown)
      copyAsync(tile + down * Pitch,
                down < rows ? from + down * matrix.rowStride : matrix.data,
                down < rows ? width * sizeof(T) : 0);
    return;
  }
  from += (left + column) * matrix.columnStride;
#pragma unroll 1
  for (int down = 0; down < Rows; down += kDown) {
    int count = top + row + down < matrix.rows ? width : 0;
    Vector<T, kVector> values{};
#pragma unroll
    for (int i = 0; i < kVector; ++i)
      if (i < count)
        values.at[i] = from[down * matrix.rowStride + i * matrix.columnStride];
    storeVector(tile + down * Pitch, values);
  }
}

/// Waits until all the block can read the first Rows of a stage. For TF32, each
/// thread first rounds what it fetched.
template <typename Tiles, int Rows>
__device__ void awaitStage(typename Tiles::Element *stage) {
  awaitCopies();
  if constexpr (!kIsHalf<typename Tiles::Element> && !Tiles::kExact) {
    constexpr int kAcross = Tiles::kFeatures / 4, kDown = kThreads / kAcross;
    static_assert(Tiles::kKeys % kDown == 0);
    stage += threadIdx.x / kAcross * Tiles::kPitch + threadIdx.x % kAcross * 4;
#pragma unroll
    for (int down = 0; down < Rows; down += kDown) {
      auto *place =
          reinterpret_cast<Vector<float, 4> *>(stage + down * Tiles::kPitch);
      Vector<float, 4> values = *place;
      for (float &value : values.at)
        value = roundToTF32(value);
      *place = values;
    }
  }
  __syncthreads();
}

/// What a warp holds in registers.
template <typename Tiles>
struct Warp {
  using T = typename Tiles::Element;
  static constexpr int kBands = Tiles::kBands, kPitch = Tiles::kPitch;
  static constexpr int kDepth = 2 * Tiles::kVector;
  static constexpr int kSteps = Tiles::kFeatures / kDepth;
  static constexpr int kKeyGroups = Tiles::kKeys / 8;
  static constexpr int kFeatureGroups = Tiles::kFeatures / 8;
  static constexpr bool kExact = Tiles::kExact;

  uint32_t queries[kBands][kSteps][4];
  float scores[kBands][kKeyGroups][4];
  float sums[kBands][kFeatureGroups][4] = {};
  WarpSoftmax<kBands> softmax;

  __device__ explicit Warp(const T *queryTile) {
#pragma unroll
    for (int band = 0; band < kBands; ++band)
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        loadLhs<kPitch>(queries[band][step],
                        queryTile + band * 16 * kPitch + step * kDepth);
  }

  __device__ void computeScores(const T *keys) {
    forEachPair(scores, [](int, int, float &a, float &b) { a = b = 0; });
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
#pragma unroll
      for (int group = 0; group < kKeyGroups; group += 2) {
        uint32_t k[4];
        loadRhs<kPitch>(k, keys + group * 8 * kPitch + step * kDepth);
#pragma unroll
        for (int band = 0; band < kBands; ++band)
          multiplyAddTwice<T, kExact>(scores[band] + group, queries[band][step],
                                      k);
      }
  }

  /// scores = scores * scale + bias, where a Pitch of zero repeats one row.
  template <int Pitch>
  __device__ void addBias(const T *bias, float scale) {
    forEachPair(scores, [&](int row, int column, float &a, float &b) {
      auto pair =
          *reinterpret_cast<const Vector<T, 2> *>(bias + row * Pitch + column);
      a = fmaf(a, scale, float(pair.at[0]));
      b = fmaf(b, scale, float(pair.at[1]));
    });
  }

  /// Likewise straight from global memory, for a bias that has no vectors.
  __device__ void addBias(const Matrix<T> &bias, int top, int left,
                          float scale) {
    forEachPair(scores, [&](int row, int column, float &a, float &b) {
      const T *line =
          bias.data + min(top + row, bias.rows - 1) * bias.rowStride;
      auto at = [&](int key) {
        return float(
            __ldg(line + min(key, bias.columns - 1) * bias.columnStride));
      };
      a = fmaf(a, scale, at(left + column));
      b = fmaf(b, scale, at(left + column + 1));
    });
  }

  __device__ void addValues(const T *values)
    requires kIsHalf<T>
  {
#pragma unroll
    for (int group = 0; group < kKeyGroups; group += 2) {
      uint32_t weights[kBands][4];
#pragma unroll
      for (int band = 0; band < kBands; ++band)
        packWeights<T>(weights[band], scores[band] + group);
#pragma unroll
      for (int feature = 0; feature < kFeatureGroups; feature += 2) {
        uint32_t v[4];
        loadRhsByDepth<kPitch>(v, values + group * 8 * kPitch + feature * 8);
#pragma unroll
        for (int band = 0; band < kBands; ++band)
          multiplyAddTwice<T, kExact>(sums[band] + feature, weights[band], v);
      }
    }
  }

  /// A lane holds the weights of neighbouring keys, where a TF32 product wants
  /// keys four apart. Reading the values in the same order makes up for it.
  __device__ void addValues(const T *values)
    requires(!kIsHalf<T>)
  {
    // Rounds to nearest. A weight that is NaN has already spoilt its total.
    auto bits = [](float weight) {
      return __float_as_uint(weight) + (kExact ? 0 : 0x1000);
    };
    values += threadIdx.x % 4 * 2 * kPitch + threadIdx.x % 32 / 4;
    accumulate</*Rounded=*/true>(sums, [&](auto &to) {
#pragma unroll
      for (int group = 0; group < kKeyGroups; ++group)
#pragma unroll
        for (int feature = 0; feature < kFeatureGroups; ++feature) {
          const T *v = values + group * 8 * kPitch + feature * 8;
#pragma unroll
          for (int band = 0; band < kBands; ++band) {
            const float *w = scores[band][group];
            multiplyAdd<T, kExact>(
                to[band][feature],
                {bits(w[0]), bits(w[2]), bits(w[1]), bits(w[3])},
                __float_as_uint(v[0]), __float_as_uint(v[kPitch]));
          }
        }
    });
  }
};

/// Plain scores have no bias. And they have a positive scale, which keeps their
/// order and so can wait for the exponential.
template <typename Tiles, bool Plain>
__global__ void __launch_bounds__(kThreads, Tiles::minBlocks(Plain))
    streamingAttention(const __grid_constant__ AttentionProblem p,
                       const __grid_constant__ AttentionOperands operands,
                       const __grid_constant__ Vectorizable vectorizable,
                       int diagonal) {
  using T = typename Tiles::Element;
  constexpr int kKeys = Tiles::kKeys, kQueries = Tiles::kQueries;
  constexpr int kFeatures = Tiles::kFeatures, kPitch = Tiles::kPitch;
  constexpr int kWarpQueries = Tiles::kWarpQueries;
  constexpr int kBiasPitch = Tiles::kBiasPitch;
  extern __shared__ uint4 shared[];
  auto stage = [&](int tile) {
    return reinterpret_cast<T *>(shared) + tile % 2 * Tiles::kStage;
  };

  // The last queries go first: under a causal mask they take longest.
  int queries = p.queries, keys = p.keys, warpIndex = threadIdx.x / 32;
  unsigned blocksPerHead = (queries + kQueries - 1) / kQueries;
  int top = (blocksPerHead - 1 - blockIdx.x % blocksPerHead) * kQueries;
  int warpTop = top + warpIndex * kWarpQueries;
  unsigned head = blockIdx.x / blocksPerHead % unsigned(p.heads);
  unsigned batch = blockIdx.x / blocksPerHead / unsigned(p.heads);
  unsigned keyHead = head / (unsigned(p.heads) / unsigned(p.keyHeads));

  auto tokens = [&](const void *data, const int64_t *strides, unsigned head,
                    int count, int width, bool vectorizable) {
    const T *start =
        static_cast<const T *>(data) + batch * strides[0] + head * strides[2];
    return Matrix<T>{start, strides[1], 1, count, width, vectorizable};
  };
  Matrix<T> query = tokens(operands.query, p.queryStrides, head, queries,
                           p.headSize, vectorizable.query);
  Matrix<T> key = tokens(operands.key, p.keyStrides, keyHead, keys, p.headSize,
                         vectorizable.key);
  Matrix<T> value = tokens(operands.value, p.valueStrides, keyHead, keys,
                           p.valueSize, vectorizable.value);
  auto fetchKeys = [&](int tile) {
    constexpr auto fetch = fetchTile<kKeys, kFeatures, kPitch, kThreads, T>;
    fetch(stage(tile), key, tile * kKeys, 0, threadIdx.x);
    fetch(stage(tile) + kKeys * kPitch, value, tile * kKeys, 0, threadIdx.x);
  };

  // Each warp has its own rows of the biases, so one stage of them is enough.
  int firstRows = Tiles::biasRows(p, 0);
  int allRows = firstRows + Tiles::biasRows(p, 1);
  auto biasTile = [&](int b) {
    return stage(0) + 2 * Tiles::kStage +
           (warpIndex * allRows + b * firstRows) * kBiasPitch;
  };
  auto getBias = [&](int b) {
    const int64_t *s = p.biasStrides[b];
    const T *start =
        static_cast<const T *>(operands.biases[b]) + batch * s[0] + head * s[1];
    return Matrix<T>{start, s[2], s[3], queries, keys, true};
  };
  auto fetchBiases = [&](int tile) {
#pragma unroll 1
    for (int b = 0; b < p.numBiases; ++b) {
      if (!vectorizable.biases[b])
        continue;
      Matrix<T> bias = getBias(b);
      if (bias.rowStride == 0)
        fetchTile<1, kKeys, kBiasPitch, 32>(biasTile(b), bias, 0, tile * kKeys,
                                            threadIdx.x % 32);
      else
        fetchTile<kWarpQueries, kKeys, kBiasPitch, 32>(
            biasTile(b), bias, warpTop, tile * kKeys, threadIdx.x % 32);
    }
  };

  fetchTile<kQueries, kFeatures, kPitch, kThreads>(stage(1), query, top, 0,
                                                   threadIdx.x);
  fetchKeys(0);
  if (!Plain)
    fetchBiases(0);
  awaitStage<Tiles, kQueries>(stage(1));
  Warp<Tiles> warp(stage(1) + warpIndex * kWarpQueries * kPitch);

  float scale = p.scale;
  int visibleKeys = p.causal ? min(keys, diagonal + top + kQueries) : keys;
  for (int tile = 0, left = 0; left < visibleKeys; ++tile, left += kKeys) {
    bool isLast = left + kKeys >= visibleKeys;
    awaitStage<Tiles, 2 * kKeys>(stage(tile));
    if (!isLast)
      fetchKeys(tile + 1);

    if (warpTop >= queries)
      continue;

    auto end = [&](int row) {
      return (p.causal ? min(keys, diagonal + warpTop + row + 1) : keys) - left;
    };
    const T *values = stage(tile) + kKeys * kPitch;
    // After the first tile, plain scores seldom need a new maximum.
    if (Plain && tile > 0 && end(0) >= kKeys) {
      warp.computeScores(stage(tile));
      if (warp.softmax.tryExponentiate(warp.scores, scale)) {
        warp.addValues(values);
        continue;
      }
    }

    warp.computeScores(stage(tile));

    if (!Plain && p.numBiases > 0) {
#pragma unroll 1
      for (int b = 0; b < p.numBiases; ++b) {
        if (!vectorizable.biases[b])
          warp.addBias(getBias(b), warpTop, left, b == 0 ? scale : 1);
        else if (p.biasStrides[b][2] == 0)
          warp.template addBias<0>(biasTile(b), b == 0 ? scale : 1);
        else
          warp.template addBias<kBiasPitch>(biasTile(b), b == 0 ? scale : 1);
      }
      __syncwarp();
      if (!isLast)
        fetchBiases(tile + 1);
    } else if (!Plain) {
      forEachPair(warp.scores, [&](int, int, float &a, float &b) {
        a *= scale;
        b *= scale;
      });
    }
    if (end(0) < kKeys)
      warp.softmax.mask(warp.scores, end);
    warp.softmax.exponentiate(warp.scores, Plain ? scale : 1,
                              /*extreme=*/!Plain);
    warp.softmax.rescale(warp.sums);
    warp.addValues(values);
  }

  int64_t row = (batch * p.queries + warpTop) * p.heads + head;
  warp.softmax.store(p, warp.sums,
                     static_cast<T *>(operands.output) + row * p.valueSize,
                     queries - warpTop, p.valueSize);
}

Vectorizable findVectorizable(const AttentionProblem &p,
                              const AttentionOperands &o) {
  auto aligned = [&](const void *data, const int64_t *strides) {
    int64_t bits = strides[0] | strides[1] | strides[2];
    return commonAlignment(data, bits * byteWidth(p.type)) == kVectorBytes;
  };
  Vectorizable result{aligned(o.query, p.queryStrides),
                      aligned(o.key, p.keyStrides),
                      aligned(o.value, p.valueStrides),
                      {}};
  for (int b = 0; b < p.numBiases; ++b)
    result.biases[b] =
        p.biasStrides[b][3] == 1 && aligned(o.biases[b], p.biasStrides[b]);
  return result;
}

template <typename Tiles, bool Plain>
cudaError_t launchTiles(const AttentionProblem &p,
                        const AttentionOperands &operands,
                        cudaStream_t stream) {
  constexpr auto sharedBytes = [](int biasRows) -> int {
    return (2 * Tiles::kStage + kWarps * biasRows * Tiles::kBiasPitch) *
           sizeof(typename Tiles::Element);
  };
  auto kernel = streamingAttention<Tiles, Plain>;
  unsigned blocks = p.batch * p.heads * ceilDiv(p.queries, Tiles::kQueries);
  int biasRows = Tiles::biasRows(p, 0) + Tiles::biasRows(p, 1);
  if (allowSharedBytes<sharedBytes(2 * Tiles::kWarpQueries)>(kernel))
    kernel<<<blocks, kThreads, sharedBytes(biasRows), stream>>>(
        p, operands, findVectorizable(p, operands),
        std::min(p.getDiagonal(), p.keys));
  return cudaGetLastError();
}

/// Launches the kernel of the first of the sizes that holds a head.
template <typename T, bool Exact, int Features, int... Larger>
cudaError_t launch(const AttentionProblem &p, const AttentionOperands &operands,
                   cudaStream_t stream) {
  if constexpr (sizeof...(Larger) > 0)
    if (std::max(p.headSize, p.valueSize) > Features)
      return launch<T, Exact, Larger...>(p, operands, stream);

  if constexpr (kIsHalf<T> && (Features == 32 || Features == 64))
    if (p.queries <= 16 * kWarps)
      return launchTiles<Tiling<T, Features, Exact, /*Short=*/true>, false>(
          p, operands, stream);
  using Tiles = Tiling<T, Features, Exact>;
  return p.numBiases == 0 && float(p.scale) > 0
             ? launchTiles<Tiles, true>(p, operands, stream)
             : launchTiles<Tiles, false>(p, operands, stream);
}

} // namespace

cudaError_t launchStreamingAttention(const AttentionProblem &p,
                                     const AttentionOperands &operands,
                                     cudaStream_t stream) {
  if (p.type == DType::F16)
    return launch<__half, false, 16, 32, 64, 128>(p, operands, stream);
  if (p.type == DType::BF16)
    return launch<__nv_bfloat16, false, 16, 32, 64, 128>(p, operands, stream);
  if (p.allowTF32)
    return launch<float, false, 8, 32, 64>(p, operands, stream);
  return launch<float, true, 8, 32, 64>(p, operands, stream);
}

} // namespace autochunk::rt::cuda
