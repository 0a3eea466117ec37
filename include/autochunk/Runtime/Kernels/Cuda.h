//===- Cuda.h - Running generated kernels on a GPU ------------------------===//

#ifndef AUTOCHUNK_RUNTIME_KERNELS_CUDA_H
#define AUTOCHUNK_RUNTIME_KERNELS_CUDA_H

#include "autochunk/Runtime/Program.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#define AC_INLINE __device__ __forceinline__
#define AC_TABLE static __device__ const
#define AC_FOR_LANES(lane, count)                                              \
  _Pragma("unroll") for (int lane = 0; lane < (count); ++lane)
#define AC_LIBM(name) ::name

// Generic code compares unsigned values with zero.
#pragma nv_diag_suppress 186

#include "autochunk/Runtime/Kernels/Libm.h"

namespace autochunk::kernels {

namespace libm {
AC_INLINE float rsqrt(float x) { return ::rsqrtf(x); }
AC_INLINE float fastExp(float x) { return __expf(x); }
AC_INLINE float fastDivide(float x, float y) { return __fdividef(x, y); }
} // namespace libm

using Half = __half;
using BFloat16 = __nv_bfloat16;

AC_INLINE float widen(Half x) { return __half2float(x); }
AC_INLINE float widen(BFloat16 x) { return __bfloat162float(x); }

/// Plain words of a packet's size and alignment, which are copied in the widest
/// accesses that there are.
template <typename Packet>
struct alignas(Packet) Words {
  uint32_t words[sizeof(Packet) / 4];
};

template <typename Packet>
AC_INLINE Packet readPacket(const void *address) {
  Packet packet;
  if constexpr (sizeof(Packet) < 4) {
    packet = *static_cast<const Packet *>(address);
  } else {
    Words<Packet> words = *static_cast<const Words<Packet> *>(address);
    memcpy(&packet, &words, sizeof(packet));
  }
  return packet;
}

template <typename Packet>
AC_INLINE void writePacket(void *address, const Packet &packet) {
  if constexpr (sizeof(Packet) < 4) {
    *static_cast<Packet *>(address) = packet;
  } else {
    Words<Packet> words;
    memcpy(&words, &packet, sizeof(packet));
    *static_cast<Words<Packet> *>(address) = words;
  }
}

} // namespace autochunk::kernels

#include "autochunk/Runtime/Kernels/Reducers.h"

