//===- Norms.cu - The norms around a convolution, as passes of their own --===//

#include "Activations.cuh"
#include "Moments.cuh"

#include <bit>

namespace autochunk::rt::cuda {
namespace {

/// Each thread takes one vector of channels, in every so many pixels of a run.
/// The blocks go by vectors, by runs and by images, in that order.
struct Sweep {
  Sweep(int64_t images, int64_t pixels, int64_t vectors, int64_t runs)
      : pixels(pixels), vectors(vectors), runs(runs),
        across(getAcross(vectors)),
        blocks(ceilDiv(vectors, across) * runs * images) {}

  static unsigned getAcross(int64_t vectors) {
    return std::bit_ceil<unsigned>(std::min<int64_t>(vectors, 32));
  }
  dim3 getBlock() const { return {across, kBlockThreads / across}; }

  struct Share {
    int64_t image, run, vector, begin, end;
  };
  __device__ Share getShare() const {
    int64_t rest = blockIdx.x;
    int64_t vector =
        peel(rest, (vectors + across - 1) / across) * across + threadIdx.x;
    int64_t run = peel(rest, runs);
    return {rest, run, vector, pixels * run / runs + threadIdx.y,
            vector < vectors ? pixels * (run + 1) / runs : 0};
  }

  int64_t pixels, vectors, runs;
  unsigned across, blocks;
};

/// The pixels that a thread loads before it uses any.
constexpr int kInFlight = 4;

/// Calls `visit(pixel, vector)` on this thread's share of an image.
template <typename T, int Width, typename Visit>
__device__ void forEachVector(Sweep::Share share, const T *image, int64_t pitch,
                              Visit visit) {
  for (int64_t first = share.begin; first < share.end;
       first += kInFlight * blockDim.y) {
    Vector<T, Width> vectors[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      if (int64_t pixel = first + i * blockDim.y; pixel < share.end)
        vectors[i] = reinterpret_cast<const Vector<T, Width> *>(
            image + pixel * pitch)[share.vector];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      if (int64_t pixel = first + i * blockDim.y; pixel < share.end)
        visit(pixel, vectors[i]);
  }
}

template <typename T, int Width>
__global__ void normalize(Strip s, Sweep sweep) {
  Sweep::Share share = sweep.getShare();
  if (share.begin >= share.end)
    return;
  int64_t channel = share.vector * Width,
          first = share.image * s.pixelsPerImage;
  float scales[Width], shifts[Width];
#pragma unroll
  for (int i = 0; i < Width; ++i) {
    const float *affine = s.affine + share.image * s.affineStride + channel + i;
    scales[i] = affine[0], shifts[i] = affine[s.channels];
  }
  withPrologue<T>(s.prologue, [&](auto activate) {
    forEachVector<T, Width>(
        share, static_cast<const T *>(s.input) + first * s.pitch, s.pitch,
        [&](int64_t pixel, Vector<T, Width> vector) {
#pragma unroll
          for (int i = 0; i < Width; ++i)
            vector.at[i] =
                T(activate(fmaf(vector.at[i], scales[i], shifts[i])));
          storeVector(static_cast<T *>(s.output) +
                          (first + pixel) * s.channels + channel,
                      vector);
        });
  });
}

/// Merges what the threads of each column of a block have, into its first.
__device__ Moments mergeColumn(Moments mine, Moments *shared) {
  unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
  for (unsigned half = blockDim.y / 2; half > 0; half /= 2) {
    __syncthreads();
    shared[thread] = mine;
    __syncthreads();
    if (threadIdx.y < half)
      mine.merge(shared[thread + half * blockDim.x]);
  }
  return mine;
}

template <typename T, int Width>
__global__ void partialMoments(const T *images, int64_t pitch, int64_t plane,
                               PartialMoments partial, Sweep sweep) {
  constexpr int kLongestBatch = 32;
  __shared__ Moments shared[kBlockThreads];
  Sweep::Share share = sweep.getShare();
  Moments moments[Width] = {};
  Moments::Batch batches[Width];
  int size = 0;
  auto close = [&] {
#pragma unroll
    for (int i = 0; i < Width; ++i) {
      moments[i].add(batches[i], size);
      batches[i] = {};
    }
    size = 0;
  };
  forEachVector<T, Width>(share, images + share.image * sweep.pixels * pitch,
                          pitch, [&](int64_t pixel, Vector<T, Width> vector) {
#pragma unroll
                            for (int i = 0; i < Width; ++i) {
                              if (pixel == share.begin)
                                moments[i].mean = vector.at[i];
                              batches[i].add(float(vector.at[i]) -
                                             moments[i].mean);
                            }
                            if (++size == kLongestBatch)
                              close();
                          });
  if (size > 0)
    close();
#pragma unroll
  for (int i = 0; i < Width; ++i)
    if (Moments all = mergeColumn(moments[i], shared);
        threadIdx.y == 0 && share.vector < sweep.vectors)
      all.write(partial.data + share.run * plane +
                    (share.image * sweep.vectors + share.vector) * Width + i,
                partial.runs * plane);
}

constexpr unsigned kMergedColumns = 8, kMergers = 128, kMergedTogether = 9;

__global__ void __launch_bounds__(kMergedColumns *kMergers)
    mergeMoments(PartialMoments partial, int64_t plane,
                 const float *accumulator, float *output) {
  __shared__ Moments shared[kMergedColumns * kMergers];
  int64_t at = globalThread();
  Moments moments = {};
  if (accumulator && at < plane && threadIdx.y == 0)
    moments = Moments::read(accumulator + at, plane);
  for (int64_t first = threadIdx.y; first < partial.runs && at < plane;
       first += kMergedTogether * kMergers) {
    Moments parts[kMergedTogether] = {};
#pragma unroll
    for (int i = 0; i < kMergedTogether; ++i)
      if (int64_t run = first + i * kMergers; run < partial.runs)
        parts[i] = Moments::read(partial.data + run * plane + at,
                                 partial.runs * plane);
    for (Moments part : parts)
      moments.merge(part);
  }
  moments = mergeColumn(moments, shared);
  if (at < plane && threadIdx.y == 0)
    moments.write(output + at, plane);
}

/// Calls `launch` with a value of a half type, and the width of its vectors.
template <typename Launch>
cudaError_t launchForHalf(DType type, bool isAligned, Launch launch) {
  auto launchFor = [&](auto value) {
    if (isAligned)
      launch(value, std::integral_constant<int, kVectorBytes / 2>());
    else
      launch(value, std::integral_constant<int, 1>());
  };
  type == DType::F16 ? launchFor(__half()) : launchFor(__nv_bfloat16());
  return cudaGetLastError();
}

} // namespace

cudaError_t launchNormalize(const Strip &s, cudaStream_t stream) {
  bool isAligned =
      commonAlignment(s.input, 2 * (s.pitch | s.channels)) == kVectorBytes;
  return launchForHalf(s.type, isAligned, [&]<typename T>(T, auto width) {
    int64_t vectors = s.channels / width;
    int64_t length = 2 * kInFlight * kBlockThreads / Sweep::getAcross(vectors);
    Sweep sweep(s.images, s.pixelsPerImage, vectors,
                ceilDiv(s.pixelsPerImage, length));
    normalize<T, width>
        <<<sweep.blocks, sweep.getBlock(), 0, stream>>>(s, sweep);
  });
}

cudaError_t launchPartialMoments(const ConvProblem &p, const void *output,
                                 PartialMoments partial, cudaStream_t stream) {
  int64_t pitch = p.getPitches().output;
  bool isAligned =
      commonAlignment(output, 2 * (pitch | p.outChannels)) == kVectorBytes;
  return launchForHalf(p.type, isAligned, [&]<typename T>(T, auto width) {
    Sweep sweep(p.batch, product(p.output, p.rank), p.outChannels / width,
                partial.runs);
    partialMoments<T, width><<<sweep.blocks, sweep.getBlock(), 0, stream>>>(
        static_cast<const T *>(output), pitch, p.batch * p.outChannels, partial,
        sweep);
  });
}

cudaError_t launchMergeMoments(const NormedConvProblem &p,
                               const NormedConvOperands &o,
                               PartialMoments partial, cudaStream_t stream) {
  int64_t plane = p.conv.batch * p.conv.outChannels;
  mergeMoments<<<ceilDiv(plane, kMergedColumns), dim3(kMergedColumns, kMergers),
                 0, stream>>>(
      partial, plane,
      p.hasAccumulator ? static_cast<const float *>(o.accumulator) : nullptr,
      static_cast<float *>(o.moments));
  return cudaGetLastError();
}

} // namespace autochunk::rt::cuda
