//===- Cpu.h - Running generated kernels on the CPU -----------------------===//
//
// It includes next to nothing, because every kernel's compilation parses it.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_RUNTIME_KERNELS_CPU_H
#define AUTOCHUNK_RUNTIME_KERNELS_CPU_H

#include "autochunk/Runtime/Kernels/Interface.h"

#define AC_INLINE inline __attribute__((always_inline))
#define AC_FOR_LANES(lane, count)                                              \
  _Pragma("omp simd") for (int lane = 0; lane < (count); ++lane)
#define AC_LIBM(name) __builtin_##name

/// Defines a kernel, which does a range of the tasks of one of the jobs below.
/// It copies the job, so that no store can be taken to change that.
#define AC_KERNEL(name, ...)                                                   \
  extern "C" __attribute__((visibility("default"))) void name(                 \
      const __VA_ARGS__ *arguments, int64_t begin, int64_t end) {              \
    const auto job = *arguments;                                               \
    for (int64_t task = begin; task < end; ++task)                             \
      job.run(task);                                                           \
  }

// glibc's libmvec has these for whole vectors.
#if defined(__x86_64__) && !defined(__clang__) && __GLIBC_MINOR__ >= 35
extern "C" {
__attribute__((simd("notinbranch"))) float expf(float) noexcept;
__attribute__((simd("notinbranch"))) float logf(float) noexcept;
__attribute__((simd("notinbranch"))) float log1pf(float) noexcept;
__attribute__((simd("notinbranch"))) float sinf(float) noexcept;
__attribute__((simd("notinbranch"))) float cosf(float) noexcept;
__attribute__((simd("notinbranch"))) float tanhf(float) noexcept;
__attribute__((simd("notinbranch"))) float erff(float) noexcept;
}
#endif

#include "autochunk/Runtime/Kernels/Libm.h"

namespace autochunk::kernels {

struct Half {
  _Float16 value;

  Half() = default;
  AC_INLINE explicit Half(float x) : value(static_cast<_Float16>(x)) {}
};

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  /// Rounds to the nearest, and ties to even.
  AC_INLINE explicit BFloat16(float x) {
    auto wide = __builtin_bit_cast(uint32_t, x);
    bits = x != x ? 0x7FC0 : (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
  }
};

AC_INLINE float widen(Half x) { return x.value; }
AC_INLINE float widen(BFloat16 x) {
  return __builtin_bit_cast(float, uint32_t{x.bits} << 16);
}

AC_INLINE uint32_t multiplyHigh(uint32_t a, uint32_t b) {
  return uint64_t{a} * b >> 32;
}
AC_INLINE uint64_t multiplyHigh(uint64_t a, uint64_t b) {
  return __uint128_t{a} * b >> 64;
}

constexpr bool kSharesLoads = false;

template <typename Packet>
AC_INLINE Packet readPacket(const void *address) {
  Packet packet;
  __builtin_memcpy(&packet, address, sizeof(packet));
  return packet;
}

template <typename Packet>
AC_INLINE void writePacket(void *address, const Packet &packet) {
  __builtin_memcpy(address, &packet, sizeof(packet));
}

} // namespace autochunk::kernels

#include "autochunk/Runtime/Kernels/Reducers.h"

namespace autochunk::kernels {

/// A task is one vector.
template <typename Body>
struct Map {
  Body body;
  int64_t vectors;

