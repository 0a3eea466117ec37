//===- PatchTiles.cuh - How a convolution is cut into patches -------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_PATCHTILES_CUH
#define AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_PATCHTILES_CUH

#include "Results.cuh"

#include <optional>

namespace autochunk::rt::cuda::patches {

using Block = Roles<2, /*Few=*/72>;
constexpr int kPixels = 32 * Block::kWarps, kLargestPatch = 384,
              kLongestBox = 256, kTerms = kBoxColumns, kNormalizers = 3;

/// With a window of 1, an element is read once and none is padding. The warps
/// that multiply then normalise it in their registers.
template <typename T, int Columns, bool IsPointwise>
struct Tiling {
  using Element = T;
  static constexpr bool kIsPointwise = IsPointwise, kIsWide = Columns == 128;
  static constexpr int kColumns = Columns,
                       kPatchPixels = IsPointwise ? kPixels : kLargestPatch;
  static constexpr int kPatches = (kIsWide ? 2 : 3) + IsPointwise,
                       kFilters = kIsWide ? 4 : 6;
};

/// Sizes and places are [x, y, image].
struct Plane {
  int3 input, output, tile, patch;
  int2 window, stride, dilation, padding;
  /// The tiles along each dimension, and along the channels of all groups.
  uint3 tiles;
  unsigned across, groups;
  /// These are of one group.
  int inChannels, outChannels, slabs;

  const void *bias;
  const float *affine;
  int64_t affineStride;
  Activation prologue;
  Activator activator;
  bool hasResidual;
  PartialMoments moments;

  __host__ __device__ unsigned countTiles() const {
    return tiles.x * tiles.y * tiles.z * across;
  }
  __device__ int countTaps() const { return window.x * window.y; }

