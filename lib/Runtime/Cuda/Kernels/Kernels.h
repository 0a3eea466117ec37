//===- Kernels.h - The backend's own kernels ------------------------------===//
//
// Each function enqueues its work and returns the status of the launch.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_KERNELS_H
#define AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_KERNELS_H

#include "Runtime/Backend/ConvParts.h"
#include "autochunk/Runtime/Problems.h"

#include <cuda_runtime_api.h>

namespace autochunk::rt::cuda {

/// The largest power of two, up to kVectorBytes, that divides each of the
/// pointers and byte counts.
template <typename... Addresses>
int64_t commonAlignment(Addresses... addresses) {
  uint64_t bits = (uint64_t{kVectorBytes} | ... | uint64_t(addresses));
  return static_cast<int64_t>(bits & -bits);
}

/// output = activation(input + bias + residual), on matrices of floats.
struct Epilogue {
  DType type;
  int64_t rows, columns;
  int64_t inputPitch, outputPitch;
  Activator activator;
  /// The bias and the residual may be null. The output may be the input or the
  /// residual.
  const void *input, *bias, *residual;
  void *output;
  /// If it is not null, the rest is as in a GatedMatmulProblem.
  const void *gate = nullptr;
  Gate gating = {};
  int64_t residualPitch = outputPitch;
};
cudaError_t launchEpilogue(const Epilogue &, cudaStream_t);

/// Sets `lists` to the addresses of `count` matrices from the `first` of a
/// batch on: all the left operands, and then the right ones, the residuals and
/// the outputs.
cudaError_t launchListMatrices(const MatmulProblem &, const MatmulOperands &,
                               int64_t first, int64_t count, const void **lists,
                               cudaStream_t);

/// A product of half types whose rows start on vectors, for sm_90 alone. The
/// left operand is row-major.
struct HopperGemm {
  const void *lhs, *rhs;
  int64_t depth, lhsPitch, rhsPitch;
  bool isRhsColumnMajor;
  /// It has no input. A gate is f32, unless it is as large as the output and
  /// there is no residual.
  Epilogue epilogue;
  /// The products share their right operand. The residual has the output's
  /// stride, and the gate runs on from one to the next.
  struct Batch {
    int64_t size = 1, lhsStride = 0, outputStride = 0;
  } batch;
  /// If it is not null, the left operand is the input of this convolution in
  /// two dimensions, and `depth` counts its channels.
  const ConvProblem *convolution = nullptr;
};
/// Tiles of 128 x 256 take the least time to multiply.
cudaError_t launchWideTiles(const HopperGemm &, cudaStream_t);
/// Each tile of 128 x 128 is finished while the next is multiplied.
cudaError_t launchAlternateTiles(const HopperGemm &, cudaStream_t);
constexpr std::pair<const char *, decltype(&launchWideTiles)> kHopperGemms[] = {
    {"wide", launchWideTiles}, {"alternate", launchAlternateTiles}};

/// The moments of some runs of each image's pixels, [3, run, image, channel].
/// A run may be empty.
struct PartialMoments {
  float *data = nullptr;
  int64_t runs = 0;
};

/// A convolution of half types in up to two dimensions, for sm_90 alone. Each
/// group of each pixel starts on a vector.
struct HopperPatches {
  /// Whether its windows are small enough.
  bool fits() const;
  /// Those that it takes for its moments.
  int64_t countRuns() const;

