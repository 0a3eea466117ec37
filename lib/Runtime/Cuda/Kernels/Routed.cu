//===- Routed.cu - Products in which each row chooses its matrix ----------===//
//
// One block sorts the rows by their routes, and lists tiles of rows that share
// one. The product is launched for the most tiles that there can be, so the
// host never learns the routes. It gathers a tile's rows as it loads them, and
// scatters them as it stores.
//
// Where few rows would share a matrix, each simply streams through its own.
//
//===----------------------------------------------------------------------===//

#include "../Driver.h"
#include "Routed.cuh"

namespace autochunk::rt::cuda {
namespace {

template <typename T>
constexpr int kVector = kVectorBytes / sizeof(T);

/// A row's expert, or `experts` if it has none.
__device__ int getRoute(const RoutedProblem &p, const RoutedOperands &o,
                        int64_t row) {
  auto route = static_cast<const uint64_t *>(o.routes)[row];
  return route < p.experts ? route : p.experts;
}

//===----------------------------------------------------------------------===//
// Sorting
//===----------------------------------------------------------------------===//

constexpr int kSortThreads = 1024;

/// The sum of `value` over the lanes up to this one.
__device__ int scanWarp(int value) {
  for (int distance = 1; distance < 32; distance *= 2)
    if (int before = __shfl_up_sync(~0u, value, distance);
        threadIdx.x % 32 >= distance)
      value += before;
  return value;
}

/// The order among the rows of one route is not fixed, and changes no result.
__global__ void __launch_bounds__(kSortThreads)
    sortRows(RoutedProblem p, RoutedOperands o, SortedRows sorted) {
  auto [order, tiles, mostTiles] = sorted;
  constexpr int kRows = RoutedTile::kRows;
  __shared__ int counts[RoutedProblem::kMaxExperts + 1];
  for (int route = threadIdx.x; route <= p.experts; route += kSortThreads)
    counts[route] = 0;
  for (int tile = threadIdx.x; tile < mostTiles; tile += kSortThreads)
    tiles[tile].size = 0;
  __syncthreads();
#pragma unroll 4
  for (int row = threadIdx.x; row < p.rows; row += kSortThreads)
    atomicAdd(&counts[getRoute(p, o, row)], 1);
  __syncthreads();

  // One warp turns the counts into the place at which each route begins.
  int rowsBefore = 0, tilesBefore = 0;
  for (int first = 0; threadIdx.x < 32 && first <= p.experts; first += 32) {
    int route = first + threadIdx.x;
    int rows = route <= p.experts ? counts[route] : 0;
    int count = (rows + kRows - 1) / kRows;
    int rowEnd = rowsBefore + scanWarp(rows);
    int tileEnd = tilesBefore + scanWarp(count);
    for (int i = 0; i < count; ++i)
      tiles[tileEnd - count + i] = {route, rowEnd - rows + i * kRows,
                                    min(kRows, rows - i * kRows)};
    if (route <= p.experts)
      counts[route] = rowEnd - rows;
    rowsBefore = __shfl_sync(~0u, rowEnd, 31);
    tilesBefore = __shfl_sync(~0u, tileEnd, 31);
  }
  __syncthreads();
#pragma unroll 4
  for (int row = threadIdx.x; row < p.rows; row += kSortThreads)
    order[atomicAdd(&counts[getRoute(p, o, row)], 1)] = row;
}

//===----------------------------------------------------------------------===//
// Tiles of rows, on tensor cores
//===----------------------------------------------------------------------===//

/// A block's four warps each compute 64 rows of half its columns.
constexpr int kThreads = 128, kBands = 4, kStages = 4;
template <typename T>
constexpr int kGroups = 16 / sizeof(T);
template <typename T>
constexpr int kColumns = 16 * kGroups<T>;
/// A stage has rows of this many vectors, and one more that spreads a column
/// over the banks of shared memory.
constexpr int kAcross = 4, kDown = kThreads / kAcross;
template <typename T>
constexpr int kStageBytes =
    (RoutedTile::kRows + kColumns<T>)*(kAcross + 1) * kVectorBytes;

/// How the matrices lie: in vectors along the depth or the columns, or neither.
enum class Order : uint8_t { ByColumn, ByDepth, Loose };

/// Starts to fill a vector with `count` elements that are `stride` apart, and
/// then zeros.
template <Order Layout, typename T>
__device__ void fetchVector(T *to, const T *from, int count, int64_t stride) {
  if constexpr (Layout == Order::Loose) {
#pragma unroll 1
    for (int i = 0; i < kVector<T>; ++i)
      to[i] = i < count ? from[i * stride] : T(0.0f);
  } else {
    copyAsync(to, from, count > 0 ? kVectorBytes : 0);
  }
}

template <typename T, bool TF32, Order Layout>
__global__ void __launch_bounds__(kThreads, 2)
    multiplyTiles(const __grid_constant__ RoutedProblem p, RoutedOperands o,
                  SortedRows sorted) {
  constexpr int kStep = kVector<T>, kDepth = kAcross * kStep;
  constexpr int kPitch = kDepth + kStep, kWidePitch = kColumns<T> + kStep;
  constexpr int kRows = RoutedTile::kRows;
  extern __shared__ uint4 shared[];
  auto getStage = [&](int step) {
    return reinterpret_cast<T *>(shared) +
           step % kStages * (kStageBytes<T> / sizeof(T));
  };

  RoutedBlock block = sorted.findBlock(p.n, kColumns<T>);
  if (block.size == 0)
    return;
  int columns = block.columns;
  int steps = block.route < p.experts ? (p.k - 1) / kDepth + 1 : 0;

  // Rows and columns past the end repeat the last, and are never stored.
  int down = threadIdx.x / kAcross, across = threadIdx.x % kAcross * kStep;
  const T *lhs[kRows / kDown];
#pragma unroll
  for (int i = 0; i < kRows / kDown; ++i)
    lhs[i] = static_cast<const T *>(o.lhs) +
             block.rows[min(down + i * kDown, block.size - 1)] /
                 int(p.sharing) * p.k;
  const T *rhs = static_cast<const T *>(o.rhs) + block.route * p.rhsStrides[0] +
                 block.firstColumn * p.rhsStrides[2];
  auto fetch = [&](int step) {
    T *stage = getStage(step);
    int64_t first = int64_t{step} * kDepth;
    int count = min(p.k - first, int64_t{kDepth}) - across;
    int64_t depth = count > 0 ? first + across : 0;
#pragma unroll
    for (int i = 0; i < kRows / kDown; ++i)
      fetchVector<Layout>(stage + (down + i * kDown) * kPitch + across,
                          lhs[i] + depth, count, 1);
    stage += kRows * kPitch;
#pragma unroll
    for (int i = 0; i < kColumns<T> / kDown; ++i) {
      if constexpr (Layout == Order::ByDepth) {
        int place = (threadIdx.x + i * kThreads) * kStep;
        int row = place / kColumns<T>, column = place % kColumns<T>;
        fetchVector<Layout>(stage + row * kWidePitch + column,
                            rhs + min(first + row, p.k - 1) * p.rhsStrides[1] +
                                min(column, columns - kStep),
                            first + row < p.k, 1);
      } else {
        int column = down + i * kDown;
        fetchVector<Layout>(
            stage + column * kPitch + across,
            rhs + min(column, columns - 1) * p.rhsStrides[2] +
                depth * (Layout == Order::Loose ? p.rhsStrides[1] : 1),
            count, p.rhsStrides[1]);
      }
    }
  };
  auto start = [&](int step) {
    if (step < steps)
      fetch(step);
    commitCopies();
  };

  int top = threadIdx.x / 64 * 64, left = threadIdx.x / 32 % 2 * 8 * kGroups<T>;
  auto multiply = [&](const T *stage, Wide<T>(&sums)[kBands][kGroups<T>][4]) {
    const T *matrix = stage + kRows * kPitch;
#pragma unroll(TF32 || kIsHalf<T> ? kAcross / 2 : 1)
    for (int depth = 0; depth < kDepth; depth += 2 * kStep) {
      uint32_t a[kBands][4];
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        loadLhs<kPitch>(a[band], stage + (top + 16 * band) * kPitch + depth);
        roundOperand<TF32>(a[band]);
      }
#pragma unroll
      for (int group = 0; group < kGroups<T>; group += 2) {
        uint32_t b[4];
        int column = left + 8 * group;
        if constexpr (Layout == Order::ByDepth)
          loadRhsByDepth<kWidePitch>(b, matrix + depth * kWidePitch + column);
        else
          loadRhs<kPitch>(b, matrix + column * kPitch + depth);
        roundOperand<TF32>(b);
#pragma unroll
        for (int band = 0; band < kBands; ++band)
          multiplyAddTwice<T, /*Exact=*/!TF32>(sums[band] + group, a[band], b);
      }
    }
  };

