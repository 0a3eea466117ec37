//===- Vector.h - The values that a generated kernel computes with --------===//
//
// A kernel body computes N neighbouring elements at once. A value that differs
// between these lanes is a Vec; one that does not is a plain scalar. Cpu.h or
// Cuda.h defines the macros and the half types before including this.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_RUNTIME_KERNELS_VECTOR_H
#define AUTOCHUNK_RUNTIME_KERNELS_VECTOR_H

/// Begins the definition of the rt::Program. It only makes calls, thousands of
/// them, so optimising it would cost much and gain nothing.
#ifdef __clang__
#define AC_UNOPTIMIZED optnone
#else
#define AC_UNOPTIMIZED optimize("O0")
#endif
#define AC_PROGRAM                                                             \
  extern "C" __attribute__((visibility("default"),                             \
                            AC_UNOPTIMIZED)) void autochunk_program

namespace autochunk::kernels {

template <typename T, int N>
struct Vec {
  T lanes[N];

  Vec() = default;
  AC_INLINE Vec(T value) { AC_FOR_LANES(lane, N) lanes[lane] = value; }
};

template <typename T>
inline constexpr int kLanes = 0;
template <typename T, int N>
inline constexpr int kLanes<Vec<T, N>> = N;

template <typename T>
AC_INLINE T laneOf(T value, int) {
  return value;
}
template <typename T, int N>
AC_INLINE T laneOf(const Vec<T, N> &value, int lane) {
  return value.lanes[lane];
}

/// The vector of `compute(lane)`.
template <int N, typename F>
AC_INLINE auto eachLane(F compute) {
  Vec<decltype(compute(0)), N> result;
  AC_FOR_LANES(lane, N) result.lanes[lane] = compute(lane);
  return result;
}

/// Applies the scalar function `F::apply` to any mix of scalars and vectors.
template <typename F>
struct Lanewise {
  template <typename... Values>
  static AC_INLINE auto call(const Values &...values) {
    constexpr int lanes = (kLanes<Values> | ...);
    if constexpr (lanes == 0) {
      return F::apply(values...);
    } else {
      Vec<decltype(F::apply(laneOf(values, 0)...)), lanes> result;
      AC_FOR_LANES(lane, lanes)
      result.lanes[lane] = F::apply(laneOf(values, lane)...);
      return result;
    }
  }
};

/// Half types are only stored: they are widened when loaded.
template <typename T>
AC_INLINE T widen(T value) {
  return value;
}

template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Packet {
  T elements[N];
};

template <typename T>
AC_INLINE auto load(const T *address) {
  return widen(*address);
}

/// Loads adjacent elements from an address that is aligned for all of them.
template <int N, typename T>
AC_INLINE auto load(const T *address) {
  Packet<T, N> packet = readPacket<Packet<T, N>>(address);
  Vec<decltype(widen(*address)), N> result;
  AC_FOR_LANES(lane, N) result.lanes[lane] = widen(packet.elements[lane]);
  return result;
}

template <typename T, typename Value>
AC_INLINE void store(T *address, Value value) {
  *address = T(value);
}

template <int N, typename T, typename Value>
AC_INLINE void store(T *address, const Value &value) {
  Packet<T, N> packet;
  AC_FOR_LANES(lane, N) packet.elements[lane] = T(laneOf(value, lane));
  writePacket(address, packet);
}

/// The tensor that begins `offset` bytes into the arena or an output.
template <typename T>
T *tensorAt(void *base, int64_t offset) {
  return reinterpret_cast<T *>(static_cast<char *>(base) + offset);
}

} // namespace autochunk::kernels

#endif // AUTOCHUNK_RUNTIME_KERNELS_VECTOR_H