  /// The result's pixel at which a tile begins.
  __device__ int3 locate(unsigned number) const {
    unsigned x = number / across, y = x / tiles.x;
    return {int(x % tiles.x) * tile.x, int(y % tiles.y) * tile.y,
            int(y / tiles.y) * tile.z};
  }
};

inline __host__ __device__ int volume(int3 size) {
  return size.x * size.y * size.z;
}

inline __device__ int3 unflatten(unsigned index, int3 size) {
  unsigned line = index / size.x;
  return {int(index % size.x), int(line % size.y), int(line / size.y)};
}

template <typename Tiles>
struct Shared {
  Tile<Tiles::kPatchPixels, kTerms> patches[Tiles::kPatches];
  Tile<Tiles::kColumns, kTerms> filters[Tiles::kFilters];
  Tile<kPixels, Tiles::kColumns> result;
  Ring<Tiles::kPatches> patchRing;
  Ring<Tiles::kFilters> filterRing;
  Barrier isNormalized[Tiles::kPatches];
  /// The last result has left, and any residual has taken its place.
  Barrier isStaged;
};

/// A block keeps to one group, and to one range of its result's channels.
inline __device__ int getGroup(const Plane &plane) {
  return blockIdx.x % plane.groups;
}
template <typename Tiles>
__device__ int getLeft(const Plane &plane) {
  return blockIdx.x % plane.across / plane.groups * Tiles::kColumns;
}

/// How many patches this block takes: one for each slab of each of its tiles.
inline __device__ unsigned countPatches(const Plane &plane) {
  return (plane.countTiles() - blockIdx.x + gridDim.x - 1) / gridDim.x *
         plane.slabs;
}

/// Where the n-th of them begins in the input, as [channel, x, y, image].
inline __device__ int4 locatePatch(const Plane &plane, unsigned n) {
  int3 at = plane.locate(blockIdx.x + n / plane.slabs * gridDim.x);
  return {int(n % plane.slabs) * kTerms,
          at.x * plane.stride.x - plane.padding.x,
          at.y * plane.stride.y - plane.padding.y, at.z};
}

inline bool isPointwise(const ConvProblem &p) {
  return product(p.window, p.rank) * product(p.strides, p.rank) == 1;
}

inline int getColumns(const ConvProblem &p) {
  int64_t channels = p.outChannels / p.groups;
  return channels <= 32 && !isPointwise(p) ? 32 : channels <= 64 ? 64 : 128;
}

/// Takes the tile of which it needs the fewest, and of those the one with the
/// smallest patch. Returns false if none fits.
inline bool chooseTile(Plane &plane, bool maySpanImages) {
  int2 reach = {(plane.window.x - 1) * plane.dilation.x + 1,
                (plane.window.y - 1) * plane.dilation.y + 1};
  std::optional<std::pair<int64_t, int>> best;
  for (int x = 1; x <= plane.output.x; ++x) {
    int width = (x - 1) * plane.stride.x + reach.x,
        height = std::min(kLargestPatch / width, kLongestBox);
    if (width > kLongestBox || height < reach.y)
      break;
    int y = std::min(
        {plane.output.y, kPixels / x, (height - reach.y) / plane.stride.y + 1});
    int3 patch = {width, (y - 1) * plane.stride.y + reach.y, 1};
    if (maySpanImages)
      patch.z = std::min(
          {plane.output.z, kPixels / (x * y), kLargestPatch / volume(patch)});
    uint3 tiles = {unsigned(ceilDiv(plane.output.x, x)),
                   unsigned(ceilDiv(plane.output.y, y)),
                   unsigned(ceilDiv(plane.output.z, patch.z))};
    std::pair cost(int64_t{tiles.x} * tiles.y * tiles.z, volume(patch));
    if (best && *best <= cost)
      continue;
    best = cost;
    plane.tile = {x, y, patch.z};
    plane.patch = patch;
    plane.tiles = tiles;
  }
  return best.has_value();
}

/// A convolution in one dimension, or with a window of 1, is one line of
/// pixels.
inline std::optional<Plane> getPlane(const HopperPatches &call) {
  const ConvProblem &p = call.problem.conv;
  auto pair = [&](const int64_t *sizes, int filler) {
    return int2{int(sizes[p.rank - 1]), p.rank == 2 ? int(sizes[0]) : filler};
  };
  bool isByImage = call.problem.isPerImage || call.problem.hasMoments;
  auto extents = [&](const int64_t *sizes) {
    int2 image = pair(sizes, 1);
    if (!isPointwise(p))
      return int3{image.x, image.y, int(p.batch)};
    int images = isByImage ? p.batch : 1;
    return int3{int(p.batch / images * image.x * image.y), 1, images};
  };
  constexpr int64_t kMostPixels = 1 << 30;
  if (std::max(countInputPixels(p), countOutputPixels(p)) > kMostPixels ||
      std::max({p.getReach(0), p.getReach(p.rank - 1),
                product(p.strides, p.rank)}) > kLongestBox)
    return std::nullopt;
  Plane plane{.input = extents(p.input),
              .output = extents(p.output),
              .window = pair(p.window, 1),
              .stride = pair(p.strides, 1),
              .dilation = pair(p.dilations, 1),
              .padding = pair(p.padLow, 0),
              .across = unsigned(
                  p.groups * ceilDiv(p.outChannels / p.groups, getColumns(p))),
              .groups = unsigned(p.groups),
              .inChannels = int(p.inChannels / p.groups),
              .outChannels = int(p.outChannels / p.groups),
              .slabs = int(ceilDiv(p.inChannels / p.groups, kTerms)),
              .bias = call.operands.bias,
              .affine = static_cast<const float *>(call.operands.affine),
              .affineStride = call.problem.isPerImage ? 2 * p.inChannels : 0,
              .prologue = call.problem.prologue,
              .activator = p.getActivator(),
              .hasResidual = call.operands.residual != nullptr};
  if (!chooseTile(plane, !isByImage) || plane.across > countMultiprocessors())
    return std::nullopt;
  return plane;
}

/// A multiple of the tiles across.
inline unsigned countBlocks(const Plane &plane) {
  return std::min(plane.countTiles(),
                  countMultiprocessors() / plane.across * plane.across);
}

} // namespace autochunk::rt::cuda::patches

#endif // AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_PATCHTILES_CUH
