//===- Routed.cuh - The tiles of a routed product -------------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_ROUTED_CUH
#define AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_ROUTED_CUH

#include "TensorCores.cuh"

namespace autochunk::rt::cuda {

/// One block's share of the product. It has no rows if the routes need fewer.
struct RoutedBlock {
  /// The numbers of its rows.
  const int32_t *rows;
  int size, route, columns;
  int64_t firstColumn;
};

/// The rows sorted by their routes, as they lie in the workspace.
struct SortedRows {
  /// This many tiles of rows take each block of columns together, which they
  /// then find in the L2 cache.
  static constexpr int kNeighbours = 8;

  SortedRows(const RoutedProblem &p, void *workspace)
      : order(static_cast<int32_t *>(workspace)),
        tiles(reinterpret_cast<RoutedTile *>(order + p.rows)),
        mostTiles(RoutedTile::countFor(p)) {}

  unsigned countBlocks(int64_t n, int columns) const {
    return roundUp(mostTiles, kNeighbours) * ceilDiv(n, columns);
  }

  __device__ RoutedBlock findBlock(int64_t n, int columns) const {
    int64_t rest = blockIdx.x, neighbour = peel(rest, kNeighbours);
    int64_t first = peel(rest, (n - 1) / columns + 1) * columns;
    int64_t number = rest * kNeighbours + neighbour;
    RoutedTile tile = number < mostTiles ? tiles[number] : RoutedTile{};
    return {order + tile.begin, tile.size, tile.route,
            int(min(n - first, int64_t{columns})), first};
  }

  int32_t *order;
  RoutedTile *tiles;
  int mostTiles;
};

/// For aligned operands of a half type, on sm_90 alone.
void launchHopperRouted(const RoutedProblem &, const RoutedOperands &,
                        SortedRows, cudaStream_t);

} // namespace autochunk::rt::cuda

#endif // AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_ROUTED_CUH
