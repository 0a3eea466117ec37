//===- HopperGemm.cu - Products with any epilogue, on sm_90a --------------===//
//
// Blocks stay resident, in clusters of two with neighbouring tiles. Each
// fetches half of the operand that they share. A block's two warpgroups either
// share a tile, or take turns: one finishes its tile while the other multiplies
// the next, which hides the epilogue of a shallow product.
//
// A warp finishes its rows in shared memory of its own. The copy engine brings
// a residual or a gate there during the product, and takes the result away. It
// also gathers the windows of a convolution, which is then a product too.
//
//===----------------------------------------------------------------------===//

#include "Results.cuh"

namespace autochunk::rt::cuda {
namespace {

using Block = Roles<2>;
constexpr int kRows = 128, kTerms = kBoxColumns;

template <typename T, RowIs Way, bool Alternates>
struct Tiling {
  using Element = T;
  static constexpr RowIs kWay = Way;
  static constexpr bool kAlternates = Alternates;
  /// A warpgroup has kBands of 64 rows.
  static constexpr int kBands = Alternates ? 2 : 1, kColumns = 256 / kBands;
  static constexpr int kStages = Alternates ? 5 : 3;
  using Rhs = std::conditional_t<Way == RowIs::Term, Tile<kTerms, kColumns>,
                                 Tile<kColumns, kTerms>>;
};

struct Tensors {
  /// `staged` is the residual, or a gate that is as large.
  CUtensorMap lhs, rhs, staged, output;
};

/// What the epilogue does with the staged operand.
enum class Staged : uint8_t { Nothing, AddFirst, AddLast, Multiply };

/// Those of a convolution. A plain product has one tap, and a count of zero.
struct Windows {
  int2 count = {}, size = {1, 1}, stride = {}, dilation = {}, padding = {};

  /// Where the window for a row of the result begins, in the copy engine's
  /// terms.
  __device__ int4 locate(unsigned row) const {
    if (count.x == 0)
      return {};
    unsigned line = row / count.x;
    return {0, int(row % count.x) * stride.x - padding.x,
            int(line % count.y) * stride.y - padding.y, int(line / count.y)};
  }
};

struct Product {
  Epilogue epilogue;
  Windows windows;
  Staged staged;
  /// The terms of one tap.
  int depth;
  /// Whether a cluster's tiles lie side by side, or one above the other.
  bool isAbreast;
  /// How many tiles of terms there are, and of one result for a cluster.
  unsigned steps, down, across, batch;

  __host__ __device__ unsigned countTiles() const {
    return batch * down * across;
  }

