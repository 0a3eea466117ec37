//===- Libm.h - The C library's functions that kernels use ----------------===//

#ifndef AUTOCHUNK_RUNTIME_KERNELS_LIBM_H
#define AUTOCHUNK_RUNTIME_KERNELS_LIBM_H

/// Those that graph.map offers under their own names.
// clang-format off
#define AC_LIBM_UNARY(X)                                                       \
  X(floor) X(ceil) X(trunc) X(exp) X(expm1) X(log) X(log1p) X(sqrt) X(sin)     \
  X(cos) X(tan) X(asin) X(acos) X(atan) X(sinh) X(cosh) X(tanh) X(asinh)       \
  X(acosh) X(atanh) X(erf) X(erfc) X(lgamma)
#define AC_LIBM_BINARY(X) X(atan2) X(hypot) X(copysign) X(nextafter)
// clang-format on

#define AC_OVERLOAD_UNARY(name)                                                \
  AC_INLINE float name(float x) { return AC_LIBM(name##f)(x); }                \
  AC_INLINE double name(double x) { return AC_LIBM(name)(x); }
#define AC_OVERLOAD_BINARY(name)                                               \
  AC_INLINE float name(float x, float y) { return AC_LIBM(name##f)(x, y); }    \
  AC_INLINE double name(double x, double y) { return AC_LIBM(name)(x, y); }

namespace autochunk::kernels::libm {

AC_LIBM_UNARY(AC_OVERLOAD_UNARY)
AC_OVERLOAD_UNARY(fabs)
AC_OVERLOAD_UNARY(rint)
AC_LIBM_BINARY(AC_OVERLOAD_BINARY)
AC_OVERLOAD_BINARY(fmod)
AC_OVERLOAD_BINARY(pow)

// A target may overload these for float, giving up a few ulps for speed.
template <typename T>
AC_INLINE T rsqrt(T x) {
  return 1 / sqrt(x);
}
template <typename T>
AC_INLINE T fastExp(T x) {
  return exp(x);
}
template <typename T>
AC_INLINE T fastDivide(T x, T y) {
  return x / y;
}

} // namespace autochunk::kernels::libm

#undef AC_OVERLOAD_BINARY
#undef AC_OVERLOAD_UNARY

#endif // AUTOCHUNK_RUNTIME_KERNELS_LIBM_H
