//===- Workspaces.h - Scratch memory on the CPU ---------------------------===//
//
// The CPU backend works in tiles that fit a core's cache, and each thread keeps
// its own. So few calls need more.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_RUNTIME_CPU_WORKSPACES_H
#define AUTOCHUNK_RUNTIME_CPU_WORKSPACES_H

#include "autochunk/Runtime/Problems.h"

namespace autochunk::rt::cpu {

/// oneDNN's direct kernels beat products of gathered patches where channels are
/// few, but want the filter in a blocked layout of their own. Room for that is
/// granted if it is small beside the activations.
inline int64_t workspaceBytes(const ConvProblem &problem) {
  constexpr int64_t kManyChannels = 64, kActivationsPerGrant = 8;
  const int64_t in = problem.inChannels / problem.groups;
  const int64_t out = problem.outChannels / problem.groups;
  if (problem.type != DType::F32 || (in == 1 && out == 1) ||
      (in >= kManyChannels && out >= kManyChannels))
    return 0;

  auto padded = [](int64_t channels) { return (channels + 15) / 16 * 16; };
  int64_t filter = problem.groups * padded(in) * padded(out);
  int64_t inputs = problem.batch * problem.inChannels;
  int64_t outputs = problem.batch * problem.outChannels;
  for (int dim = 0; dim < problem.rank; ++dim) {
    filter *= problem.window[dim];
    inputs *= problem.input[dim];
    outputs *= problem.output[dim];
  }
  // oneDNN may also pad the bias, and aligns its own scratch memory.
  int64_t elements = filter + padded(problem.outChannels) + 256;
  return elements * kActivationsPerGrant <= inputs + outputs
             ? elements * byteWidth(DType::F32)
             : 0;
}

inline int64_t workspaceBytes(const FilterGradientProblem &) { return 0; }
inline int64_t workspaceBytes(const MatmulProblem &) { return 0; }
inline int64_t workspaceBytes(const AttentionProblem &) { return 0; }
inline int64_t workspaceBytes(const ScanProblem &) { return 0; }
inline int64_t workspaceBytes(const ScatterProblem &) { return 0; }

/// A strided line is sorted in a packed copy.
inline int64_t workspaceBytes(const ArgsortProblem &problem) {
  return problem.inner == 1 ? 0 : problem.length * byteWidth(DType::I64);
}

} // namespace autochunk::rt::cpu

#endif // AUTOCHUNK_RUNTIME_CPU_WORKSPACES_H