  /// The column, row and matrix at which this block's part of a tile begins.
  /// Tiles that run together lie in a few rows and columns, and so share their
  /// operands.
  template <typename Tiles>
  __device__ int3 locate(unsigned tile) const {
    unsigned strip = isAbreast ? 16 : 8;
    unsigned first = tile / (strip * across) * strip;
    unsigned height = min(strip, batch * down - first);
    tile -= first * across;
    unsigned line = first + tile % height, x = tile / height, y = line % down;
    if (isAbreast)
      x = 2 * x + blockIdx.x % 2;
    else
      y = 2 * y + blockIdx.x % 2;
    return {int(x) * Tiles::kColumns, int(y) * kRows, int(line / down)};
  }
};

template <typename Tiles>
struct Shared {
  struct Stage {
    Tile<kRows, kTerms> lhs;
    typename Tiles::Rhs rhs;
  } stages[Tiles::kStages];
  Tile<16, Tiles::kColumns> results[Block::kWarps][Tiles::kBands];
  Ring<Tiles::kStages> ring;
  Barrier hasStaged[Block::kWarps];
};

/// Starts to fetch the half of the right operand from `first` on, for one tap.
template <typename Tiles, auto Copy>
__device__ void fetchRhs(typename Tiles::Rhs &rhs, const CUtensorMap &tensor,
                         int term, int left, int first, int tap,
                         Barrier &full) {
  if constexpr (Tiles::kWay == RowIs::Column)
    Copy(rhs.boxes[0][first], tensor, {term, left + first, tap}, full);
  else
    for (int column = first; column < first + Tiles::kColumns / 2;
         column += kBoxColumns)
      Copy(rhs.boxes[column / kBoxColumns], tensor, {left + column, term},
           full);
}

template <typename Tiles>
__device__ void feedTiles(Shared<Tiles> &shared, const Tensors &tensors,
                          const Product &product) {
  constexpr int kHalf = Tiles::kColumns / 2;
  const Windows &w = product.windows;
  int side = blockIdx.x % 2;
  unsigned n = 0;
  for (unsigned tile = blockIdx.x / 2; tile < product.countTiles();
       tile += gridDim.x / 2) {
    auto [left, top, matrix] = product.locate<Tiles>(tile);
    int4 at = w.locate(top);
    for (int y = 0, tap = 0; y < w.size.y; ++y)
      for (int x = 0; x < w.size.x; ++x, ++tap)
        for (at.x = 0; at.x < product.depth; at.x += kTerms, ++n) {
          auto &stage = shared.stages[n % Tiles::kStages];
          Barrier &full = shared.ring.fill(n, sizeof(stage));
          if (product.isAbreast) {
            int row = side * kRows / 2;
            copyBoxToPair(stage.lhs.boxes[0][row], tensors.lhs,
                          {at.x, top + row, matrix}, full);
            for (int first : {0, kHalf})
              fetchRhs<Tiles, copyBox>(stage.rhs, tensors.rhs, at.x, left,
                                       first, tap, full);
            continue;
          }
          if (w.count.x == 0)
            copyBox(&stage.lhs, tensors.lhs, {at.x, top, matrix}, full);
          else
            copyWindows(&stage.lhs, tensors.lhs, at,
                        {x * w.dilation.x, y * w.dilation.y}, full);
          fetchRhs<Tiles, copyBoxToPair>(stage.rhs, tensors.rhs, at.x, left,
                                         side * kHalf, tap, full);
        }
  }
}

/// One of the warps that compute.
template <typename Tiles>
class Warp {
  using T = typename Tiles::Element;
  static constexpr int kBands = Tiles::kBands, kColumns = Tiles::kColumns;
  /// Of a block's tiles, a warpgroup takes one in this many.
  static constexpr int kPeriod = Tiles::kAlternates ? 2 : 1;

public:
  __device__ Warp(Shared<Tiles> &shared, const Tensors &tensors,
                  const Product &product)
      : shared(shared), tensors(tensors), product(product), turns(warp / 4) {}

  __device__ void run() {
    for (unsigned i = warp / 4 % kPeriod;; i += kPeriod) {
      unsigned tile = blockIdx.x / 2 + i * (gridDim.x / 2);
      if (tile >= product.countTiles())
        break;
      int3 corner = product.locate<Tiles>(tile);
      top = corner.y + getGroupTop() + warp % 4 * 16;
      left = corner.x, matrix = corner.z;
      fetchRows();
      multiply(i * product.steps);
      finish(/*phase=*/i / kPeriod);
    }
    awaitStoredBoxes();
  }

private:
  __device__ int getGroupTop() const {
    return Tiles::kAlternates ? 0 : warp / 4 * 64;
  }

  /// Calls `visit(box, at)` on each box of this warp's results.
  template <typename Visit>
  __device__ void forEachBox(Visit visit) {
#pragma unroll
    for (int band = 0; band < kBands; ++band)
#pragma unroll
      for (int box = 0; box < kColumns / kBoxColumns; ++box)
        visit(shared.results[warp][band].boxes[box],
              int4{left + box * kBoxColumns, top + 64 * band, matrix});
  }

  __device__ void multiply(unsigned first) {
    // By then the last results have left, unless the product is shallow.
    unsigned stagingStep = Tiles::kAlternates ? 0 : min(2U, product.steps - 1);
    if (Tiles::kAlternates)
      turns.await();
    for (unsigned step = 0, n = first; step < product.steps; ++step, ++n) {
      auto &stage = shared.stages[n % Tiles::kStages];
      shared.ring.await(n);
      beginProducts();
#pragma unroll
      for (int band = 0; band < kBands; ++band)
        startProduct<T, Tiles::kWay>(sums[band], stage.lhs,
                                     getGroupTop() + 64 * band, stage.rhs,
                                     step > 0);
      commitProducts();
      if (step == stagingStep)
        fetchStaged();
      awaitProducts<1>();
      if (step > 0)
        shared.ring.releaseInPair(n - 1);
    }
    if (Tiles::kAlternates)
      turns.pass();
    awaitProducts<0>(sums);
    shared.ring.releaseInPair(first + product.steps - 1);
  }

