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

/// g++ vectorises no array of bool, and is best with masks as wide as floats.
template <>
struct Lane<bool> {
  using Type = int32_t;
};

/// Converts N lanes by way of 16 bits. In one step g++ would do each alone.
template <int N, typename To, typename From>
AC_INLINE void convertLanes(To *to, const From *from) {
  using Source [[gnu::vector_size(N * sizeof(From))]] = From;
  using Middle [[gnu::vector_size(N * sizeof(int16_t))]] = int16_t;
  using Target [[gnu::vector_size(N * sizeof(To))]] = To;
  Middle middle = __builtin_convertvector(readPacket<Source>(from), Middle);
  writePacket(to, __builtin_convertvector(middle, Target));
}

template <int N>
AC_INLINE Vec<bool, N> load(const bool *address) {
  Vec<bool, N> mask;
  convertLanes<N>(mask.lanes, reinterpret_cast<const uint8_t *>(address));
  return mask;
}

template <int N>
AC_INLINE void store(bool *address, const Vec<bool, N> &mask) {
  convertLanes<N>(reinterpret_cast<uint8_t *>(address), mask.lanes);
}

/// A task is one vector.
template <typename Body>
struct Map {
  Body body;
  int64_t vectors;

  AC_INLINE void run(int64_t task) const { body(task); }
};

constexpr int64_t kLongestRun = 128;

/// Each of these reduces a short run of vectors, lane by lane. They keep every
/// part of the states in a vector of its own, and so in a register.
template <bool AlongRows, typename T, typename Function, typename Body>
AC_INLINE void reduceRun(const Body &body, int64_t output, int64_t begin,
                         int64_t end, Fold<T, Function> *__restrict states) {
  Vec<T, Body::kLanes> all = body(output, begin);
  for (int64_t step = begin + 1; step < end; ++step)
    all = Lanewise<Function>::call(all, body(output, step));
  AC_FOR_LANES(lane, Body::kLanes) states[lane] = {laneOf(all, lane)};
}

template <bool AlongRows, typename T, bool IsMax, typename Body>
AC_INLINE void reduceRun(const Body &body, int64_t output, int64_t begin,
                         int64_t end, Position<T, IsMax> *__restrict states) {
  constexpr int N = Body::kLanes;
  Vec<T, N> best = body(output, begin);
  Vec<int32_t, N> steps = 0;
  for (int32_t step = 1; step < end - begin; ++step) {
    auto value = body(output, begin + step);
    AC_FOR_LANES(lane, N) {
      T x = laneOf(value, lane), y = laneOf(best, lane);
      bool wins = !(IsMax ? x <= y : x >= y) & (y == y);
      best.lanes[lane] = wins ? x : y;
      steps.lanes[lane] = wins ? step : steps.lanes[lane];
    }
  }
  for (int lane = 0; lane < N; ++lane) {
    int64_t step = begin + steps.lanes[lane];
    states[lane] = {laneOf(best, lane), AlongRows ? step * N + lane : step};
  }
}

template <bool AlongRows, typename T, typename Body>
AC_INLINE void reduceRun(const Body &body, int64_t output, int64_t begin,
                         int64_t end, Moments<T> *__restrict states) {
  using Lanes = Vec<T, Body::kLanes>;
  Lanes first = body(output, begin), sums = op::sub(first, first),
        squares = sums;
  for (int64_t step = begin + 1; step < end; ++step) {
    Lanes distance = op::sub(body(output, step), first);
    sums = op::add(sums, distance);
    squares = op::add(squares, op::mul(distance, distance));
  }
  AC_FOR_LANES(lane, Body::kLanes) {
    states[lane] = {first.lanes[lane], sums.lanes[lane], squares.lanes[lane]};
    states[lane].close(end - begin);
  }
}

/// With the maxima found first, no exponential waits for another, and they fill
/// whole vectors however few the lanes are.
template <bool AlongRows, typename T, typename Body>
AC_INLINE void reduceRun(const Body &body, int64_t output, int64_t begin,
                         int64_t end, ExpSum<T> *__restrict states) {
  constexpr int N = Body::kLanes;
  const int64_t steps = end - begin;
  T terms[kLongestRun * N];
  Vec<T, N> maxima = -T(kInfinity), sums = T(0);
  for (int64_t step = 0; step < steps; ++step) {
    auto value = body(output, begin + step);
    store<N>(terms + step * N, value);
    maxima = op::select(op::gt(value, maxima), value, maxima);
  }
  for (T *at = terms; at < terms + steps * N; at += N) {
    Vec<T, N> x = load<N>(at);
    store<N>(at, op::select(op::eq(x, maxima), T(0), op::sub(x, maxima)));
  }
  AC_FOR_LANES(term, steps * N) terms[term] = libm::exp(terms[term]);
  for (T *at = terms; at < terms + steps * N; at += N)
    sums = op::add(sums, load<N>(at));
  AC_FOR_LANES(lane, N) states[lane] = {maxima.lanes[lane], sums.lanes[lane]};
}

template <typename Reducer, bool AlongRows, typename Body>
void reduceHalves(const Body &, int64_t, int64_t, int64_t, Reducer *);

/// Reduces vectors from `begin` to `end`, lane by lane.
template <typename Reducer, bool AlongRows, typename Body>
AC_INLINE void reduceRange(const Body &body, int64_t output, int64_t begin,
                           int64_t end, Reducer *states) {
  if (end - begin > kLongestRun)
    reduceHalves<Reducer, AlongRows>(body, output, begin, end, states);
  else
    reduceRun<AlongRows>(body, output, begin, end, states);
}

/// Halving keeps the rounding error from growing with the length.
template <typename Reducer, bool AlongRows, typename Body>
void reduceHalves(const Body &body, int64_t output, int64_t begin, int64_t end,
                  Reducer *states) {
  Reducer halves[2][Body::kLanes];
  int64_t bounds[] = {begin, begin + (end - begin) / 2, end};
#pragma GCC unroll 1
  for (int half = 0; half < 2; ++half)
    reduceRange<Reducer, AlongRows>(body, output, bounds[half],
                                    bounds[half + 1], halves[half]);
  AC_FOR_LANES(lane, Body::kLanes) {
    states[lane] = halves[0][lane];
    states[lane].merge(halves[1][lane]);
  }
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
    int64_t group = task, split = 0, begin = 0, end = steps;
    if (job.splits > 1) {
      group = task % groups;
      split = task / groups;
      begin = steps * split / job.splits;
      end = steps * (split + 1) / job.splits;
    }
    Reducer states[N];
    reduceRange<Reducer, AlongRows>(body, group, begin, end, states);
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
