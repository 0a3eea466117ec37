//===- Elements.h - The C++ type of each element type ---------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_TENSORS_ELEMENTS_H
#define AUTOCHUNK_LIB_RUNTIME_TENSORS_ELEMENTS_H

#include "autochunk/Runtime/Types.h"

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

/// Calls `visitor` with a zero of the C++ type that stands for `type`.
template <typename Visitor>
auto visitElement(DType type, Visitor &&visitor) {
  // NOLINTBEGIN(bugprone-branch-clone): each branch has its own type.
  switch (type) {
#define AUTOCHUNK_ELEMENT_TYPE(Id, ID, KIND, bytes, Class, Cpp, ...)           \
  case DType::Id:                                                              \
    return visitor(Cpp{});
#include "autochunk/Runtime/ElementTypes.def"
  }
  // NOLINTEND(bugprone-branch-clone)
  __builtin_unreachable();
}

} // namespace autochunk::rt

#endif // AUTOCHUNK_LIB_RUNTIME_TENSORS_ELEMENTS_H
