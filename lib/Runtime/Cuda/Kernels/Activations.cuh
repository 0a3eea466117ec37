//===- Activations.cuh - The functions that end a product -----------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_ACTIVATIONS_CUH
#define AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_ACTIVATIONS_CUH

#include "TensorCores.cuh"

namespace autochunk::rt::cuda {

/// x / (1 + 2^power), for a result of type T.
template <typename T>
__device__ Wide<T> attenuate(Wide<T> x, Wide<T> power) {
  if constexpr (kIsHalf<T>) {
    float share = 1 + fastExp2(power);
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(share));
    return x * share;
  } else {
    return x / (1 + exp2(power));
  }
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

/// Calls `apply` with the activation as a function, unless there is none.
template <typename T, typename Apply>
__device__ void withActivation(Activation activation, Apply apply) {
  using Real = Wide<T>;
  constexpr double kLog2E = 1.4426950408889634,
                   kTanh = -1.5957691216057308 * kLog2E;
  if (activation == Activation::Relu)
    apply([](Real x) { return x < 0 ? Real(0) : x; });
  else if (activation == Activation::GeluTanh)
    apply([](Real x) {
      return attenuate<T>(x,
                          x * (Real(kTanh) + Real(kTanh * 0.044715) * (x * x)));
    });
  else if (activation == Activation::Gelu)
    apply([](Real x) { return gelu<T>(x); });
  else if (activation == Activation::Silu)
    apply([](Real x) { return attenuate<T>(x, x * Real(-kLog2E)); });
}

} // namespace autochunk::rt::cuda

#endif // AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_ACTIVATIONS_CUH
