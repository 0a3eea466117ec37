//===- Interface.h - What kernels, compiler and runtime agree on ----------===//
//
// A kernel takes one struct, each of whose members fills whole words of 8
// bytes. Stored models depend on that, and on this file.
//
// NVRTC has no standard library, so the headers of this folder use none.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_RUNTIME_KERNELS_INTERFACE_H
#define AUTOCHUNK_RUNTIME_KERNELS_INTERFACE_H

#ifdef __CUDACC_RTC__
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long;
#else
#include <cstdint>
#endif

namespace autochunk::kernels {

/// The most threads in a block of a GPU.
constexpr int kBlockThreads = 256;

/// A divisor of 2 or more, and what turns a division by it into a product and a
/// shift, by the method of Granlund and Montgomery. For 0 <= n < 2^(N - 1), the
/// quotient is the upper half of n times the multiplier of N bits, shifted.
struct Reciprocal {
  int64_t divisor;
  uint64_t multiplier64;
  uint32_t multiplier32, shift;

#ifndef __CUDACC_RTC__
  static Reciprocal of(int64_t divisor) {
    uint32_t shift = 63 - __builtin_clzll(divisor - 1);
    auto wide = uint64_t((__uint128_t{1} << (64 + shift)) / divisor);
    return {divisor, wide + 1, uint32_t(wide >> 32) + 1, shift};
  }
#endif
};

} // namespace autochunk::kernels

#endif // AUTOCHUNK_RUNTIME_KERNELS_INTERFACE_H
