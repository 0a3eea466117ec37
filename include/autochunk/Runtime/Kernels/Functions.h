//===- Functions.h - The scalar functions of graph.map, and of indices ----===//
//
// Kernels must be built without contracting a product and a sum into one
// instruction. A value that two kernels compute has to be the same in both, or
// the largest element of a row less the row's maximum would not be zero.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_RUNTIME_KERNELS_FUNCTIONS_H
#define AUTOCHUNK_RUNTIME_KERNELS_FUNCTIONS_H

#include "autochunk/Runtime/Kernels/Vector.h"

namespace autochunk::kernels {

template <typename T>
inline constexpr bool kIsFloat = T(0.5) != T(0) && T(0.5) != T(1);
template <typename T>
inline constexpr bool kIsSigned = T(-1) < T(0);
template <typename T>
inline constexpr bool kIsBool = T(2) == T(1);

constexpr float kInfinity = __builtin_bit_cast(float, 0x7F800000);
constexpr float kNaN = __builtin_bit_cast(float, 0x7FC00000);

namespace scalar {

/// `x` in a type whose arithmetic wraps, where that of `T` would be undefined.
template <typename T>
AC_INLINE auto wrapping(T x) {
  if constexpr (kIsFloat<T>)
    return x;
  else if constexpr (sizeof(T) <= 4)
    return uint32_t(x);
  else
    return uint64_t(x);
}

template <typename T>
AC_INLINE T divide(T x, T y) {
  if constexpr (kIsFloat<T>)
    return x / y;
  else if (kIsSigned<T> && y == T(-1))
    return T(-wrapping(x));
  else
    return y == 0 ? T(0) : T(x / y);
}

template <typename T>
AC_INLINE T remainder(T x, T y) {
  if constexpr (kIsFloat<T>)
    return libm::fmod(x, y);
  else
    return y == 0 || (kIsSigned<T> && y == T(-1)) ? T(0) : T(x % y);
}

template <typename T>
AC_INLINE bool roundsUp(T rest, T y) {
  return kIsSigned<T> && rest != T(0) && (rest < T(0)) != (y < T(0));
}

template <typename T>
AC_INLINE T modulo(T x, T y) {
  T rest = remainder(x, y);
  return roundsUp(rest, y) ? T(rest + y) : rest;
}

/// Agrees with `modulo`, which flooring a rounded quotient would not.
template <typename T>
AC_INLINE T floorDivide(T x, T y) {
  T rest = remainder(x, y);
  T quotient = T(divide(T(x - rest), y) - T(roundsUp(rest, y)));
  if constexpr (kIsFloat<T>) {
    if (y == 0 || quotient == 0)
      return y == 0 ? x / y : libm::copysign(T(0), x / y);
    T whole = libm::floor(quotient);
    return quotient - whole > T(0.5) ? whole + 1 : whole;
  } else {
    return quotient;
  }
}

template <typename T>
AC_INLINE T power(T x, T y) {
  if constexpr (kIsFloat<T>) {
    return libm::pow(x, y);
  } else {
    if (kIsSigned<T> && y < T(0))
      return x == T(1) || x == T(-1) ? (y & 1 ? x : T(1)) : T(0);
    uint64_t result = 1, base = x;
    for (uint64_t bits = y; bits; bits >>= 1, base *= base)
      result *= bits & 1 ? base : 1;
    return T(result);
  }
}

template <typename T>
AC_INLINE T absolute(T x) {
  if constexpr (kIsFloat<T>)
    return libm::fabs(x);
  else
    return kIsSigned<T> && x < T(0) ? T(-wrapping(x)) : x;
}

template <typename T>
AC_INLINE bool shiftsOut(T bits) {
  return uint64_t(bits) >= 8 * sizeof(T);
}

template <typename T>
AC_INLINE T timesSigmoid(T factor, T x) {
  return libm::fastDivide(factor, 1 + libm::fastExp(-x));
}

} // namespace scalar

/// One function for each keyword of graph.map.
namespace op {

#define AC_FUNCTION(name, Result, parameters, ...)                             \
  struct name##Function {                                                      \
    template <typename T>                                                      \
    static AC_INLINE Result apply parameters {                                 \
      return Result(__VA_ARGS__);                                              \
    }                                                                          \
  };                                                                           \
  template <typename... Values>                                                \
  AC_INLINE auto name(const Values &...values) {                               \
    return Lanewise<name##Function>::call(values...);                          \
  }
#define AC_UNARY(name, ...) AC_FUNCTION(name, T, (T x), __VA_ARGS__)
#define AC_BINARY(name, ...) AC_FUNCTION(name, T, (T x, T y), __VA_ARGS__)
#define AC_COMPARISON(name, op) AC_FUNCTION(name, bool, (T x, T y), x op y)
#define AC_UNARY_FROM_LIBM(name) AC_UNARY(name, libm::name(x))
#define AC_BINARY_FROM_LIBM(name) AC_BINARY(name, libm::name(x, y))

AC_UNARY(neg, -scalar::wrapping(x))
AC_UNARY(abs, scalar::absolute(x))
AC_UNARY(sign, (x > T(0)) - (kIsSigned<T> && x < T(0)))
AC_UNARY(relu, x < T(0) ? T(0) : x)
AC_UNARY(bit_not, kIsBool<T> ? T(!x) : T(~uint64_t(x)))
AC_UNARY(round, libm::rint(x))
AC_UNARY(rsqrt, libm::rsqrt(x))
AC_UNARY(sigmoid, scalar::timesSigmoid(T(1), x))
AC_UNARY(silu, scalar::timesSigmoid(x, x))
AC_UNARY(gelu, T(0.5) * x * (1 + libm::erf(x * T(0.70710678118654752440))))
// 1 + tanh(u) is 2 * sigmoid(2 * u).
AC_UNARY(gelu_tanh, scalar::timesSigmoid(x, T(1.59576912160573071176) * x *
                                                (1 + T(0.044715) * x * x)))
AC_LIBM_UNARY(AC_UNARY_FROM_LIBM)
AC_FUNCTION(is_nan, bool, (T x), x != x)
AC_FUNCTION(is_inf, bool, (T x), libm::fabs(x) == T(kInfinity))

AC_COMPARISON(eq, ==)
AC_COMPARISON(ne, !=)
AC_COMPARISON(lt, <)
AC_COMPARISON(le, <=)
AC_COMPARISON(gt, >)
AC_COMPARISON(ge, >=)
AC_BINARY(add, scalar::wrapping(x) + y)
AC_BINARY(sub, scalar::wrapping(x) - y)
AC_BINARY(mul, scalar::wrapping(x) * y)
AC_BINARY(div, scalar::divide(x, y))
AC_BINARY(floordiv, scalar::floorDivide(x, y))
AC_BINARY(rem, scalar::remainder(x, y))
AC_BINARY(mod, scalar::modulo(x, y))
AC_BINARY(pow, scalar::power(x, y))
AC_BINARY(max, x > y || x != x ? x : y)
AC_BINARY(min, x < y || x != x ? x : y)
AC_LIBM_BINARY(AC_BINARY_FROM_LIBM)
AC_BINARY(bit_and, (x) & (y))
AC_BINARY(bit_or, x | y)
AC_BINARY(bit_xor, x ^ y)
AC_BINARY(shl, scalar::shiftsOut(y) ? 0 : uint64_t(x) << y)
AC_BINARY(shr, scalar::shiftsOut(y) ? T(-(kIsSigned<T> &&x < T(0))) : T(x >> y))
AC_FUNCTION(select, T, (bool condition, T x, T y), condition ? x : y)

/// Whether `x` takes the place of the largest value so far, `y`.
AC_FUNCTION(exceeds, bool, (T x, T y), x > y || (x != x && y == y))

#undef AC_BINARY_FROM_LIBM
#undef AC_UNARY_FROM_LIBM
#undef AC_COMPARISON
#undef AC_BINARY
#undef AC_UNARY
#undef AC_FUNCTION

template <typename To>
struct CastFunction {
  template <typename T>
  static AC_INLINE auto apply(T x) {
    if constexpr (sizeof(To) == 2 && sizeof(widen(To())) == 4)
      return widen(To(float(x)));
    else if constexpr (kIsFloat<T> && !kIsFloat<To> && !kIsBool<To> &&
                       sizeof(To) < 8)
      return kIsSigned<To> ? To(int32_t(x)) : To(int64_t(x)); // As in PyTorch.
    else
      return To(x);
  }
};

/// Rounds to `To`, and gives the result in the type that `To` computes in.
template <typename To, typename Value>
AC_INLINE auto cast(const Value &value) {
  return Lanewise<CastFunction<To>>::call(value);
}

} // namespace op