  Wide<T> sums[kBands][kGroups<T>][4] = {};
#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step)
    start(step);
  for (int step = 0; step < steps; ++step) {
    awaitCommitted<kStages - 2>();
    __syncthreads();
    start(step + kStages - 1);
    if (top < block.size)
      accumulate<std::is_same_v<T, float> && !TF32>(
          sums, [&](auto &to) { multiply(getStage(step), to); });
  }

  int places[2 * kBands];
#pragma unroll
  for (int i = 0; i < 2 * kBands; ++i) {
    int row = top + 8 * i + threadIdx.x % 32 / 4;
    places[i] = row < block.size ? block.rows[row] : -1;
  }
#pragma unroll
  for (int i = 0; i < 2 * kBands * kGroups<T>; ++i) {
    int half = i / kGroups<T>, group = i % kGroups<T>;
    int column = left + 8 * group + threadIdx.x % 4 * 2;
    const Wide<T> *pair = sums[half / 2][group] + half % 2 * 2;
    T *to = static_cast<T *>(o.output) + places[half] * p.n + block.firstColumn;
    if (places[half] < 0 || column >= columns)
      continue;
    if constexpr (Layout != Order::Loose) {
      storeVector(to + column, Vector<T, 2>{{T(pair[0]), T(pair[1])}});
    } else {
      to[column] = T(pair[0]);
      if (column + 1 < columns)
        to[column + 1] = T(pair[1]);
    }
  }
}

//===----------------------------------------------------------------------===//
// Single rows
//===----------------------------------------------------------------------===//

template <typename T>
using Packet = Vector<T, kVector<T>>;

template <typename T>
__device__ Packet<T> loadPacket(const T *from) {
  return *reinterpret_cast<const Packet<T> *>(from);
}

/// Each warp takes this many columns of one row.
constexpr int kWarpColumns = 4;

template <typename T>
__global__ void __launch_bounds__(kThreads)
    multiplyRowByColumn(RoutedProblem p, RoutedOperands o) {
  int64_t row = blockIdx.y, first = globalThread() / 32 * kWarpColumns;
  int route = getRoute(p, o, row), lane = threadIdx.x % 32;
  int64_t k = route < p.experts ? p.k : 0;
  const T *lhs = static_cast<const T *>(o.lhs) + row / p.sharing * p.k;
  const T *rhs = static_cast<const T *>(o.rhs) + route * p.rhsStrides[0];
  Wide<T> sums[kWarpColumns] = {};
#pragma unroll 4
  for (int64_t depth = lane * kVector<T>; depth < k; depth += 32 * kVector<T>) {
    Packet<T> a = loadPacket(lhs + depth);
#pragma unroll
    for (int j = 0; j < kWarpColumns; ++j) {
      Packet<T> b =
          loadPacket(rhs + min(first + j, p.n - 1) * p.rhsStrides[2] + depth);
#pragma unroll
      for (int i = 0; i < kVector<T>; ++i)
        sums[j] += Wide<T>(a.at[i]) * Wide<T>(b.at[i]);
    }
  }
#pragma unroll
  for (int j = 0; j < kWarpColumns; ++j) {
    Wide<T> sum = sumLanes(sums[j], 1, 32);
    if (lane == 0 && first + j < p.n)
      static_cast<T *>(o.output)[row * p.n + first + j] = T(sum);
  }
}

/// Each block takes this many vectors of columns of one row.
constexpr int kBlockVectors = 8;

template <typename T>
__global__ void __launch_bounds__(kBlockThreads)
    multiplyRowByDepth(RoutedProblem p, RoutedOperands o) {
  constexpr int kWidth = kBlockVectors * kVector<T>;
  __shared__ Wide<T> ofWarps[kBlockThreads / 32][kWidth];
  int64_t row = blockIdx.y, first = int64_t{blockIdx.x} * kWidth;
  int route = getRoute(p, o, row);
  int across = threadIdx.x % kBlockVectors * kVector<T>;
  int64_t k = route < p.experts && first + across < p.n ? p.k : 0;
  const T *lhs = static_cast<const T *>(o.lhs) + row / p.sharing * p.k;
  const T *rhs =
      static_cast<const T *>(o.rhs) + route * p.rhsStrides[0] + first + across;
  Wide<T> sums[kVector<T>] = {};
#pragma unroll 8
  for (int64_t depth = threadIdx.x / kBlockVectors; depth < k;
       depth += kBlockThreads / kBlockVectors) {
    Packet<T> b = loadPacket(rhs + depth * p.rhsStrides[1]);
#pragma unroll
    for (int i = 0; i < kVector<T>; ++i)
      sums[i] += Wide<T>(lhs[depth]) * Wide<T>(b.at[i]);
  }
#pragma unroll
  for (int i = 0; i < kVector<T>; ++i)
    if (Wide<T> sum = sumLanes(sums[i], kBlockVectors, 32);
        threadIdx.x % 32 < kBlockVectors)
      ofWarps[threadIdx.x / 32][across + i] = sum;
  __syncthreads();
  if (threadIdx.x >= kWidth || first + threadIdx.x >= p.n)
    return;
  Wide<T> sum = 0;
  for (const auto &ofWarp : ofWarps)
    sum += ofWarp[threadIdx.x];
  static_cast<T *>(o.output)[row * p.n + first + threadIdx.x] = T(sum);
}

Order getOrder(const RoutedProblem &p, const RoutedOperands &o) {
  const int64_t *strides = p.rhsStrides;
  bool isByColumn = strides[1] == 1;
  int64_t sizes = p.n | p.k | strides[0] | strides[isByColumn ? 2 : 1];
  if (commonAlignment(o.lhs, o.rhs, o.output, sizes * byteWidth(p.type)) <
      kVectorBytes)
    return Order::Loose;
  return isByColumn ? Order::ByColumn : Order::ByDepth;
}

template <typename T, bool TF32>
auto chooseKernel(Order order) {
  if constexpr (kIsHalf<T>)
    if (order == Order::ByDepth)
      return multiplyTiles<T, TF32, Order::ByDepth>;
  return order == Order::ByColumn ? multiplyTiles<T, TF32, Order::ByColumn>
                                  : multiplyTiles<T, TF32, Order::Loose>;
}

} // namespace