  __device__ void fetchStaged() {
    if (product.staged != Staged::Nothing && lane == 0) {
      awaitStoredBoxes();
      shared.hasStaged[warp].arriveExpecting(sizeof(shared.results[warp]));
      forEachBox([&](void *box, int4 at) {
        copyBox(box, tensors.staged, at, shared.hasStaged[warp]);
      });
    }
    __syncwarp();
  }

  /// sum = combine(sum, its element of the staged operand).
  template <typename Combine>
  __device__ void combineStaged(Combine combine) {
#pragma unroll
    for (int band = 0; band < kBands; ++band)
      combineWith<T>(sums[band], shared.results[warp][band], lane % 16,
                     combine);
  }

  /// The gate's row for that of the result.
  __device__ const float *getGateRow(int row) const {
    const Epilogue &e = product.epilogue;
    row = matrix * int(e.rows) + min(row, int(e.rows) - 1);
    return static_cast<const float *>(e.gate) +
           unsigned(row) / unsigned(e.gating.repeats) * e.columns;
  }

  /// Starts to load the bias and the gate's row, which `finish` would wait for.
  __device__ void fetchRows() {
    const Epilogue &e = product.epilogue;
    if (e.bias)
      bias.load(static_cast<const T *>(e.bias) + left, e.columns - left);
    if (e.gate && product.staged != Staged::Multiply)
      gate.load(getGateRow(top) + left, e.columns - left);
  }

  __device__ void multiplyByGate() {
    auto multiply = [](float sum, float factor) { return sum * factor; };
    int rows = 64 * kBands - 48;
    if (getGateRow(top) == getGateRow(top + rows - 1))
      return gate.combine(sums, multiply);
    int last = int(product.epilogue.columns) - 2;
    forEachPair(sums, [&](int row, int column, float &a, float &b) {
      const float *line = getGateRow(top + row / 16 * 64 + row % 16);
      auto factors =
          *reinterpret_cast<const float2 *>(line + min(left + column, last));
      a *= factors.x, b *= factors.y;
    });
  }

  __device__ void finish(unsigned phase) {
    const Epilogue &e = product.epilogue;
    auto add = [](float sum, float term) { return sum + term; };
    if (e.bias)
      bias.combine(sums, add);
    if (product.staged != Staged::Nothing)
      shared.hasStaged[warp].await(phase);
    if (product.staged == Staged::AddFirst)
      combineStaged(add);
    activateSums<T>(sums, e.activator);
    if (product.staged == Staged::Multiply)
      combineStaged([](float sum, float factor) { return sum * factor; });
    else if (e.gate)
      multiplyByGate();
    if (product.staged == Staged::AddLast)
      combineStaged(add);
    store();
  }

  __device__ void store() {
    awaitStoredBoxes();
    __syncwarp();
#pragma unroll
    for (int band = 0; band < kBands; ++band)
      storeBand<T>(sums[band], shared.results[warp][band], lane % 16);
    publishShared();
    __syncwarp();
    if (lane == 0)
      forEachBox(
          [&](void *box, int4 at) { storeBox(tensors.output, at, box); });
    __syncwarp();
  }

