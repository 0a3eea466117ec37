//===- HopperPatches.cu - Convolutions of patches, on sm_90a --------------===//
//
// A tile of the result is up to 256 pixels, in a rectangle. The patch of input
// under it is fetched once, 64 channels at a time, and each tap reads it at an
// offset. That is a ninth of the traffic of gathering 3 x 3 windows, which is
// what bounds a convolution with few channels, or with groups.
//
// It also lets a norm be applied once to each element: three warps do that in
// shared memory while the patch before is multiplied. And the result's moments
// are found there, before it leaves.
//
//===----------------------------------------------------------------------===//

#include "PatchNorms.cuh"

namespace autochunk::rt::cuda {
using namespace patches;
namespace {

struct Tensors {
  CUtensorMap input, filter, residual, output;
};

/// A patch is asked for as soon as its room is free, which is when the ring of
/// filters has gone round.
template <typename Tiles>
__device__ void feed(Shared<Tiles> &shared, const Tensors &tensors,
                     const Plane &plane) {
  unsigned patches = countPatches(plane), filters = 0;
  auto fetchPatch = [&](unsigned n) {
    if (int4 at = locatePatch(plane, n); n < patches)
      copyPixels(&shared.patches[n % Tiles::kPatches], tensors.input,
                 {at.x, getGroup(plane)}, {at.y, at.z, at.w},
                 shared.patchRing.fill(n, volume(plane.patch) * 2 * kTerms));
  };
  for (unsigned n = 0; n + 1 < Tiles::kPatches; ++n)
    fetchPatch(n);
  for (unsigned n = 0; n < patches; ++n)
    for (int tap = 0; tap < plane.countTaps(); ++tap, ++filters) {
      auto &filter = shared.filters[filters % Tiles::kFilters];
      copyBox(&filter, tensors.filter,
              {int(n % plane.slabs) * kTerms, getLeft<Tiles>(plane), tap,
               getGroup(plane)},
              shared.filterRing.fill(filters, sizeof(filter)));
      if (tap + 1 == min(plane.countTaps(), Tiles::kFilters))
        fetchPatch(n + Tiles::kPatches - 1);
    }
}

/// One of the warps that compute. It has two bands of 16 pixels.
template <typename Tiles>
class Warp {
  using T = typename Tiles::Element;
  static constexpr int kBands = 2, kColumns = Tiles::kColumns;

public:
  __device__ Warp(Shared<Tiles> &shared, const Tensors &tensors,
                  const Plane &plane)
      : shared(shared), tensors(tensors), plane(plane), tally(plane) {
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      int row = getRow(band);
      int3 at = unflatten(row < volume(plane.tile) ? row : 0, plane.tile);
      corners[band] =
          (at.z * plane.patch.y + at.y * plane.stride.y) * plane.patch.x +
          at.x * plane.stride.x;
    }
    if (int left = getLeft<Tiles>(plane); plane.bias)
      bias.load(static_cast<const T *>(plane.bias) +
                    getGroup(plane) * plane.outChannels + left,
                plane.outChannels - left);
  }

  __device__ void run() {
    for (unsigned i = 0, tile = blockIdx.x; tile < plane.countTiles();
         ++i, tile += gridDim.x) {
      multiply(tile);
      finish(tile, /*phase=*/i);
    }
    if (plane.moments.data)
      tally.writeUpTo(plane.output.z);
    awaitStoredBoxes();
  }

private:
  /// A slab's first channel, and a tap.
  struct Cursor {
    int channel = 0, x = 0, y = 0;
  };

  /// The row of the tile that this lane names, in a band.
  __device__ static int getRow(int band) {
    return threadIdx.x / 32 * 32 + band * 16 + threadIdx.x % 16;
  }

  /// Calls `visit(box, channel, at)` on each box of a tile's result.
  template <typename Visit>
  __device__ void forEachBox(unsigned tile, Visit visit) {
    int3 at = plane.locate(tile);
#pragma unroll
    for (int box = 0; box < shared.result.kBoxes; ++box)
      visit(shared.result.boxes[box],
            int2{getLeft<Tiles>(plane) + box * kBoxColumns, getGroup(plane)},
            at);
  }

  /// Goes through a tile's slabs, and the taps of each.
  __device__ void multiply(unsigned tile) {
    // A batch of products holds its registers until the next has begun. A
    // narrow tap is one batch, and so the code for it is there twice.
    constexpr int kCopies = Tiles::kIsWide ? 1 : 2;
    unsigned steps = plane.slabs * plane.countTaps(), step = 0;
    Cursor at;
    if (Tiles::kIsPointwise && plane.affine)
      affine = plane.affine + plane.locate(tile).z * plane.affineStride;
    while (step < steps) {
#pragma unroll
      for (int copy = 0; copy < kCopies; ++copy) {
        multiplyTap(at, /*isFirst=*/step == 0);
        // By then the last result has left.
        if (step == steps / 2)
          stage(tile);
        if (++step == steps)
          break;
      }
    }
    awaitProducts<0>(sums);
    shared.filterRing.release(filters - 1);
  }

