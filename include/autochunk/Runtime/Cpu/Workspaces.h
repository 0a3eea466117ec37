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

/// oneDNN's direct convolutions want the filter in a blocked layout of their
/// own. Room for that is granted where the filter is small beside the
/// activations. Where it is large, so is the number of channels, and products
/// of gathered patches with the filter as it lies are just as fast.
inline int64_t workspaceBytes(const ConvProblem &problem) {
  constexpr int64_t kChannelBlock = 16, kActivationsPerGrant = 8;
  auto padded = [](int64_t channels) {
    return (channels + kChannelBlock - 1) / kChannelBlock * kChannelBlock;
  };
  int64_t taps = 1, inputs = problem.batch * problem.inChannels,
          outputs = problem.batch * problem.outChannels;
  for (int dim = 0; dim < problem.rank; ++dim) {
    taps *= problem.window[dim];
    inputs *= problem.input[dim];
    outputs *= problem.output[dim];
  }
  int64_t in = problem.inChannels / problem.groups;
  int64_t out = problem.outChannels / problem.groups;
  int64_t filter =
      taps * (in == 1 && out == 1 ? padded(problem.groups)
                                  : problem.groups * padded(in) * padded(out));
  // oneDNN may also pad the bias, and aligns its own scratch memory.
  int64_t elements = filter + padded(problem.outChannels) + 256;
  bool isDirect = problem.type == DType::F32 &&
                  elements * kActivationsPerGrant <= inputs + outputs;
  return isDirect ? elements * byteWidth(DType::F32) : 0;
}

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