cudaError_t launchRoutedMatmul(const RoutedProblem &p, const RoutedOperands &o,
                               void *workspace, cudaStream_t stream) {
  Order layout = getOrder(p, o);
  bool areFew = p.rows <= std::max<int64_t>(p.experts / 2, 4);
  return launchForFloat(p.type, [&]<typename T>(T) {
    if (areFew && layout == Order::ByColumn) {
      dim3 blocks(ceilDiv(p.n, kThreads / 32 * kWarpColumns), p.rows);
      multiplyRowByColumn<T><<<blocks, kThreads, 0, stream>>>(p, o);
      return;
    }
    if (areFew && layout == Order::ByDepth) {
      dim3 blocks(ceilDiv(p.n, kBlockVectors * kVector<T>), p.rows);
      multiplyRowByDepth<T><<<blocks, kBlockThreads, 0, stream>>>(p, o);
      return;
    }
    SortedRows sorted(p, workspace);
    sortRows<<<1, kSortThreads, 0, stream>>>(p, o, sorted);
    if (kIsHalf<T> && layout != Order::Loose && getComputeCapability() == 90)
      return launchHopperRouted(p, o, sorted, stream);
    auto kernel = p.allowTF32
                      ? chooseKernel<T, std::is_same_v<T, float>>(layout)
                      : chooseKernel<T, false>(layout);
    constexpr int kBytes = kStages * kStageBytes<T>;
    if (allowSharedBytes<kBytes>(kernel))
      kernel<<<sorted.countBlocks(p.n, kColumns<T>), kThreads, kBytes,
               stream>>>(p, o, sorted);
  });
}

} // namespace autochunk::rt::cuda
