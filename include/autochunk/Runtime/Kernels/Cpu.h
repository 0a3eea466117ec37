//===- Cpu.h - Running generated kernels on the CPU -----------------------===//
//
// It includes next to nothing, because every model's compilation parses it.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_RUNTIME_KERNELS_CPU_H
#define AUTOCHUNK_RUNTIME_KERNELS_CPU_H

#include "autochunk/Runtime/Program.h"

#define AC_INLINE inline __attribute__((always_inline))
#define AC_TABLE static const
#define AC_FOR_LANES(lane, count)                                              \
  _Pragma("omp simd") for (int lane = 0; lane < (count); ++lane)
#define AC_LIBM(name) __builtin_##name

// glibc's libmvec has these for whole vectors.
#if defined(__x86_64__) && !defined(__clang__) && __GLIBC_MINOR__ >= 35
extern "C" {
__attribute__((simd("notinbranch"))) float expf(float) noexcept;
__attribute__((simd("notinbranch"))) float logf(float) noexcept;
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

/// Has the threads share the indices up to `count`, if `work` is worth it.
/// `task` gets the state and a range. As this is no template, OpenMP's code is
/// compiled once for all kernels.
__attribute__((noinline)) inline void
parallelFor(int64_t count, int64_t work, const void *state,
            void (*task)(const void *, int64_t, int64_t)) {
  constexpr int64_t kWorkPerPart = 1 << 14;
  int64_t parts = op::min(work / kWorkPerPart, count);
  if (parts < 2)
    return task(state, 0, count);
  int64_t size = (count + parts - 1) / parts;
#pragma omp parallel for schedule(static)
  for (int64_t begin = 0; begin < count; begin += size)
    task(state, begin, op::min(begin + size, count));
}

template <typename F>
void parallelFor(int64_t count, int64_t work, const F &task) {
  parallelFor(count, work, &task,
              [](const void *state, int64_t begin, int64_t end) {
                const F local = *static_cast<const F *>(state);
                for (int64_t index = begin; index < end; ++index)
                  local(index);
              });
}

template <typename Body>
void launchMap(rt::Context &, int64_t vectors, const Body &body) {
  parallelFor(vectors, vectors * Body::kLanes, body);
}

/// Reduces vectors from `begin` to `end`, lane by lane. Halving the range keeps
/// the rounding error from growing with its length.
template <typename Reducer, bool AlongRows, typename Body>
void reduceRange(const Body &body, int64_t output, int64_t begin, int64_t end,
                 Reducer *__restrict states) {
  constexpr int N = Body::kLanes;
  constexpr int64_t kLongestRun = 128;
  if (end - begin > kLongestRun) {
    Reducer rest[N];
    int64_t middle = begin + (end - begin) / 2;
    reduceRange<Reducer, AlongRows>(body, output, begin, middle, states);
    reduceRange<Reducer, AlongRows>(body, output, middle, end, rest);
    AC_FOR_LANES(lane, N) states[lane].merge(rest[lane]);
    return;
  }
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

/// With `AlongRows` the body's lanes run along the reduction, and otherwise
/// across the outputs.
template <bool AlongRows, typename Reducer, typename Body>
void launchReduce(rt::Context &, const Reduction<Reducer> &job,
                  const Body &body) {
  constexpr int N = Body::kLanes;
  int64_t groups = AlongRows ? job.outputs : job.outputs / N;
  int64_t steps = AlongRows ? job.length / N : job.length;
  parallelFor(groups * job.splits, job.outputs * job.length, [=](int64_t task) {
    int64_t group = task % groups, split = task / groups;
    Reducer states[N];
    reduceRange<Reducer, AlongRows>(body, group, steps * split / job.splits,
                                    steps * (split + 1) / job.splits, states);
    for (int lane = 1; AlongRows && lane < N; ++lane)
      states[0].merge(states[lane]);
    for (int lane = 0; lane < (AlongRows ? 1 : N); ++lane) {
      int64_t output = AlongRows ? group : group * N + lane;
      if (job.splits == 1)
        job.finish(output, states[lane]);
      else
        job.partials[output * job.splits + split] = states[lane];
    }
  });
  if (job.splits == 1)
    return;
  for (int64_t output = 0; output < job.outputs; ++output) {
    Reducer *states = job.partials + output * job.splits;
    for (int64_t gap = 1; gap < job.splits; gap *= 2)
      for (int64_t split = 0; split + gap < job.splits; split += 2 * gap)
        states[split].merge(states[split + gap]);
    job.finish(output, states[0]);
  }
}

} // namespace autochunk::kernels

#endif // AUTOCHUNK_RUNTIME_KERNELS_CPU_H