  NormedConvProblem problem;
  /// The bias, the residual and the affine count unless they are null.
  NormedConvOperands operands;
  /// Null, unless it is to find them.
  float *partialMoments = nullptr;
};
cudaError_t launchHopperPatches(const HopperPatches &, cudaStream_t);

cudaError_t launchNormalize(const Strip &, cudaStream_t);
/// Those of the convolution's output.
cudaError_t launchPartialMoments(const ConvProblem &, const void *output,
                                 PartialMoments, cudaStream_t);
cudaError_t launchMergeMoments(const NormedConvProblem &,
                               const NormedConvOperands &, PartialMoments,
                               cudaStream_t);

/// Solves any convolution, in no workspace and never in TF32. The bias and the
/// residual count unless they are null.
cudaError_t launchImplicitGemm(const ConvProblem &, const ConvOperands &,
                               cudaStream_t);

constexpr int64_t kMaxDepthwiseTaps = 192;

/// Likewise, for one input channel to a group and a window within that size.
cudaError_t launchDepthwise(const ConvProblem &, const ConvOperands &,
                            cudaStream_t);

/// Whether a depthwise problem has a square window of 3, 5 or 7, in steps of 1,
/// or of 2 for the smaller two.
bool canSlideDepthwise(const ConvProblem &, const ConvOperands &);
cudaError_t launchSlidingDepthwise(const ConvProblem &, const ConvOperands &,
                                   cudaStream_t);

/// Solves any problem, in a workspace of at least `partialSumBytes`. Here and
/// below, the accumulator counts unless it is null.
cudaError_t launchFilterGradient(const FilterGradientProblem &,
                                 const FilterGradientOperands &, Workspace,
                                 cudaStream_t);

/// Likewise, and far faster for groups of many channels.
cudaError_t launchTiledFilterGradient(const FilterGradientProblem &,
                                      const FilterGradientOperands &, Workspace,
                                      cudaStream_t);

/// output = accumulator + term, a filter of the convolution's own type.
cudaError_t launchAddFilters(const FilterGradientProblem &,
                             const FilterGradientOperands &, const void *term,
                             cudaStream_t);

/// Solves a problem for which `canStream` holds.
cudaError_t launchStreamingAttention(const AttentionProblem &,
                                     const AttentionOperands &, cudaStream_t);

constexpr int64_t kMaxHopperHead = 256;

/// Solves a problem in a half type, with aligned operands, a positive scale and
/// one bias at most, on sm_90 alone.
cudaError_t launchHopperAttention(const AttentionProblem &,
                                  const AttentionOperands &, Workspace,
                                  cudaStream_t);

cudaError_t launchAttentionGradient(const AttentionGradientProblem &,
                                    const AttentionGradientOperands &,
                                    Workspace, cudaStream_t);

/// Gives the same bits, for aligned operands on sm_90 alone.
cudaError_t launchHopperAttentionGradient(const AttentionGradientProblem &,
                                          const AttentionGradientOperands &,
                                          Workspace, cudaStream_t);

constexpr int64_t kMaxWideHead = 512;

/// Solves a problem in a half type, with aligned operands, a positive scale and
/// no mask or bias, on sm_90 alone.
cudaError_t launchWideAttention(const AttentionProblem &,
                                const AttentionOperands &, cudaStream_t);

/// The part of an attention problem that an AttentionBlock now holds.
struct BlockPosition {
  int64_t batch, head, query, key;
  int64_t heads, queries, keys;
  /// That of the whole problem.
  int64_t diagonal;
};

/// Turns the block's scores into weights, and rescales the sums and totals of
/// earlier keys where a row has a new maximum.
cudaError_t launchOnlineSoftmax(const AttentionProblem &,
                                const AttentionOperands &,
                                const BlockPosition &, void *workspace,
                                cudaStream_t);

/// Divides the block's sums by their totals, into the output.
cudaError_t launchNormalize(const AttentionProblem &, const AttentionOperands &,
                            const BlockPosition &, void *workspace,
                            cudaStream_t);

cudaError_t launchRoutedMatmul(const RoutedProblem &, const RoutedOperands &,
                               void *workspace, cudaStream_t);
cudaError_t launchDecode(const DecodeProblem &, const DecodeOperands &,
                         void *workspace, cudaStream_t);

cudaError_t launchScan(const ScanProblem &, const void *input, void *output,
                       cudaStream_t);
cudaError_t launchArgsort(const ArgsortProblem &, const void *input,
                          void *output, void *workspace, cudaStream_t);
/// Unless the problem or the call asks for their order, few lines of very many
/// updates get them in any.
cudaError_t launchScatter(const ScatterProblem &, const ScatterOperands &,
                          void *workspace, bool isDeterministic, cudaStream_t);

/// Sets `count` integers at `first`, and as many at `second`.
cudaError_t launchFillLengths(int32_t *first, int32_t ofFirst, int32_t *second,
                              int32_t ofSecond, int64_t count, cudaStream_t);

/// Keeps the stream busy, so that work queued behind starts without gaps.
cudaError_t launchDelay(int microseconds, cudaStream_t);

} // namespace autochunk::rt::cuda

#endif // AUTOCHUNK_LIB_RUNTIME_CUDA_KERNELS_KERNELS_H