  /// Has the tap `at` multiplied, and moves on.
  __device__ void multiplyTap(Cursor &at, bool isFirst) {
    constexpr int kSteps = kTerms / 16, kHalf = kSteps / 2;
    if (at.x + at.y == 0) {
      shared.patchRing.await(patches);
      if (!Tiles::kIsPointwise && plane.affine)
        shared.isNormalized[patches % Tiles::kPatches].await(patches /
                                                             Tiles::kPatches);
    }
    shared.filterRing.await(filters);
    bool isShort = plane.inChannels <= at.channel + kTerms / 2;
    if (Tiles::kIsWide || isShort)
      startSteps<0, kHalf>(at, /*adds=*/!isFirst);
    else
      startSteps<0, kSteps>(at, /*adds=*/!isFirst);
    if (!isFirst)
      shared.filterRing.release(filters - 1);
    if (Tiles::kIsWide && isShort)
      awaitProducts<0>();
    else if (Tiles::kIsWide)
      startSteps<kHalf, kHalf>(at, /*adds=*/true);

    ++filters;
    if (++at.x < plane.window.x)
      return;
    at.x = 0;
    if (++at.y < plane.window.y)
      return;
    at = {at.channel + kTerms};
    shared.patchRing.release(patches++);
  }

  /// Starts a batch of products, each of 16 terms, and waits for the one
  /// before.
  template <int First, int Steps>
  __device__ void startSteps(Cursor at, bool adds) {
    auto &patch = shared.patches[patches % Tiles::kPatches];
    int offset = Tiles::kIsPointwise ? 0
                                     : at.y * plane.dilation.y * plane.patch.x +
                                           at.x * plane.dilation.x;
    uint32_t lhs[Steps][kBands][4];
#pragma unroll
    for (int i = 0; i < Steps * kBands; ++i)
      loadMatrices(lhs[i / kBands][i % kBands],
                   patch.forLane(corners[i % kBands] + offset,
                                 (First + i / kBands) * 16));
    if (Tiles::kIsPointwise && plane.affine)
      normalize(lhs, at.channel + First * 16);
    beginProducts();
#pragma unroll
    for (int i = 0; i < Steps * kBands; ++i)
      startTerms<T, RowIs::Column>(
          sums[i % kBands], lhs[i / kBands][i % kBands],
          shared.filters[filters % Tiles::kFilters], (First + i / kBands) * 16,
          adds || i >= kBands);
    commitProducts();
    awaitProducts<1>();
  }

  /// For the channels from `first` on. Past the last they stay zero.
  template <int Steps>
  __device__ void normalize(uint32_t (&lhs)[Steps][kBands][4], int first) {
    withPrologue<T>(plane.prologue, [&](auto activate) {
#pragma unroll
      for (int eighth = 0; eighth < 2 * Steps; ++eighth) {
        int channel = first + 8 * eighth + threadIdx.x % 4 * 2;
        auto load = [&](const float *row) {
          return channel < plane.inChannels
                     ? __ldg(reinterpret_cast<const float2 *>(row + channel))
                     : float2();
        };
        float2 scales = load(affine), shifts = load(affine + plane.inChannels);
#pragma unroll
        for (int i = 0; i < 2 * kBands; ++i) {
          uint32_t &pair = lhs[eighth / 2][i / 2][eighth % 2 * 2 + i % 2];
          pair = normalizePair<T>(pair, scales, shifts, activate);
        }
      }
    });
  }

  __device__ void stage(unsigned tile) {
    if (threadIdx.x == 0) {
      awaitStoredBoxes();
      int bytes = volume(plane.tile) * 2 * kBoxColumns * shared.result.kBoxes;
      shared.isStaged.arriveExpecting(plane.hasResidual ? bytes : 0);
      if (plane.hasResidual)
        forEachBox(tile, [&](void *box, int2 channel, int3 at) {
          copyPixels(box, tensors.residual, channel, at, shared.isStaged);
        });
    }
    __syncwarp();
  }

  __device__ void finish(unsigned tile, unsigned phase) {
    auto add = [](float sum, float term) { return sum + term; };
    if (plane.bias)
      bias.combine(sums, add);
    shared.isStaged.await(phase);
    if (plane.hasResidual)
#pragma unroll
      for (int band = 0; band < kBands; ++band)
        combineWith<T>(sums[band], shared.result, getRow(band), add);
    activateSums<T>(sums, plane.activator);
#pragma unroll
    for (int band = 0; band < kBands; ++band)
      storeBand<T>(sums[band], shared.result, getRow(band));
    publishShared();
    __syncwarp();
    if (plane.moments.data) {
      int3 corner = plane.locate(tile), at = unflatten(threadIdx.x, plane.tile);
      tally.add(shared.result, corner.z,
                __ballot_sync(~0u, at.z == 0 &&
                                       corner.x + at.x < plane.output.x &&
                                       corner.y + at.y < plane.output.y));
    }

    if (threadIdx.x >= 32) {
      asm volatile("bar.arrive 1, %0;" ::"n"(kPixels) : "memory");
      return;
    }
    asm volatile("bar.sync 1, %0;" ::"n"(kPixels) : "memory");
    if (threadIdx.x == 0)
      forEachBox(tile, [&](void *box, int2 channel, int3 at) {
        storePixels(tensors.output, channel, at, box);
      });
    __syncwarp();
  }

