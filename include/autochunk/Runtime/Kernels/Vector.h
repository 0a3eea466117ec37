//===- Vector.h - The values that a generated kernel computes with --------===//
//
// A kernel body computes N neighbouring elements at once. A value that differs
// between these lanes is a Vec; one that does not is a plain scalar. Cpu.h or
// Cuda.h defines the macros, the half types and the few functions that differ
// between the targets, before including this.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_RUNTIME_KERNELS_VECTOR_H
#define AUTOCHUNK_RUNTIME_KERNELS_VECTOR_H

namespace autochunk::kernels {

/// A number that a kernel takes as an argument.
template <typename T>
struct alignas(8) Word {
  T value;

#ifndef __CUDACC_RTC__
  template <typename Number>
  Word(Number number) : value(T(number)) {}
#endif
  AC_INLINE operator T() const { return value; }
};

/// An extent that a kernel takes as an argument, to divide indices by. That
/// costs what it would if it were a constant. No such index is negative.
template <typename Index>
struct Divisor {
  Reciprocal by;

#ifndef __CUDACC_RTC__
  Divisor(int64_t extent) : by(Reciprocal::of(extent)) {}
#endif
  friend AC_INLINE Index operator/(Index index, const Divisor &extent) {
    if constexpr (sizeof(Index) == 4)
      return Index(multiplyHigh(uint32_t(index), extent.by.multiplier32) >>
                   extent.by.shift);
    else
      return Index(multiplyHigh(uint64_t(index), extent.by.multiplier64) >>
                   extent.by.shift);
  }
  friend AC_INLINE Index operator%(Index index, const Divisor &extent) {
    return index - index / extent * Index(extent.by.divisor);
  }
};

/// How a vector holds each element.
template <typename T>
struct Lane {
  using Type = T;
};

template <typename T, int N>
struct Vec {
  typename Lane<T>::Type lanes[N];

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

/// Loads `address[offset]`, where the address is aligned for N elements and the
/// offset depends on the lane alone. On a GPU, the lanes then share their
/// loads.
template <int N, typename T>
AC_INLINE auto loadLane(const T *address, int offset) {
  if constexpr (kSharesLoads)
    return load<N>(address + offset / N * N).lanes[offset % N];
  else
    return load(address + offset);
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

} // namespace autochunk::kernels

#endif // AUTOCHUNK_RUNTIME_KERNELS_VECTOR_H
