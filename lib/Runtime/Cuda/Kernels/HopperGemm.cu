//===- HopperGemm.cu - Products with any epilogue, on sm_90a --------------===//
//
// Blocks stay resident, in clusters of two whose tiles lie one above the other.
// Each fetches half of the right operand for both. A block's two warpgroups
// either share a tile, or take turns: one finishes its tile while the other
// multiplies the next, which hides the epilogue of a shallow product.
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
  /// How many tiles of terms there are, and of the result for a cluster.
  unsigned steps, down, across;

  __host__ __device__ unsigned countTiles() const { return down * across; }

  /// The row and column at which this block's part of a tile begins. Tiles that
  /// run together lie in a few rows and columns, and so share their operands.
  template <typename Tiles>
  __device__ int2 locate(unsigned tile) const {
    constexpr unsigned kStrip = 8;
    unsigned first = tile / (kStrip * across) * kStrip;
    unsigned height = min(kStrip, down - first);
    tile -= first * across;
    return {int((first + tile % height) * 2 + blockIdx.x % 2) * kRows,
            int(tile / height) * Tiles::kColumns};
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

/// Starts to fetch this block's half of the right operand, for one tap.
template <typename Tiles>
__device__ void fetchRhs(typename Tiles::Rhs &rhs, const CUtensorMap &tensor,
                         int term, int left, int tap, Barrier &full) {
  constexpr int kHalf = Tiles::kColumns / 2;
  int mine = blockIdx.x % 2 * kHalf;
  if constexpr (Tiles::kWay == RowIs::Column)
    copyBoxToPair(rhs.boxes[0][mine], tensor, {term, left + mine, tap}, full);
  else
    for (int column = mine; column < mine + kHalf; column += kBoxColumns)
      copyBoxToPair(rhs.boxes[column / kBoxColumns], tensor,
                    {left + column, term}, full);
}

template <typename Tiles>
__device__ void feedTiles(Shared<Tiles> &shared, const Tensors &tensors,
                          const Product &product) {
  const Windows &w = product.windows;
  unsigned n = 0;
  for (unsigned tile = blockIdx.x / 2; tile < product.countTiles();
       tile += gridDim.x / 2) {
    auto [top, left] = product.locate<Tiles>(tile);
    int4 at = w.locate(top);
    for (int y = 0, tap = 0; y < w.size.y; ++y)
      for (int x = 0; x < w.size.x; ++x, ++tap)
        for (at.x = 0; at.x < product.depth; at.x += kTerms, ++n) {
          auto &stage = shared.stages[n % Tiles::kStages];
          Barrier &full = shared.ring.fill(n, sizeof(stage));
          if (w.count.x == 0)
            copyBox(&stage.lhs, tensors.lhs, {at.x, top}, full);
          else
            copyWindows(&stage.lhs, tensors.lhs, at,
                        {x * w.dilation.x, y * w.dilation.y}, full);
          fetchRhs<Tiles>(stage.rhs, tensors.rhs, at.x, left, tap, full);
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
      int2 corner = product.locate<Tiles>(tile);
      top = corner.x + getGroupTop() + warp % 4 * 16, left = corner.y;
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
              int4{left + box * kBoxColumns, top + 64 * band});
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
    return static_cast<const float *>(e.gate) +
           unsigned(min(row, int(e.rows) - 1)) / unsigned(e.gating.repeats) *
               e.columns;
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
  int top, left;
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
  product.down = ceilDiv(e.rows, 2 * kRows);
  product.across = ceilDiv(e.columns, Tiles::kColumns);

  Tensors tensors;
  auto matrix = [](CUtensorMap &map, const void *data, int64_t rows,
                   int64_t columns, int64_t pitch, unsigned boxRows) {
    return describe(map, data, {columns, rows, 1, 1}, {pitch}, boxRows);
  };
  bool isDescribed =
      (g.convolution
           ? describeWindows(tensors.lhs, g.lhs, *g.convolution, kRows)
           : matrix(tensors.lhs, g.lhs, e.rows, g.depth, g.lhsPitch, kRows)) &&
      (g.isRhsColumnMajor
           ? describe(tensors.rhs, g.rhs, {g.depth, e.columns, taps, 1},
                      {g.rhsPitch, g.depth}, Tiles::kColumns / 2)
           : matrix(tensors.rhs, g.rhs, g.depth, e.columns, g.rhsPitch,
                    kTerms)) &&
      matrix(tensors.output, e.output, e.rows, e.columns, e.outputPitch, 16) &&
      (product.staged == Staged::Nothing ||
       matrix(tensors.staged, e.residual ? e.residual : e.gate, e.rows,
              e.columns, e.residual ? e.residualPitch : e.columns, 16));
  if (!isDescribed)
    return cudaErrorNotSupported;
  unsigned clusters =
      std::min(product.countTiles(), countMultiprocessors() / 2);
  return launchEarly<Shared<Tiles>>(hopperGemm<Tiles>, 2 * clusters,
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
