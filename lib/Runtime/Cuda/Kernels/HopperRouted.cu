//===- HopperRouted.cu - The tiles of a routed product, by warpgroups -----===//
//
// The copy engine cannot gather rows, so every thread fetches as well.
//
//===----------------------------------------------------------------------===//

#include "Routed.cuh"
#include "Warpgroup.cuh"

namespace autochunk::rt::cuda {
namespace {

constexpr int kRows = RoutedTile::kRows, kColumns = 256, kDepth = 64;
/// While one stage is multiplied, the one before may still be, and two load.
constexpr int kThreads = 256, kStages = 4, kAhead = 2, kVector = 8;

template <RowIs Way>
struct Stage {
  Tile<kRows, kDepth> lhs;
  std::conditional_t<Way == RowIs::Column, Tile<kColumns, kDepth>,
                     Tile<kDepth, kColumns>>
      rhs;
};

template <RowIs Way>
struct Shared {
  Stage<Way> stages[kStages];
};

/// Starts to fill `tile`. `locate(i, row, column)` gives the source of this
/// thread's i-th vector, or null for zeros.
template <int Rows, int Columns, typename Locate>
__device__ void fetchTile(Tile<Rows, Columns> &tile, const void *anywhere,
                          Locate locate) {
  constexpr int kAcross = Columns / kVector, kDown = kThreads / kAcross;
  int column = threadIdx.x % kAcross * kVector;
#pragma unroll
  for (int i = 0; i < Rows / kDown; ++i) {
    int row = threadIdx.x / kAcross + i * kDown;
    const void *from = locate(i, row, column);
    copyAsync(tile.at(row, column), from ? from : anywhere,
              from ? kVectorBytes : 0);
  }
}

template <typename T, RowIs Way>
__global__ void __launch_bounds__(kThreads, 1)
    multiplyByWarpgroups(const __grid_constant__ RoutedProblem p,
                         RoutedOperands o, SortedRows sorted) {
  RoutedBlock block = sorted.findBlock(p.n, kColumns);
  if (block.size == 0)
    return;
  auto &stages = getShared<Shared<Way>>().stages;
  int steps = block.route < p.experts ? (p.k - 1) / kDepth + 1 : 0;

  constexpr int kDown = kThreads / (kDepth / kVector);
  const T *lhs[kRows / kDown];
#pragma unroll
  for (int i = 0; i < kRows / kDown; ++i) {
    int row = threadIdx.x / (kDepth / kVector) + i * kDown;
    lhs[i] = row < block.size ? static_cast<const T *>(o.lhs) +
                                    block.rows[row] / int(p.sharing) * p.k
                              : nullptr;
  }
  const T *rhs = static_cast<const T *>(o.rhs) + block.route * p.rhsStrides[0] +
                 block.firstColumn * p.rhsStrides[2];
  auto start = [&](int step) {
    int64_t first = int64_t{step} * kDepth;
    int terms = min(p.k - first, int64_t{kDepth});
    auto &stage = stages[step % kStages];
    if (step < steps) {
      fetchTile(stage.lhs, o.lhs, [&](int i, int, int term) {
        return lhs[i] && term < terms ? lhs[i] + first + term : nullptr;
      });
      fetchTile(stage.rhs, o.lhs, [&](int, int row, int column) {
        if constexpr (Way == RowIs::Column)
          return row < block.columns && column < terms
                     ? rhs + row * p.rhsStrides[2] + first + column
                     : nullptr;
        else
          return row < terms && column < block.columns
                     ? rhs + (first + row) * p.rhsStrides[1] + column
                     : nullptr;
      });
    }
    commitCopies();
  };

  int warp = getWarp();
  float sums[1][kColumns / 8][4] = {};
  for (int step = 0; step < kAhead; ++step)
    start(step);
  for (int step = 0; step < steps; ++step) {
    awaitCommitted<kAhead - 1>();
    publishShared();
    __syncthreads();
    auto &stage = stages[step % kStages];
    beginProducts();
    startProduct<T, Way>(sums[0], stage.lhs, warp / 4 * 64, stage.rhs, true);
    commitProducts();
    start(step + kAhead);
    awaitProducts<1>();
  }
  awaitProducts<0>(sums);

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    int row = warp * 16 + half * 8 + threadIdx.x % 32 / 4;
    int column = threadIdx.x % 4 * kVector;
    T *line = static_cast<T *>(o.output) + block.firstColumn + column +
              block.rows[min(row, block.size - 1)] * p.n;
#pragma unroll
    for (int group = 0; group < kColumns / 8; group += 4) {
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float *pair = sums[0][group + i] + half * 2;
        words[i] = packHalves<T>(pair[0], pair[1]);
      }
      uint4 vector = transposeQuad(words);
      if (row < block.size && 8 * group + column < block.columns)
        *reinterpret_cast<uint4 *>(line + 8 * group) = vector;
    }
  }
}

template <typename T, RowIs Way>
void launch(const RoutedProblem &p, const RoutedOperands &o, SortedRows sorted,
            cudaStream_t stream) {
  constexpr int kBytes = kSharedBytes<Shared<Way>>;
  if (allowSharedBytes<kBytes, kHopperSharedBytes>(
          multiplyByWarpgroups<T, Way>))
    multiplyByWarpgroups<T, Way>
        <<<sorted.countBlocks(p.n, kColumns), kThreads, kBytes, stream>>>(
            p, o, sorted);
}

} // namespace

void launchHopperRouted(const RoutedProblem &p, const RoutedOperands &o,
                        SortedRows sorted, cudaStream_t stream) {
  auto forType = [&]<typename T>(T) {
    return p.rhsStrides[1] == 1 ? launch<T, RowIs::Column>
                                : launch<T, RowIs::Term>;
  };
  auto chosen =
      p.type == DType::F16 ? forType(__half()) : forType(__nv_bfloat16());
  chosen(p, o, sorted, stream);
}

} // namespace autochunk::rt::cuda
