//===- Windows.h - What a convolution and its gradient share --------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CUDA_WINDOWS_H
#define AUTOCHUNK_LIB_RUNTIME_CUDA_WINDOWS_H

#include "CudnnGraph.h"
#include "Runtime/Backend/ConvParts.h"

namespace autochunk::rt::cuda {

/// With fewer plans than this, a dearer search is worth its time.
constexpr size_t kEnoughPlans = 4;

/// Takes a part of a problem in the form that most engines take, and as it was.
using PartVisitor = std::function<void(const ConvProblem &, const ConvPart &)>;

/// Cuts a problem into parts that engines can address.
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

/// With its epilogue, and how its operands lie.
Key describeConv(const char *kind, const ConvProblem &, const ConvOperands &);

/// Whether HopperPatches applies, and has enough tiles to compete.
bool suitsPatchKernel(const ConvProblem &, const ConvOperands &);

CudnnGraph::Window getWindow(const ConvProblem &);

/// Declares a packed channels-last tensor, in cuDNN's order of dimensions.
CudnnGraph::Tensor declareImages(CudnnGraph &, const ConvProblem &,
                                 const void *address, int64_t count,
                                 int64_t channels, const int64_t *extents);

} // namespace autochunk::rt::cuda

#endif // AUTOCHUNK_LIB_RUNTIME_CUDA_WINDOWS_H
