//===- Activations.h - The functions that end a library call --------------===//

#ifndef AUTOCHUNK_RUNTIME_LIBRARY_ACTIVATIONS_H
#define AUTOCHUNK_RUNTIME_LIBRARY_ACTIVATIONS_H

#include "autochunk/Runtime/Library/Common.h"

#include <cmath>
#include <numbers>

namespace autochunk::rt {

/// Calls `apply` with the activation as a function of a Real. Each keeps a NaN.
/// It is inlined, so as to be compiled for each caller's vectors.
template <typename Real, typename Apply>
[[gnu::always_inline]] inline auto withActivation(Activator activator,
                                                  Apply apply) {
  static constexpr auto kRelu = [](Real x) { return x < 0 ? 0 : x; };
  static constexpr auto kRelu6 = [](Real x) { return x > 6 ? 6 : kRelu(x); };
  static constexpr auto kSigmoid = [](Real x) {
    return 1 / (1 + std::exp(-x));
  };
  switch (activator.kind) {
  case Activation::None:
    break;
  case Activation::Relu:
    return apply(kRelu);
  case Activation::GeluTanh:
    // (1 + tanh(u)) / 2 is the sigmoid of 2u.
    return apply([](Real x) {
      using namespace std::numbers;
      return x * kSigmoid(Real(2 * sqrt2 * inv_sqrtpi) *
                          (x + Real(0.044715) * x * x * x));
    });
  case Activation::Gelu:
    return apply([](Real x) {
      return x / 2 * std::erfc(-x / std::numbers::sqrt2_v<Real>);
    });
  case Activation::Silu:
    return apply([](Real x) { return x * kSigmoid(x); });
  case Activation::QuickGelu:
    return apply([](Real x) { return x * kSigmoid(Real(1.702) * x); });
  case Activation::LeakyRelu:
    return apply([slope = Real(activator.slope)](Real x) {
      return x < 0 ? slope * x : x;
    });
  case Activation::Relu6:
    return apply(kRelu6);
  case Activation::SquaredRelu:
    return apply([](Real x) { return kRelu(x) * kRelu(x); });
  case Activation::HardSwish:
    return apply([](Real x) { return x * kRelu6(x + 3) * Real(1.0 / 6); });
  case Activation::Mish:
    return apply([](Real x) { return x * std::tanh(std::log1p(std::exp(x))); });
  case Activation::Elu:
    return apply([](Real x) { return x < 0 ? std::expm1(x) : x; });
  case Activation::Sigmoid:
    return apply(kSigmoid);
  case Activation::Tanh:
    return apply([](Real x) { return std::tanh(x); });
  }
  return apply([](Real x) { return x; });
}

} // namespace autochunk::rt

#endif // AUTOCHUNK_RUNTIME_LIBRARY_ACTIVATIONS_H