//===----------------------------------------------------------------------===//
// Indices
//===----------------------------------------------------------------------===//

template <typename Index>
AC_INLINE Index clampIndex(Index index, Index extent) {
  return index < 0 ? 0 : index < extent ? index : extent - 1;
}

template <typename Index>
AC_INLINE Index reflectIndex(Index index, Index extent) {
  return index < 0 ? -index : index < extent ? index : 2 * (extent - 1) - index;
}

/// The first fault of a call stays, as later ones may only follow from it.
AC_INLINE bool require(bool holds, int64_t word, int32_t *fault) {
  if (!holds && *fault == 0)
    *fault = int32_t(word);
  return holds;
}

template <typename Index>
AC_INLINE Index checkIndex(int64_t index, Index extent, Index word,
                           int32_t *fault) {
  if (index < 0)
    index += extent;
  bool isInside = index >= 0 && index < extent;
  return require(isInside, word, fault) ? Index(index) : 0;
}

/// The place at which graph.resize samples: an element, and how far past it.
template <typename Index, typename T>
struct Sample {
  Index index;
  T fraction;

  AC_INLINE Sample(Index to, T scale, T before, T after) {
    T position = (T(to) + before) * scale + after;
    T whole = libm::floor(position);
    index = Index(whole);
    fraction = position - whole;
  }

  AC_INLINE T linearWeight(int tap) const {
    return tap == 0 ? 1 - fraction : fraction;
  }

  /// Keys' kernel, for the taps from -1 to 2.
  AC_INLINE T cubicWeight(int tap) const {
    constexpr T a = -0.75;
    T d = libm::fabs(fraction - T(tap));
    return tap == 0 || tap == 1 ? ((a + 2) * d - (a + 3)) * d * d + 1
                                : ((a * d - 5 * a) * d + 8 * a) * d - 4 * a;
  }
};

} // namespace autochunk::kernels

#endif // AUTOCHUNK_RUNTIME_KERNELS_FUNCTIONS_H
