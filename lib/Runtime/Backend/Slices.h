//===- Slices.h - The rows of a slice of host memory ----------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_BACKEND_SLICES_H
#define AUTOCHUNK_LIB_RUNTIME_BACKEND_SLICES_H

#include "autochunk/Runtime/Program.h"

namespace autochunk::rt {

/// A slice as rows of contiguous bytes, which lie side by side on the device.
struct Rows {
  explicit Rows(const Slice &slice) : rowBytes(slice.elementBytes) {
    for (size_t i = slice.sizes.size(); i-- > 0;) {
      int64_t size = slice.sizes[i],
              pitch = slice.strides[i] * slice.elementBytes;
      if (levels.empty() && pitch == rowBytes)
        rowBytes *= size;
      else if (size > 1)
        levels.push_back({size, pitch});
    }
  }

  int64_t getBytes() const {
    int64_t bytes = rowBytes;
    for (const Level &level : levels)
      bytes *= level.size;
    return bytes;
  }

  /// Where on the host a row begins.
  int64_t getOffset(int64_t row) const {
    int64_t offset = 0;
    for (auto [size, pitch] : levels) {
      offset += row % size * pitch;
      row /= size;
    }
    return offset;
  }

  /// From the first byte on the host to the end of the last.
  int64_t getReach() const {
    return getOffset(getBytes() / rowBytes - 1) + rowBytes;
  }

  /// Calls `visit(hostOffset, packedOffset, bytes)` on the contiguous runs of
  /// the packed bytes from `begin` up to `end`.
  template <typename Visit>
  void forEachRun(int64_t begin, int64_t end, Visit &&visit) const {
    for (int64_t row = begin / rowBytes, skipped = begin % rowBytes;
         begin < end; ++row, skipped = 0) {
      int64_t bytes = std::min(rowBytes - skipped, end - begin);
      visit(getOffset(row) + skipped, begin, bytes);
      begin += bytes;
    }
  }

  struct Level {
    int64_t size, pitch;
  };
  int64_t rowBytes;
  /// The innermost first.
  std::vector<Level> levels;
};

} // namespace autochunk::rt

#endif // AUTOCHUNK_LIB_RUNTIME_BACKEND_SLICES_H
