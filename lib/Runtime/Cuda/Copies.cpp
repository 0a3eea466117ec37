//===- Copies.cpp - Copies between slices of host memory and packed bytes -===//

#include "Copies.h"

#include "Pins.h"
#include "Runtime/System/Workers.h"

#include <cstring>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace autochunk::rt::cuda {

/// Whether one command can describe the rows.
static bool isBox(const Rows &rows) {
  constexpr int64_t kMostPitch = INT32_MAX;
  const std::vector<Rows::Level> &levels = rows.levels;
  return levels.empty() ||
         (levels.back().pitch <= kMostPitch &&
          (levels.size() == 1 ||
           (levels.size() == 2 && levels[1].pitch % levels[0].pitch == 0)));
}

static cudaError_t enqueueBox(const Sides &copy, cudaStream_t stream) {
  const auto &[rowBytes, levels] = copy.rows;
  bool isUp = copy.direction == Direction::Up;
  if (levels.empty())
    return cudaMemcpyAsync(isUp ? copy.packed : copy.host,
                           isUp ? copy.host : copy.packed, rowBytes,
                           cudaMemcpyDefault, stream);
  size_t width = rowBytes, height = levels[0].size, pitch = levels[0].pitch;
  bool isFlat = levels.size() == 1;
  cudaPitchedPtr host{copy.host, pitch, width,
                      isFlat ? height : levels[1].pitch / pitch},
      packed{copy.packed, width, width, height};
  cudaMemcpy3DParms box = {};
  box.srcPtr = isUp ? host : packed;
  box.dstPtr = isUp ? packed : host;
  box.extent = {width, height, isFlat ? 1 : size_t(levels[1].size)};
  box.kind = cudaMemcpyDefault;
  return cudaMemcpy3DAsync(&box, stream);
}

/// The bytes of a single row, or else the outermost indices, from `begin` up to
/// `end`.
static Sides getPart(Sides copy, int64_t begin, int64_t end) {
  auto &[rowBytes, levels] = copy.rows;
  int64_t &size = levels.empty() ? rowBytes : levels.back().size;
  copy.host += begin * (levels.empty() ? 1 : levels.back().pitch);
  copy.packed += begin * (copy.rows.getBytes() / size);
  size = end - begin;
  if (size == 1 && !levels.empty())
    levels.pop_back();
  return copy;
}

void enqueueCopy(const Sides &copy, cudaStream_t stream) {
  const auto &[rowBytes, levels] = copy.rows;
  std::optional<Mapping> mapping = findMapping(copy.host);
  bool straddles = mapping && mapping->end - copy.host < copy.rows.getReach();
  if (!straddles && isBox(copy.rows))
    return check(enqueueBox(copy, stream), copy.direction == Direction::Up
                                               ? "copy to the GPU"
                                               : "copy from the GPU");
  int64_t size = levels.empty() ? rowBytes : levels.back().size,
          cut = levels.empty() ? mapping->end - copy.host : size / 2;
  enqueueCopy(getPart(copy, 0, cut), stream);
  enqueueCopy(getPart(copy, cut, size), stream);
}

/// A plain store first reads its line into the cache, which costs a third of
/// the memory's bandwidth. memcpy avoids that only for far larger pieces.
static void copyPastCache(char *to, const char *from, int64_t bytes) {
#ifdef __SSE2__
  constexpr int64_t kLine = 64, kLeast = 4096;
  if (bytes >= kLeast) {
    auto done = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(to) % kLine);
    std::memcpy(to, from, done);
    for (int64_t end = bytes - (bytes - done) % kLine; done < end;
         done += sizeof(__m128i))
      _mm_stream_si128(
          reinterpret_cast<__m128i *>(to + done),
          _mm_loadu_si128(reinterpret_cast<const __m128i *>(from + done)));
    _mm_sfence();
    std::memcpy(to + done, from + done, bytes - done);
    return;
  }
#endif
  std::memcpy(to, from, bytes);
}

void copyOnHost(const Sides &copy, int64_t begin, int64_t end) {
  constexpr int64_t kGrain = 128 << 10;
  auto copyRun = [&](int64_t hostOffset, int64_t offset, int64_t bytes) {
    char *host = copy.host + hostOffset, *packed = copy.packed + offset - begin;
    if (copy.direction == Direction::Up)
      copyPastCache(packed, host, bytes);
    else
      copyPastCache(host, packed, bytes);
  };
  shareWork(end - begin, kGrain, [&](int64_t first, int64_t last) {
    copy.rows.forEachRun(begin + first, begin + last, copyRun);
  });
}

} // namespace autochunk::rt::cuda
