//===- HopperAttentionGradient.cu - The backward pass on sm_90a -----------===//
//
// A warpgroup alone reads the streamed tiles faster than the cache gives them.
// Here two share each, which one thread fetches through the copy engine. They
// take turns, so that one's softmax runs beside the other's products.
//
//===----------------------------------------------------------------------===//

#include "AttentionGradient.cuh"
#include "Hopper.cuh"

namespace autochunk::rt::cuda {
namespace {

using namespace backward;
using Block = Roles<2, 24>;

constexpr int kOwned = 16 * Block::kWarps, kStages = 4;

struct Tensors {
  CUtensorMap owned[2], streamed[2];
};

template <int Features>
struct Shared {
  /// The work of the one thread.
  template <bool WithStatistics>
  __device__ void fetchAll(const Arguments &a, const Tensors &tensors,
                           const Route &route) {
    Stop at = route.first;
    for (unsigned tile = 0; tile < route.tiles; ++tile) {
      Stage<Features> &stage = stages[tile % kStages];
      Barrier &full =
          ring.fill(tile, sizeof(stage.tiles) + (tile ? 0 : sizeof(owned)) +
                              (WithStatistics ? sizeof(stage.statistics) : 0));
      for (int i = 0; i < 2; ++i) {
        if (tile == 0)
          copyTile(owned[i], tensors.owned[i],
                   {0, route.owned.token, route.owned.head, route.batch}, full);
        copyTile(stage.tiles[i], tensors.streamed[i],
                 {0, at.token, at.head, route.batch}, full);
      }
      for (int i = 0; WithStatistics && i < kStatistics; ++i)
        copyBytes(stage.statistics[i],
                  a.getStatistics(route.batch, at.head) + i * a.pitch +
                      at.token,
                  sizeof(stage.statistics[i]), full);
      at = route.after(at, kStreamed<Features>);
    }
  }

  Tile<kOwned, Features> owned[2];
  Stage<Features> stages[kStages];
  Ring<kStages> ring;
};

template <int Features>
struct Feed {
  __device__ auto &getOwned() { return shared.owned; }

  __device__ Stage<Features> &await(unsigned tile) {
    shared.ring.await(tile);
    return shared.stages[tile % kStages];
  }

  __device__ void lookAhead(int) {}
  __device__ void release(unsigned tile) { shared.ring.release(tile); }

  Shared<Features> &shared;
  Turns<2> turns;
};

template <typename Pass>
__global__ void __launch_bounds__(Block::kThreads, 1)
    hopperAttentionGradient(const __grid_constant__ Arguments a,
                            const __grid_constant__ Tensors tensors,
                            HeadOrder order) {
  auto &shared = getShared<Shared<Pass::kFeatures>>();
  if (threadIdx.x == 0)
    shared.ring.initialize(Block::kWarps);
  __syncthreads();
  awaitEarlierKernels();
  if (Block::isFeeder()) {
    Block::giveRegisters();
    if (threadIdx.x == 32 * Block::kWarps)
      shared.template fetchAll<Pass::kReadsStatistics>(
          a, tensors, Pass::findRoute(a, order));
  } else {
    Block::takeRegisters();
    Feed<Pass::kFeatures> feed{shared, Turns<2>(getWarp() / 4)};
    Pass::run(a, Pass::findRoute(a, order), feed);
  }
}

} // namespace

cudaError_t
launchHopperAttentionGradient(const AttentionGradientProblem &problem,
                              const AttentionGradientOperands &o,
                              Workspace workspace, cudaStream_t stream) {
  const AttentionProblem &p = problem.attention;
  auto describeSide = [&](CUtensorMap(&maps)[2], const Side &side, int rows) {
    auto describeOne = [&](int i) {
      const int64_t *s = side.strides[i];
      return describe(maps[i], side.data[i],
                      {p.headSize, side.tokens, side.heads, p.batch},
                      {s[1], s[2], s[0]}, rows);
    };
    return describeOne(0) && describeOne(1);
  };
  Arguments a(problem, o, workspace);
  return launchPasses<kOwned>(p, [&]<typename Pass>(Pass) {
    Tensors tensors;
    if (!describeSide(tensors.owned, Pass::getOwned(a), kOwned) ||
        !describeSide(tensors.streamed, Pass::getStreamed(a),
                      kStreamed<Pass::kFeatures>))
      return cudaErrorNotSupported;
    HeadOrder order = Pass::getOrder(a);
    return launchEarly<Shared<Pass::kFeatures>>(hopperAttentionGradient<Pass>,
                                                order.size(), Block::kThreads,
                                                stream, a, tensors, order);
  });
}

} // namespace autochunk::rt::cuda
