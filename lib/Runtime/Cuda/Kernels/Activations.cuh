//===- Activations.cuh - The functions that end a product -----------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_ACTIVATIONS_CUH
#define AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_ACTIVATIONS_CUH

#include "TensorCores.cuh"

namespace autochunk::rt::cuda {

constexpr double kLog2E = 1.4426950408889634;

// Each of these is as accurate as a result of type T needs.

template <typename T>
__device__ Wide<T> divide(Wide<T> x, Wide<T> by) {
  if constexpr (kIsHalf<T>) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(by));
    return x * by;
  } else {
    return x / by;
  }
}

template <typename T>
__device__ Wide<T> powerOfTwo(Wide<T> power) {
  if constexpr (kIsHalf<T>)
    return fastExp2(power);
  else
    return exp2(power);
}

/// x / (1 + 2^power)
template <typename T>
__device__ Wide<T> attenuate(Wide<T> x, Wide<T> power) {
  return divide<T>(x, 1 + powerOfTwo<T>(power));
}

/// e^x - 1
template <typename T>
__device__ Wide<T> growth(Wide<T> x) {
  if constexpr (kIsHalf<T>)
    return fabsf(x) < 0x1p-6F ? fmaf(0.5F * x, x, x)
                              : fastExp2(x * float(kLog2E)) - 1;
  else
    return expm1(x);
}

/// For a half type this is relu(x) - |x| * tail(|x|), with a polynomial for the
/// logarithm of the normal distribution's tail. That errs by 1.3e-5 at most.
template <typename T>
__device__ Wide<T> gelu(Wide<T> x) {
  if constexpr (kIsHalf<T>) {
    float size = fabsf(x), power = -0.00030526466f;
    for (float term :
         {0.005718302f, -0.047999986f, -0.46428573f, -1.1491581f, -1.0001187f})
      power = fmaf(power, size, term);
    return fmaf(size, 0.5f - fastExp2(power), 0.5f * x);
  } else {
    return T(0.5) * x * (1 + erf(x * T(0.70710678118654752440)));
  }
}

template <typename Real>
__device__ Real relu(Real x) {
  return x < 0 ? Real(0) : x;
}

/// Calls `apply` with the activation as a function, unless there is none.
template <typename T, typename Apply>
__device__ void withActivation(Activator activator, Apply apply) {
  using Real = Wide<T>;
  constexpr double kTanh = -1.5957691216057308 * kLog2E;
  auto relu6 = [](Real x) { return x > 6 ? Real(6) : relu(x); };
  switch (activator.kind) {
  case Activation::None:
    return;
  case Activation::Relu:
    return apply([](Real x) { return relu(x); });
  case Activation::GeluTanh:
    return apply([](Real x) {
      return attenuate<T>(x,
                          x * (Real(kTanh) + Real(kTanh * 0.044715) * (x * x)));
    });
  case Activation::Gelu:
    return apply([](Real x) { return gelu<T>(x); });
  case Activation::Silu:
  case Activation::QuickGelu:
    return apply([factor = activator.kind == Activation::Silu
                               ? Real(-kLog2E)
                               : Real(-1.702 * kLog2E)](Real x) {
      return attenuate<T>(x, x * factor);
    });
  case Activation::LeakyRelu:
    return apply([slope = Real(activator.slope)](Real x) {
      return x < 0 ? slope * x : x;
    });
  case Activation::Relu6:
    return apply(relu6);
  case Activation::SquaredRelu:
    return apply([](Real x) { return relu(x) * relu(x); });
  case Activation::HardSwish:
    return apply([=](Real x) { return x * Real(1.0 / 6) * relu6(x + 3); });
  case Activation::Mish:
    // tanh(log(1 + e)) is n / (n + 2), where n = e * (e + 2).
    return apply([](Real x) {
      Real e = powerOfTwo<T>(min(x, Real(20)) * Real(kLog2E)), n = e * (e + 2);
      return x * divide<T>(n, n + 2);
    });
  case Activation::Elu:
    return apply([](Real x) { return x < 0 ? growth<T>(x) : x; });
  case Activation::Sigmoid:
    return apply([](Real x) { return attenuate<T>(1, x * Real(-kLog2E)); });
  case Activation::Tanh:
    return apply([](Real x) {
      Real less = growth<T>(-2 * abs(x));
      return copysign(divide<T>(less, less + 2), x);
    });
  }
}

/// Likewise for what comes before a convolution, which may be the identity.
template <typename T, typename Apply>
__device__ void withPrologue(Activation prologue, Apply apply) {
  if (prologue == Activation::Silu)
    apply([](float x) { return attenuate<T>(x, x * float(-kLog2E)); });
  else
    apply([least = prologue == Activation::Relu ? 0 : -INFINITY](float x) {
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(least));
      return x;
    });
}

} // namespace autochunk::rt::cuda

#endif // AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_ACTIVATIONS_CUH
