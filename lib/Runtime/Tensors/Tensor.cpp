//===- Tensor.cpp - Tensors in host memory --------------------------------===//

#include "Tensor.h"

#include "Runtime/System/Error.h"

#include <array>
#include <cstring>

namespace autochunk::rt {

std::optional<DType> parseDType(std::string_view name, Spelling spelling) {
  for (const ElementType &element : kElementTypes)
    if (spell(element.type, spelling) == name)
      return element.type;
  return std::nullopt;
}

TensorType::TensorType(DType element, Shape sizes)
    : element(element), shape(std::move(sizes)) {
  if (shape.size() > kMaxRank)
    throw Error(AUTOCHUNK_INVALID_FILE, "a rank of ", shape.size(),
                " is above the limit of ", kMaxRank);
  // An empty dimension does not excuse the others: strides must fit as well.
  int64_t extent = byteWidth(element);
  for (int64_t size : shape) {
    if (size < 0)
      throw Error(AUTOCHUNK_INVALID_FILE, *this, " has a negative size");
    if (size > 0 && __builtin_mul_overflow(extent, size, &extent))
      throw Error(AUTOCHUNK_INVALID_FILE, "the byte size of ", *this,
                  " overflows");
    numElements *= size;
  }
}

std::ostream &operator<<(std::ostream &os, const TensorType &type) {
  os << spell(type.getElement()) << '[';
  const char *separator = "";
  for (int64_t size : type.getShape()) {
    os << separator << size;
    separator = ", ";
  }
  return os << ']';
}

/// Packs the elements that `shape` and `strides` pick, and returns their end.
template <int64_t Width>
static std::byte *gather(std::byte *to, const std::byte *from,
                         std::span<const int64_t> shape,
                         const int64_t *strides) {
  for (int64_t i = 0; i < shape[0]; ++i, from += *strides * Width) {
    if (shape.size() > 1) {
      to = gather<Width>(to, from, shape.subspan(1), strides + 1);
    } else {
      std::memcpy(to, from, Width);
      to += Width;
    }
  }
  return to;
}

HostTensor transpose(const TensorView &tensor, std::span<const int64_t> order) {
  const Shape &sizes = tensor.type.getShape();
  Shape packed(sizes.size(), 1);
  for (size_t dim = sizes.size(); dim > 1; --dim)
    packed[dim - 2] = packed[dim - 1] * sizes[dim - 1];

  Shape shape, strides;
  for (int64_t dim : order) {
    shape.push_back(sizes[dim]);
    strides.push_back(packed[dim]);
  }
  HostTensor result({tensor.type.getElement(), shape});
  if (result.data.empty())
    return result;
  if (shape.empty())
    shape = strides = {1};

  constexpr std::array byWidth = {gather<1>, gather<2>, gather<4>, gather<8>};
  byWidth[__builtin_ctzll(byteWidth(tensor.type.getElement()))](
      result.data.data(), static_cast<const std::byte *>(tensor.data), shape,
      strides.data());
  return result;
}

} // namespace autochunk::rt
