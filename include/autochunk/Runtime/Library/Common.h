//===- Common.h - What the descriptions of library calls share ------------===//

#ifndef AUTOCHUNK_RUNTIME_LIBRARY_COMMON_H
#define AUTOCHUNK_RUNTIME_LIBRARY_COMMON_H

#include "autochunk/Runtime/Record.h"
#include "autochunk/Runtime/Types.h"

#include <algorithm>
#include <optional>

namespace autochunk::rt {

AUTOCHUNK_ENUM(Activation, None, Relu, GeluTanh, Gelu, Silu, QuickGelu,
               LeakyRelu, Relu6, SquaredRelu, HardSwish, Mish, Elu, Sigmoid,
               Tanh)

/// An activation with its parameter.
struct Activator {
  Activation kind = Activation::None;
  /// That of a leaky ReLU, below zero.
  double slope = 0;

  explicit constexpr operator bool() const { return kind != Activation::None; }
};

/// Scratch memory that one library call may use as it likes.
struct Workspace {
  void *data;
  int64_t bytes;
};

/// A call's arithmetic, as the cost model sees it: a product of matrices.
struct Arithmetic {
  int64_t batch, rows, columns, depth;
  DType type;
  bool allowTF32;
  /// How many passes of pointwise work each of rows x depth needs beside that.
  int64_t softmaxPasses = 0;
};

/// For a call whose time is that of reading and writing its tensors.
constexpr Arithmetic kNoArithmetic{0, 0, 0, 0, DType::F32, false};

constexpr int64_t kKiB = 1024, kMiB = 1024 * kKiB;

constexpr int64_t ceilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t roundUp(int64_t a, int64_t b) { return ceilDiv(a, b) * b; }

constexpr int64_t product(const int64_t *sizes, int count) {
  return count == 0 ? 1 : sizes[0] * product(sizes + 1, count - 1);
}

namespace cuda {

/// Tensor cores read rows that start on this many bytes.
constexpr int64_t kVectorBytes = 16;

/// Enough for a library kernel's descriptors and semaphores.
constexpr int64_t kBookkeepingBytes = 16 * kKiB;

/// What an engine may use, mostly to split its reduction, given the size of the
/// activations that it reads and writes.
constexpr int64_t engineBytes(int64_t tensorBytes) {
  return std::clamp(roundUp(tensorBytes / 16, 256), kBookkeepingBytes,
                    4 * kMiB);
}

} // namespace cuda
} // namespace autochunk::rt

#endif // AUTOCHUNK_RUNTIME_LIBRARY_COMMON_H