  Shared<Tiles> &shared;
  const Tensors &tensors;
  const Product &product;
  int warp = getWarp(), lane = threadIdx.x % 32;
  Turns<2> turns;
  /// Where this warp's first band lies in the result.
  int top, left, matrix;
  Row<T, kColumns> bias;
  Row<float, kColumns> gate;
  float sums[kBands][kColumns / 8][4] = {};
};

template <typename Tiles>
__global__ void __cluster_dims__(2) __launch_bounds__(Block::kThreads, 1)
    hopperGemm(const __grid_constant__ Tensors tensors,
               const __grid_constant__ Product product) {
  auto &shared = getShared<Shared<Tiles>>();
  if (threadIdx.x == 0) {
    shared.ring.initialize(Tiles::kAlternates ? Block::kWarps
                                              : 2 * Block::kWarps);
    for (Barrier &barrier : shared.hasStaged)
      barrier.initialize(1);
  }
  syncCluster();
  awaitEarlierKernels();

  // Neither block may end while the other can still write to it.
  if (Block::isFeeder()) {
    Block::giveRegisters();
    if (threadIdx.x == 32 * Block::kWarps)
      feedTiles(shared, tensors, product);
    __syncwarp();
    syncCluster();
  } else {
    Block::takeRegisters();
    Warp<Tiles>(shared, tensors, product).run();
    syncCluster();
  }
}

template <typename Tiles>
cudaError_t launch(const HopperGemm &g, cudaStream_t stream) {
  const Epilogue &e = g.epilogue;
  Product product{e};
  if (e.residual)
    product.staged = e.gate ? Staged::AddLast : Staged::AddFirst;
  else if (e.gate && e.gating.type == e.type)
    product.staged = Staged::Multiply;
  if (const ConvProblem *p = g.convolution) {
    auto pair = [](const int64_t *sizes) {
      return int2{int(sizes[1]), int(sizes[0])};
    };
    product.windows = {pair(p->output), pair(p->window), pair(p->strides),
                       pair(p->dilations), pair(p->padLow)};
  }
  int taps = product.windows.size.x * product.windows.size.y;
  product.depth = g.depth;
  product.steps = taps * ceilDiv(g.depth, kTerms);
  product.batch = g.batch.size;
  // Tiles abreast read more, but an odd number of rows may save them a wave.
  int64_t down = ceilDiv(e.rows, kRows),
          across = ceilDiv(e.columns, Tiles::kColumns);
  unsigned clusters = countMultiprocessors() / 2;
  auto countWaves = [&](int64_t pairs) {
    return ceilDiv(g.batch.size * pairs, clusters);
  };
  product.isAbreast =
      !g.convolution && countWaves(down * ceilDiv(across, 2)) <
                            countWaves(ceilDiv(down, 2) * across);
  product.down = product.isAbreast ? down : ceilDiv(down, 2);
  product.across = product.isAbreast ? ceilDiv(across, 2) : across;

  Tensors tensors;
  auto describeBatch = [&](CUtensorMap &map, const void *data, int64_t columns,
                           int64_t pitch, int64_t stride, int boxRows) {
    return describe(map, data, {columns, e.rows, g.batch.size, 1},
                    {pitch, stride}, boxRows);
  };
  bool isDescribed =
      (g.convolution
           ? describeWindows(tensors.lhs, g.lhs, *g.convolution, kRows)
           : describeBatch(tensors.lhs, g.lhs, g.depth, g.lhsPitch,
                           g.batch.lhsStride,
                           product.isAbreast ? kRows / 2 : kRows)) &&
      (g.isRhsColumnMajor
           ? describe(tensors.rhs, g.rhs, {g.depth, e.columns, taps, 1},
                      {g.rhsPitch, g.depth}, Tiles::kColumns / 2)
           : describe(tensors.rhs, g.rhs, {e.columns, g.depth, 1, 1},
                      {g.rhsPitch}, kTerms)) &&
      describeBatch(tensors.output, e.output, e.columns, e.outputPitch,
                    g.batch.outputStride, 16) &&
      (product.staged == Staged::Nothing ||
       describeBatch(tensors.staged, e.residual ? e.residual : e.gate,
                     e.columns, e.residual ? e.residualPitch : e.columns,
                     g.batch.outputStride, 16));
  if (!isDescribed)
    return cudaErrorNotSupported;
  return launchEarly<Shared<Tiles>>(
      hopperGemm<Tiles>, 2 * std::min(product.countTiles(), clusters),
      Block::kThreads, stream, tensors, product);
}

template <bool Alternates>
cudaError_t launchEither(const HopperGemm &g, cudaStream_t stream) {
  auto launchFor = [&]<typename T>(T) {
    return g.isRhsColumnMajor
               ? launch<Tiling<T, RowIs::Column, Alternates>>(g, stream)
               : launch<Tiling<T, RowIs::Term, Alternates>>(g, stream);
  };
  return g.epilogue.type == DType::F16 ? launchFor(__half())
                                       : launchFor(__nv_bfloat16());
}

} // namespace

cudaError_t launchWideTiles(const HopperGemm &g, cudaStream_t stream) {
  return launchEither<false>(g, stream);
}

cudaError_t launchAlternateTiles(const HopperGemm &g, cudaStream_t stream) {
  return launchEither<true>(g, stream);
}

} // namespace autochunk::rt::cuda
