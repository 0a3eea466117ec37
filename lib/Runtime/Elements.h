//===- Elements.h - The C++ type of each element type ---------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_ELEMENTS_H
#define AUTOCHUNK_LIB_RUNTIME_ELEMENTS_H

#include "autochunk/Runtime/Problems.h"

#include <bit>
#include <type_traits>

namespace autochunk::rt {

using Half = _Float16;

struct BFloat16 {
  uint16_t bits;
};

/// The type in which elements of type T are computed.
template <typename T>
using Wide =
    std::conditional_t<std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>,
                       float, T>;

template <typename T>
Wide<T> widen(T value) {
  if constexpr (std::is_same_v<T, BFloat16>)
    return std::bit_cast<float>(uint32_t{value.bits} << 16);
  else
    return value;
}

/// Rounds to nearest even.
template <typename T>
T narrow(Wide<T> value) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    auto bits = std::bit_cast<uint32_t>(value);
    bool isNan = (bits & 0x7fffffff) > 0x7f800000;
    bits += 0x7fff + ((bits >> 16) & 1);
    return {static_cast<uint16_t>(isNan ? 0x7fc0 : bits >> 16)};
  } else {
    return static_cast<T>(value);
  }
}

constexpr bool isFloat(DType type) { return type <= DType::F64; }

/// Calls `visitor` with a zero of the C++ type that stands for `type`.
template <typename Visitor>
auto visitElement(DType type, Visitor &&visitor) {
  // NOLINTBEGIN(bugprone-branch-clone): each branch has its own type.
  switch (type) {
  case DType::F16:
    return visitor(Half{});
  case DType::BF16:
    return visitor(BFloat16{});
  case DType::F32:
    return visitor(float{});
  case DType::F64:
    return visitor(double{});
  case DType::Bool:
    return visitor(bool{});
  case DType::I8:
    return visitor(int8_t{});
  case DType::I16:
    return visitor(int16_t{});
  case DType::I32:
    return visitor(int32_t{});
  case DType::I64:
    return visitor(int64_t{});
  case DType::U8:
    return visitor(uint8_t{});
  case DType::U16:
    return visitor(uint16_t{});
  case DType::U32:
    return visitor(uint32_t{});
  case DType::U64:
    return visitor(uint64_t{});
  }
  // NOLINTEND(bugprone-branch-clone)
  __builtin_unreachable();
}

} // namespace autochunk::rt

#endif // AUTOCHUNK_LIB_RUNTIME_ELEMENTS_H
