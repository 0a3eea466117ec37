//===- Tensor.h - Tensors in host memory ----------------------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_TENSORS_TENSOR_H
#define AUTOCHUNK_LIB_RUNTIME_TENSORS_TENSOR_H

#include "autochunk/Runtime/Types.h"

#include <iosfwd>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace autochunk::rt {

using Shape = std::vector<int64_t>;

constexpr size_t kMaxRank = 64;

std::optional<DType> parseDType(std::string_view name, Spelling spelling);

/// An element type and a shape, whose size in bytes is known to fit an int64_t.
class TensorType {
public:
  /// Throws AUTOCHUNK_INVALID_FILE for a shape that no tensor can have.
  TensorType(DType element, Shape shape);

  DType getElement() const { return element; }
  const Shape &getShape() const { return shape; }
  int64_t getNumElements() const { return numElements; }
  int64_t getBytes() const { return numElements * byteWidth(element); }

  bool operator==(const TensorType &) const = default;

private:
  DType element;
  Shape shape;
  int64_t numElements = 1;
};

/// Prints as `f32[2, 3]`.
std::ostream &operator<<(std::ostream &os, const TensorType &type);

/// A packed row-major tensor in memory that belongs to someone else, and that
/// need not be aligned.
struct TensorView {
  TensorType type;
  const void *data;
};

/// A packed row-major tensor.
struct HostTensor {
  explicit HostTensor(TensorType tensorType)
      : type(std::move(tensorType)), data(type.getBytes()) {}

  TensorView view() const { return {type, data.data()}; }

  TensorType type;
  std::vector<std::byte> data;
};

/// Copies `tensor` so that its dimension `order[i]` becomes dimension `i`.
HostTensor transpose(const TensorView &tensor, std::span<const int64_t> order);

} // namespace autochunk::rt

#endif // AUTOCHUNK_LIB_RUNTIME_TENSORS_TENSOR_H