  Shared<Tiles> &shared;
  const Tensors &tensors;
  const Plane &plane;
  /// For the rows that this lane names: where their windows begin in a patch.
  unsigned corners[kBands];
  /// How many of each it has taken.
  unsigned patches = 0, filters = 0;
  /// That of the tile's image.
  const float *affine = nullptr;
  Row<T, kColumns> bias;
  Tally<Tiles> tally;
  float sums[kBands][kColumns / 8][4] = {};
};

template <typename Tiles>
__global__ void __launch_bounds__(Block::kThreads, 1)
    hopperPatches(const __grid_constant__ Tensors tensors,
                  const __grid_constant__ Plane plane) {
  auto &shared = getShared<Shared<Tiles>>();
  if (threadIdx.x == 0) {
    shared.patchRing.initialize(Block::kWarps);
    shared.filterRing.initialize(Block::kWarps);
    for (Barrier &barrier : shared.isNormalized)
      barrier.initialize(kNormalizers);
    shared.isStaged.initialize(1);
  }
  __syncthreads();
  awaitEarlierKernels();

  if (Block::isFeeder()) {
    Block::giveRegisters();
    if (threadIdx.x == 32 * Block::kWarps)
      feed(shared, tensors, plane);
    else if (!Tiles::kIsPointwise && threadIdx.x / 32 > Block::kWarps &&
             plane.affine)
      withPrologue<typename Tiles::Element>(plane.prologue, [&](auto activate) {
        normalize(shared, plane, activate);
      });
  } else {
    Block::takeRegisters();
    Warp<Tiles>(shared, tensors, plane).run();
  }
}

template <typename Tiles>
cudaError_t launch(const HopperPatches &call, const Plane &plane,
                   cudaStream_t stream) {
  const ConvProblem &p = call.problem.conv;
  const NormedConvOperands &o = call.operands;
  auto images = [&](CUtensorMap &map, const void *data, int64_t channels,
                    int64_t pitch, int3 size, int3 box) {
    return describeBoxes<5>(
        map, data, {channels / p.groups, p.groups, size.x, size.y, size.z},
        {channels / p.groups, pitch, pitch * size.x, pitch * size.x * size.y},
        {kBoxColumns, 1, box.x, box.y, box.z});
  };
  int64_t taps = product(p.window, p.rank), row = taps * plane.inChannels;
  Pitches pitches = p.getPitches();
  Tensors tensors;
  if (!images(tensors.input, o.input, p.inChannels, pitches.input, plane.input,
              plane.patch) ||
      !describe(tensors.filter, o.filter,
                {plane.inChannels, plane.outChannels, taps, p.groups},
                {row, plane.inChannels, row * plane.outChannels},
                Tiles::kColumns) ||
      !images(tensors.output, o.output, p.outChannels, pitches.output,
              plane.output, plane.tile) ||
      (o.residual && !images(tensors.residual, o.residual, p.outChannels,
                             pitches.residual, plane.output, plane.tile)))
    return cudaErrorNotSupported;
  return launchEarly<Shared<Tiles>>(hopperPatches<Tiles>, countBlocks(plane),
                                    Block::kThreads, stream, tensors, plane);
}

} // namespace

bool HopperPatches::fits() const { return getPlane(*this).has_value(); }

int64_t HopperPatches::countRuns() const {
  Plane plane = getPlane(*this).value();
  return countBlocks(plane) / plane.across * Block::kWarps;
}

cudaError_t launchHopperPatches(const HopperPatches &call,
                                cudaStream_t stream) {
  Plane plane = getPlane(call).value();
  plane.moments = {call.partialMoments, call.countRuns()};
  auto launchFor = [&]<typename T>(T) {
    int columns = getColumns(call.problem.conv);
    auto *chosen = isPointwise(call.problem.conv)
                       ? (columns == 64 ? launch<Tiling<T, 64, true>>
                                        : launch<Tiling<T, 128, true>>)
                   : columns == 32 ? launch<Tiling<T, 32, false>>
                   : columns == 64 ? launch<Tiling<T, 64, false>>
                                   : launch<Tiling<T, 128, false>>;
    return chosen(call, plane, stream);
  };
  return call.problem.conv.type == DType::F16 ? launchFor(__half())
                                              : launchFor(__nv_bfloat16());
}

} // namespace autochunk::rt::cuda