  AC_INLINE void run(int64_t task) const { body(task); }
};

constexpr int64_t kLongestRun = 128;

/// Reduces a short run of vectors, lane by lane.
template <bool AlongRows, typename Reducer, typename Body>
AC_INLINE void reduceRun(const Body &body, int64_t output, int64_t begin,
                         int64_t end, Reducer *__restrict states) {
  constexpr int N = Body::kLanes;
  for (int64_t step = begin; step < end; ++step) {
    auto value = body(output, step);
    int64_t position = AlongRows ? step * N : step;
    if (step == begin) {
      AC_FOR_LANES(lane, N)
      states[lane] =
          Reducer::start(laneOf(value, lane), position + AlongRows * lane);
    } else {
      AC_FOR_LANES(lane, N)
      states[lane].add(laneOf(value, lane), position + AlongRows * lane);
    }
  }
  AC_FOR_LANES(lane, N) states[lane].close(end - begin);
}

/// With the maxima found first, no exponential waits for another, and they fill
/// whole vectors however few the lanes are.
template <bool AlongRows, typename T, typename Body>
AC_INLINE void reduceRun(const Body &body, int64_t output, int64_t begin,
                         int64_t end, ExpSum<T> *__restrict states) {
  constexpr int N = Body::kLanes;
  const int steps = static_cast<int>(end - begin);
  T terms[kLongestRun * N], maxima[N], sums[N] = {};
  AC_FOR_LANES(lane, N) maxima[lane] = -T(kInfinity);
  for (int step = 0; step < steps; ++step) {
    auto value = body(output, begin + step);
    AC_FOR_LANES(lane, N) {
      T x = terms[step * N + lane] = laneOf(value, lane);
      maxima[lane] = x > maxima[lane] ? x : maxima[lane];
    }
  }
  for (int step = 0; step < steps; ++step)
    AC_FOR_LANES(lane, N) {
      T &x = terms[step * N + lane];
      x = x == maxima[lane] ? 0 : x - maxima[lane];
    }
  AC_FOR_LANES(term, steps * N) terms[term] = libm::exp(terms[term]);
  for (int step = 0; step < steps; ++step)
    AC_FOR_LANES(lane, N) sums[lane] += terms[step * N + lane];
  AC_FOR_LANES(lane, N) states[lane] = {maxima[lane], sums[lane]};
}

/// Reduces vectors from `begin` to `end`, lane by lane. Halving the range keeps
/// the rounding error from growing with its length.
template <typename Reducer, bool AlongRows, typename Body>
void reduceRange(const Body &body, int64_t output, int64_t begin, int64_t end,
                 Reducer *__restrict states) {
  constexpr int N = Body::kLanes;
  if (end - begin > kLongestRun) {
    Reducer rest[N];
    int64_t middle = begin + (end - begin) / 2;
    reduceRange<Reducer, AlongRows>(body, output, begin, middle, states);
    reduceRange<Reducer, AlongRows>(body, output, middle, end, rest);
    AC_FOR_LANES(lane, N) states[lane].merge(rest[lane]);
    return;
  }
  reduceRun<AlongRows>(body, output, begin, end, states);
}

/// A task is one split of one group of outputs. With `AlongRows` the body's
/// lanes run along the reduction, and otherwise across the outputs.
template <bool AlongRows, typename Reducer, typename Body>
struct Reduce {
  Reduction<Reducer> job;
  Body body;

  AC_INLINE void run(int64_t task) const {
    constexpr int N = Body::kLanes;
    int64_t groups = AlongRows ? job.outputs : job.outputs / N;
    int64_t steps = AlongRows ? job.length / N : job.length;
    int64_t group = task % groups, split = task / groups;
    Reducer states[N];
    reduceRange<Reducer, AlongRows>(body, group, steps * split / job.splits,
                                    steps * (split + 1) / job.splits, states);
    for (int lane = 1; AlongRows && lane < N; ++lane)
      states[0].merge(states[lane]);
    for (int lane = 0; lane < (AlongRows ? 1 : N); ++lane)
      job.deliver(AlongRows ? group : group * N + lane, split, states[lane]);
  }
};

template <typename Reducer, typename Body>
using ReduceRows = Reduce<true, Reducer, Body>;
template <typename Reducer, typename Body>
using ReduceColumns = Reduce<false, Reducer, Body>;

/// A task is one row, which is reduced and then mapped with its statistics.
template <typename Reducer, typename Body>
struct MapRows {
  Body body;
  int64_t rows, steps;

  AC_INLINE void run(int64_t row) const {
    Reducer states[Body::kLanes];
    reduceRange<Reducer, true>(body, row, 0, steps, states);
    for (int lane = 1; lane < Body::kLanes; ++lane)
      states[0].merge(states[lane]);
    typename Reducer::Output statistics[kMostStatistics];
    states[0].write(statistics, 1);
    for (int64_t step = 0; step < steps; ++step)
      body(row, step, statistics);
  }
};

/// A task is one output.
template <typename Reducer>
struct MergeSplits {
  Reduction<Reducer> job;

  AC_INLINE void run(int64_t output) const {
    Reducer *states = job.getPartials(output);
    for (int64_t gap = 1; gap < job.splits; gap *= 2)
      for (int64_t split = 0; split + gap < job.splits; split += 2 * gap)
        states[split].merge(states[split + gap]);
    job.finish(output, states[0]);
  }
};

} // namespace autochunk::kernels

#endif // AUTOCHUNK_RUNTIME_KERNELS_CPU_H
