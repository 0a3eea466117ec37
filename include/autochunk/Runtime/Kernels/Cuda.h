//===- Cuda.h - Running generated kernels on a GPU ------------------------===//
//
// It includes no header of NVIDIA's. Those for the half types alone would take
// NVRTC several times as long as a kernel does.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_RUNTIME_KERNELS_CUDA_H
#define AUTOCHUNK_RUNTIME_KERNELS_CUDA_H

#include "autochunk/Runtime/Kernels/Interface.h"

#define AC_INLINE __device__ __forceinline__
#define AC_FOR_LANES(lane, count)                                              \
  _Pragma("unroll") for (int lane = 0; lane < (count); ++lane)
#define AC_LIBM(name) ::name

/// Defines a kernel, which does one of the jobs below.
#define AC_KERNEL(name, ...)                                                   \
  extern "C" __global__ __launch_bounds__(kBlockThreads) void name(            \
      __VA_ARGS__ job) {                                                       \
    awaitTurn();                                                               \
    job.run();                                                                 \
  }

// Generic code compares unsigned values with zero.
#pragma nv_diag_suppress 186

#include "autochunk/Runtime/Kernels/Libm.h"

namespace autochunk::kernels {

namespace libm {
AC_INLINE float rsqrt(float x) { return ::rsqrtf(x); }
AC_INLINE float fastExp(float x) { return __expf(x); }
AC_INLINE float fastDivide(float x, float y) { return __fdividef(x, y); }
} // namespace libm

/// These round to the nearest, and ties to even.
struct Half {
  uint16_t bits;

  Half() = default;
  AC_INLINE explicit Half(float x) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  }
};

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  AC_INLINE explicit BFloat16(float x) {
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  }
};

AC_INLINE float widen(Half x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}
AC_INLINE float widen(BFloat16 x) {
  return __uint_as_float(uint32_t{x.bits} << 16);
}

AC_INLINE uint32_t multiplyHigh(uint32_t a, uint32_t b) {
  return __umulhi(a, b);
}
AC_INLINE uint64_t multiplyHigh(uint64_t a, uint64_t b) {
  return __umul64hi(a, b);
}

constexpr bool kSharesLoads = true;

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

/// From sm_90 on, a kernel is launched while the one before it still runs.
AC_INLINE void awaitTurn() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// A thread computes one vector.
template <typename Body>
struct Map {
  Body body;
  Word<typename Body::Index> vectors;

  AC_INLINE void run() const {
    auto index = typename Body::Index(uint64_t{blockIdx.x} * kBlockThreads +
                                      threadIdx.x);
    __builtin_assume(index >= 0);
    if (index < vectors)
      body(index);
  }
};

//===----------------------------------------------------------------------===//
// Reductions
//===----------------------------------------------------------------------===//

/// A team is a row of a block: a power of two of threads, within one warp.
AC_INLINE int64_t getTeamNumber() {
  return int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
}

/// Merges the states of a team's threads into the first's.
template <typename Reducer>
AC_INLINE void mergeTeam(Reducer &state) {
  constexpr int kWords = (sizeof(Reducer) + 3) / 4;
  for (int gap = blockDim.x / 2; gap > 0; gap /= 2) {
    uint32_t words[kWords] = {};
    memcpy(words, &state, sizeof(state));
    AC_FOR_LANES(word, kWords)
    words[word] = __shfl_down_sync(~0U, words[word], gap);
    Reducer other;
    memcpy(&other, words, sizeof(other));
    state.merge(other);
  }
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

/// The body's lanes run along the reduction. A team reduces each row, or each
/// of its gridDim.y splits.
template <typename Reducer, typename Body>
struct ReduceRows {
  Reduction<Reducer> job;
  Body body;

  AC_INLINE void run() const {
    using Index = typename Body::Index;
    int64_t row = getTeamNumber();
    Reducer state;
    // Threads past the last row repeat it, as the shuffles need the whole warp.
    reduceSteps<true>(body, Index(op::min(row, job.outputs - 1)),
                      Index(blockIdx.y * blockDim.x + threadIdx.x),
                      Index(gridDim.y * blockDim.x),
                      Index(job.length / Body::kLanes), &state);
    mergeTeam(state);
    if (threadIdx.x == 0 && row < job.outputs)
      job.deliver(row, blockIdx.y, state);
  }
};

/// A team reduces a row, and then maps it with the statistics. It reads the row
/// again, from the cache.
template <typename Reducer, typename Body>
struct MapRows {
  Body body;
  Word<typename Body::Index> rows, steps;

  AC_INLINE void run() const {
    using Index = typename Body::Index;
    auto row = Index(op::min<int64_t, int64_t>(getTeamNumber(), rows - 1));
    __builtin_assume(row >= 0);
    Reducer state;
    reduceSteps<true>(body, row, Index(threadIdx.x), Index(blockDim.x),
                      Index(steps), &state);
    mergeTeam(state);
    typename Reducer::Output statistics[kMostStatistics] = {};
    state.write(statistics, 1);
    for (auto &statistic : statistics)
      statistic = __shfl_sync(~0U, statistic, 0, blockDim.x);
    if (getTeamNumber() < rows)
      for (Index step = threadIdx.x; step < steps; step += blockDim.x)
        body(row, step, statistics);
  }
};

/// The body's lanes run across the outputs, and so do the threads in x. They
/// share the reduction in y.
template <typename Reducer, typename Body>
struct ReduceColumns {
  Reduction<Reducer> job;
  Body body;

  AC_INLINE void run() const;
};

template <typename Reducer, typename Body>
AC_INLINE void ReduceColumns<Reducer, Body>::run() const {
  using Index = typename Body::Index;
  constexpr int N = Body::kLanes;
  __shared__ Reducer shared[kBlockThreads * N];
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
    job.deliver(int64_t{firstGroup} * N + column, blockIdx.y, state);
  }
}

/// A team merges the splits of each output.
template <typename Reducer>
struct MergeSplits {
  Reduction<Reducer> job;

  AC_INLINE void run() const {
    int64_t output = getTeamNumber();
    const Reducer *partials = job.getPartials(op::min(output, job.outputs - 1));
    Reducer state = partials[threadIdx.x];
#pragma unroll 4
    for (int split = threadIdx.x + blockDim.x; split < job.splits;
         split += blockDim.x)
      state.merge(partials[split]);
    mergeTeam(state);
    if (threadIdx.x == 0 && output < job.outputs)
      job.finish(output, state);
  }
};

} // namespace autochunk::kernels

#endif // AUTOCHUNK_RUNTIME_KERNELS_CUDA_H
