//===- Windows.h - What a convolution and its gradient share --------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CUDA_WINDOWS_H
#define AUTOCHUNK_LIB_RUNTIME_CUDA_WINDOWS_H

#include "CudnnGraph.h"

namespace autochunk::rt::cuda {

/// With fewer plans than this, a dearer search is worth its time.
constexpr size_t kEnoughPlans = 4;

/// Takes a part of a problem, and the elements of the whole's input and output
/// at which it begins.
using PartVisitor = std::function<void(const ConvProblem &, int64_t, int64_t)>;

/// Halves a problem, by batch and then by rows, until engines can address it.
/// Each part is in the form that most engines take.
void forEachPart(const ConvProblem &, const PartVisitor &visit);

/// Whether each output pixel is one input pixel times a matrix.
bool isProduct(const ConvProblem &);

/// Whether there are several groups, each of one input channel.
bool isDepthwise(const ConvProblem &);

size_t countEnginesToTime(const ConvProblem &);

/// Whether tensor cores can read a problem's tensors, which have this
/// `alignment`.
bool suitsTensorCores(const ConvProblem &, int64_t alignment);

Key describeWindows(const char *kind, const ConvProblem &);

CudnnGraph::Window getWindow(const ConvProblem &);

/// Declares a packed channels-last tensor, in cuDNN's order of dimensions.
CudnnGraph::Tensor declareImages(CudnnGraph &, const ConvProblem &,
                                 const void *address, int64_t count,
                                 int64_t channels, const int64_t *extents);

} // namespace autochunk::rt::cuda

#endif // AUTOCHUNK_LIB_RUNTIME_CUDA_WINDOWS_H
