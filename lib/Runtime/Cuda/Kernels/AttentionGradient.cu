//===- AttentionGradient.cu - The backward pass, fed by its own threads ---===//
//
// A block is one warpgroup, which fetches a stage while it multiplies the one
// before. That works on any GPU, and for operands that lie anywhere.
//
//===----------------------------------------------------------------------===//

#include "AttentionGradient.cuh"

namespace autochunk::rt::cuda {
namespace {

using namespace backward;

constexpr int kThreads = 128, kOwned = 64;

template <int Features>
struct Shared {
  Tile<kOwned, Features> owned[2];
  Stage<Features> stages[2];
};

template <typename Pass>
class Feed {
  using T = typename Pass::Element;
  static constexpr int kFeatures = Pass::kFeatures,
                       kTokens = kStreamed<kFeatures>;

public:
  __device__ Feed(const Arguments &a, const Route &route, bool isAligned)
      : a(a), route(route), next(route.first), isAligned(isAligned) {
    if (route.tiles > 0)
      fetch(shared.owned, Pass::getOwned(a), route.owned);
    lookAhead(-1);
  }

  __device__ auto &getOwned() { return shared.owned; }

  __device__ Stage<kFeatures> &await(int tile) {
    awaitCopies();
    publishShared();
    __syncthreads();
    return shared.stages[tile % 2];
  }

  __device__ void lookAhead(int tile) {
    if (tile + 1 >= route.tiles)
      return;
    Stage<kFeatures> &stage = shared.stages[(tile + 1) % 2];
    fetch(stage.tiles, Pass::getStreamed(a), next);
    int statistic = threadIdx.x / (kTokens / 4),
        query = threadIdx.x % (kTokens / 4) * 4;
    if (Pass::kReadsStatistics && statistic < kStatistics)
      copyAsync(&stage.statistics[statistic][query],
                a.getStatistics(route.batch, next.head) + statistic * a.pitch +
                    next.token + query,
                kVectorBytes);
    next = route.after(next, kTokens);
  }

  __device__ void release(int) {}

  struct {
    __device__ void await() {}
    __device__ void pass() {}
  } turns;

private:
  /// Starts to copy a side's tokens, with zeros past the edges.
  template <int Rows>
  __device__ void fetch(Tile<Rows, kFeatures> (&tiles)[2], const Side &side,
                        Stop at) const {
    constexpr int kAcross = kFeatures / 8, kDown = kThreads / kAcross;
    int row = threadIdx.x / kAcross, column = threadIdx.x % kAcross * 8;
    int features = a.p.headSize;
    int rows = column < features ? side.tokens - at.token - row : 0;
#pragma unroll
    for (int operand = 0; operand < 2; ++operand) {
      const int64_t *s = side.strides[operand];
      const T *data = static_cast<const T *>(side.data[operand]);
      const T *from = data + route.batch * s[0] + (at.token + row) * s[1] +
                      at.head * s[2] + column;
      uint4 *to = tiles[operand].at(row, column);
      if (isAligned) {
#pragma unroll
        for (int down = 0; down < Rows; down += kDown)
          copyAsync(to + 8 * down, down < rows ? from + down * s[1] : data,
                    down < rows ? kVectorBytes : 0);
        continue;
      }
#pragma unroll 1
      for (int i = 0; i < Rows / kDown * 8; ++i) {
        int down = i / 8 * kDown;
        reinterpret_cast<T *>(to + 8 * down)[i % 8] =
            down < rows && column + i % 8 < features ? from[down * s[1] + i % 8]
                                                     : T(0);
      }
    }
  }

  Shared<kFeatures> &shared = getShared<Shared<kFeatures>>();
  const Arguments &a;
  const Route &route;
  Stop next;
  bool isAligned;
};

template <typename Pass>
__global__ void __launch_bounds__(kThreads, 2)
    attentionGradient(const __grid_constant__ Arguments a, HeadOrder order,
                      bool isAligned) {
  Route route = Pass::findRoute(a, order);
  Feed<Pass> feed(a, route, isAligned);
  Pass::run(a, route, feed);
}

} // namespace

cudaError_t launchAttentionGradient(const AttentionGradientProblem &problem,
                                    const AttentionGradientOperands &o,
                                    Workspace workspace, cudaStream_t stream) {
  const AttentionProblem &p = problem.attention;
  int64_t strides = p.headSize;
  for (int i = 0; i < 3; ++i)
    strides |= p.queryStrides[i] | p.keyStrides[i] | p.valueStrides[i];
  bool isAligned = commonAlignment(o.query, o.key, o.value, o.gradient,
                                   strides * byteWidth(p.type)) == kVectorBytes;
  Arguments a(problem, o, workspace);
  return launchPasses<kOwned>(p, [&]<typename Pass>(Pass) {
    constexpr int kBytes = kSharedBytes<Shared<Pass::kFeatures>>;
    HeadOrder order = Pass::getOrder(a);
    if (allowSharedBytes<kBytes>(attentionGradient<Pass>))
      attentionGradient<Pass>
          <<<order.size(), kThreads, kBytes, stream>>>(a, order, isAligned);
    return cudaGetLastError();
  });
}

} // namespace autochunk::rt::cuda
