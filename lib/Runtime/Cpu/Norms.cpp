//===- Norms.cpp - The norms around a convolution -------------------------===//

#include "Epilogue.h"
#include "Operations.h"
#include "Parallel.h"

namespace autochunk::rt::cpu {

void normalize(const Strip &strip) {
  constexpr int64_t kGrain = 256;
  int64_t count = strip.channels;
  parallelFor(
      strip.images * strip.pixelsPerImage, kGrain,
      [&](int64_t begin, int64_t end) {
        auto *row = getTile<float>(TileSlot::Row, count);
        for (int64_t pixel = begin; pixel < end; ++pixel) {
          const float *affine =
              strip.affine + pixel / strip.pixelsPerImage * strip.affineStride;
          loadRow(row,
                  FloatPointer{strip.type, strip.input} + pixel * strip.pitch,
                  count);
          for (int64_t i = 0; i < count; ++i)
            row[i] = row[i] * affine[i] + affine[count + i];
          activate(row, count, {strip.prologue});
          storeRow(strip.type, strip.output, pixel * count, row, count);
        }
      });
}

/// Sums the distances from a first guess at the mean, in f64.
void findMoments(const NormedConvProblem &problem,
                 const NormedConvOperands &operands) {
  constexpr int64_t kChannels = 32;
  const ConvProblem &p = problem.conv;
  int64_t pixels = product(p.output, p.rank), pitch = p.getPitches().output,
          plane = p.batch * p.outChannels,
          across = ceilDiv(p.outChannels, kChannels);
  const auto *earlier = static_cast<const float *>(operands.accumulator);
  auto *moments = static_cast<float *>(operands.moments);
  parallelFor(p.batch * across, [&](int64_t job) {
    int64_t image = job / across, left = job % across * kChannels,
            count = std::min(kChannels, p.outChannels - left),
            first = image * p.outChannels + left;
    FloatPointer source =
        FloatPointer{p.type, operands.output} + (image * pixels * pitch + left);
    float guesses[kChannels], row[kChannels];
    loadRow(guesses,
            problem.hasAccumulator
                ? FloatPointer{DType::F32, earlier + plane + first}
                : source,
            count);
    double sums[kChannels] = {}, squares[kChannels] = {};
    for (int64_t pixel = 0; pixel < pixels; ++pixel) {
      loadRow(row, source + pixel * pitch, count);
      for (int64_t i = 0; i < count; ++i) {
        double distance = double{row[i]} - guesses[i];
        sums[i] += distance;
        squares[i] += distance * distance;
      }
    }
    for (int64_t i = 0, at = first; i < count; ++i, ++at) {
      auto total = static_cast<double>(pixels);
      if (problem.hasAccumulator) {
        total += earlier[at];
        squares[i] += earlier[2 * plane + at];
      }
      double shift = sums[i] / total;
      moments[at] = static_cast<float>(total);
      moments[plane + at] = static_cast<float>(guesses[i] + shift);
      moments[2 * plane + at] =
          static_cast<float>(std::max(squares[i] - shift * sums[i], 0.0));
    }
  });
}

} // namespace autochunk::rt::cpu