namespace autochunk::kernels {

constexpr int kBlockThreads = 256, kWarpThreads = 32;

constexpr int64_t ceilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

/// From sm_90 on, a kernel is launched while the one before it still runs,
/// which hides most of a launch's latency. Each then begins with `awaitTurn`.
constexpr int kArchitectures[] = {__CUDA_ARCH_LIST__};
constexpr bool kLaunchesEarly = kArchitectures[0] >= 900;

AC_INLINE void awaitTurn() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

template <typename... Parameters, typename... Arguments>
void launch(rt::Context &context, void (*kernel)(Parameters...), dim3 grid,
            dim3 block, Arguments... arguments) {
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{grid,   block,
                            0,      static_cast<cudaStream_t>(context.stream()),
                            &early, kLaunchesEarly};
  context.checkLaunch(cudaLaunchKernelEx(&config, kernel, arguments...));
}

template <typename Index>
AC_INLINE Index threadNumber() {
  auto number = Index(uint64_t{blockIdx.x} * kBlockThreads + threadIdx.x);
  __builtin_assume(number >= 0);
  return number;
}

template <typename Body>
__global__
__launch_bounds__(kBlockThreads) void map(typename Body::Index vectors,
                                          Body body) {
  awaitTurn();
  auto index = threadNumber<typename Body::Index>();
  if (index < vectors)
    body(index);
}

template <typename Body>
void launchMap(rt::Context &context, int64_t vectors, const Body &body) {
  launch(context, map<Body>, ceilDiv(vectors, kBlockThreads), kBlockThreads,
         vectors, body);
}

//===----------------------------------------------------------------------===//
// Reductions
//===----------------------------------------------------------------------===//

/// Merges the states of `team` neighbouring threads into the first's.
template <typename Reducer>
AC_INLINE void mergeTeam(Reducer &state, int team) {
  constexpr int kWords = (sizeof(Reducer) + 3) / 4;
  for (int gap = team / 2; gap > 0; gap /= 2) {
    uint32_t words[kWords] = {};
    memcpy(words, &state, sizeof(state));
    AC_FOR_LANES(word, kWords)
    words[word] = __shfl_down_sync(~0U, words[word], gap);
    Reducer other;
    memcpy(&other, words, sizeof(other));
    state.merge(other);
  }
}

template <typename Reducer>
AC_INLINE void deliver(const Reduction<Reducer> &job, int64_t output,
                       const Reducer &state) {
  if (gridDim.y == 1)
    job.finish(output, state);
  else
    job.partials[output * gridDim.y + blockIdx.y] = state;
}

/// Reduces the steps `first`, `first + stride`, ... of one group of outputs:
/// into one state if the lanes run along rows, and else into one for each lane.
template <bool AlongRows, typename Reducer, typename Body, typename Index>
AC_INLINE void reduceSteps(const Body &body, Index group, Index first,
                           Index stride, Index steps, Reducer *states) {
  constexpr int N = Body::kLanes, kLanesPerState = AlongRows ? N : 1;
  auto position = [](Index step, int lane) {
    return AlongRows ? int64_t{step} * N + lane : step;
  };
  auto value = body(group, first);
  AC_FOR_LANES(lane, N) {
    if (lane % kLanesPerState == 0)
      states[lane] = Reducer::start(laneOf(value, lane), position(first, lane));
    else
      states[0].add(laneOf(value, lane), position(first, lane));
  }
  Index step = first + stride, taken = 1;
  // All loads of a batch are in flight before the first is needed.
  auto addBatches = [&]<int Batch>() {
    for (; steps - step > (Batch - 1) * stride;
         step += Batch * stride, taken += Batch) {
      __builtin_assume(step >= 0 && stride > 0);
      decltype(value) values[Batch];
      AC_FOR_LANES(k, Batch) values[k] = body(group, step + k * stride);
      AC_FOR_LANES(k, Batch) {
        AC_FOR_LANES(lane, N)
        states[lane / kLanesPerState].add(laneOf(values[k], lane),
                                          position(step + k * stride, lane));
      }
    }
  };
  addBatches.template operator()<N == 1 ? 8 : 4>();
  addBatches.template operator()<1>();
  AC_FOR_LANES(lane, N / kLanesPerState)
  states[lane].close(int64_t{taken} * kLanesPerState);
}

/// A team within a warp reduces each row, or each of its gridDim.y splits.
template <typename Reducer, typename Body>
__global__
__launch_bounds__(kBlockThreads) void reduceRows(Reduction<Reducer> job,
                                                 int team, Body body) {
  using Index = typename Body::Index;
  awaitTurn();
  int64_t row = threadNumber<int64_t>() >> (__ffs(team) - 1);
  int member = threadIdx.x & (team - 1);
  Reducer state;
  // Threads past the last row repeat it, as the shuffles need the whole warp.
  reduceSteps<true>(body, Index(op::min(row, job.outputs - 1)),
                    Index(blockIdx.y * team + member), Index(gridDim.y * team),
                    Index(job.length / Body::kLanes), &state);
  mergeTeam(state, team);
  if (member == 0 && row < job.outputs)
    deliver(job, row, state);
}

/// Threads lie across the outputs in x, and share the reduction in y.
template <typename Reducer, typename Body>
__global__
__launch_bounds__(kBlockThreads) void reduceColumns(Reduction<Reducer> job,
                                                    Body body) {
  using Index = typename Body::Index;
  constexpr int N = Body::kLanes;
  __shared__ Reducer shared[kBlockThreads * N];
  awaitTurn();
  Index firstGroup = Index(blockIdx.x) * blockDim.x;
  int width = N * int(op::min<int64_t, int64_t>(blockDim.x,
                                                job.outputs / N - firstGroup));
  if (threadIdx.x * N < width) {
    Reducer states[N];
    reduceSteps<false>(body, Index(firstGroup + threadIdx.x),
                       Index(blockIdx.y * blockDim.y + threadIdx.y),
                       Index(gridDim.y * blockDim.y), Index(job.length),
                       states);
    AC_FOR_LANES(lane, N)
    shared[threadIdx.y * width + threadIdx.x * N + lane] = states[lane];
  }
  __syncthreads();
  // The rows merge in two rounds, the first shared by as many threads as can.
  int thread = threadIdx.y * blockDim.x + threadIdx.x,
      threads = blockDim.x * blockDim.y;
  int rows = op::min(op::max(threads / width, 1), int(blockDim.y));
  for (int slot = thread; slot < rows * width; slot += threads) {
    Reducer state = shared[slot];
    for (int other = slot + rows * width; other < blockDim.y * width;
         other += rows * width)
      state.merge(shared[other]);
    shared[slot] = state;
  }
  __syncthreads();
  for (int column = thread; column < width; column += threads) {
    Reducer state = shared[column];
    for (int row = 1; row < rows; ++row)
      state.merge(shared[row * width + column]);
    deliver(job, int64_t{firstGroup} * N + column, state);
  }
}

template <typename Reducer>
__global__
__launch_bounds__(kBlockThreads) void mergeSplits(Reduction<Reducer> job,
                                                  int team) {
  awaitTurn();
  int64_t output = threadNumber<int64_t>() >> (__ffs(team) - 1);
  int member = threadIdx.x & (team - 1);
  const Reducer *partials =
      job.partials + op::min(output, job.outputs - 1) * job.splits;
  Reducer state = partials[member];
#pragma unroll 4
  for (int split = member + team; split < job.splits; split += team)
    state.merge(partials[split]);
  mergeTeam(state, team);
  if (member == 0 && output < job.outputs)
    job.finish(output, state);
}

/// The largest power of two within a warp and within `most`.
constexpr int getTeam(int64_t most) {
  int team = 1;
  while (team < kWarpThreads && 2 * team <= most)
    team *= 2;
  return team;
}

/// With `AlongRows` the body's lanes run along the reduction, and otherwise
/// across the outputs. Every thread that takes part gets an element.
template <bool AlongRows, typename Reducer, typename Body>
void launchReduce(rt::Context &context, Reduction<Reducer> job,
                  const Body &body) {
  // Blocks along columns need many registers, and should all run at once.
  constexpr int64_t kEnoughBlocks = AlongRows ? 2048 : 384, kStepsPerThread = 4;
  auto splitInto = [&](int64_t blocks, int64_t steps) {
    job.splits =
        min(job.splits, min(kEnoughBlocks / blocks, steps / kStepsPerThread));
    job.splits = max(job.splits, int64_t{1});
    return dim3(blocks, job.splits);
  };
  if constexpr (AlongRows) {
    int64_t steps = job.length / Body::kLanes;
    int team =
        getTeam(job.outputs < kEnoughBlocks ? steps : steps / kStepsPerThread);
    dim3 grid =
        splitInto(ceilDiv(job.outputs * team, kBlockThreads), steps / team);
    launch(context, reduceRows<Reducer, Body>, grid, kBlockThreads, job, team,
           body);
  } else {
    int64_t groups = job.outputs / Body::kLanes;
    // A small reduction gets narrow blocks, so as to have more of them.
    int64_t widest = 64;
    while (widest > 4 &&
           2 * ceilDiv(groups, widest) * job.splits < kEnoughBlocks)
      widest /= 2;
    int64_t blocks = ceilDiv(groups, max(widest, kBlockThreads / job.length));
    int64_t across = ceilDiv(groups, blocks);
    int64_t down = min(kBlockThreads / across, job.length);
    dim3 grid = splitInto(ceilDiv(groups, across), job.length / down);
    launch(context, reduceColumns<Reducer, Body>, grid, dim3(across, down), job,
           body);
  }
  if (job.splits > 1) {
    int team = getTeam(job.splits);
    launch(context, mergeSplits<Reducer>,
           ceilDiv(job.outputs * team, kBlockThreads), kBlockThreads, job,
           team);
  }
}

} // namespace autochunk::kernels

#endif // AUTOCHUNK_RUNTIME_KERNELS_CUDA_H
