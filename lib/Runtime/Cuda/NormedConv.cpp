//===- NormedConv.cpp - A convolution with the norms around it ------------===//

#include "Kernels/Kernels.h"
#include "Windows.h"

namespace autochunk::rt::cuda {
namespace {

using Operands = NormedConvOperands;

/// Room for some runs, in the workspace and clear of the moments themselves.
PartialMoments placeMoments(const NormedConvProblem &p, const Operands &o,
                            Workspace workspace, int64_t runs) {
  auto *begin = static_cast<char *>(workspace.data);
  bool isLow =
      std::less<const void *>()(o.moments, begin + workspace.bytes / 2);
  int64_t offset =
      isLow ? workspace.bytes / 4 * 4 - runs * p.getMomentsBytes() : 0;
  return {reinterpret_cast<float *>(begin + offset), runs};
}

int64_t getMostRuns(const NormedConvProblem &p, Workspace workspace) {
  return workspace.bytes / 2 / p.getMomentsBytes() - 1;
}

void mergeMoments(Solver &solver, const NormedConvProblem &p, const Operands &o,
                  PartialMoments partial) {
  check(launchMergeMoments(p, o, partial, solver.getStream()), "merge moments");
}

/// In a pass of their own.
void findMoments(Solver &solver, const NormedConvProblem &p, const Operands &o,
                 Workspace workspace) {
  constexpr int64_t kBlocks = 1024, kChannelsPerBlock = 256, kLeastPixels = 64;
  if (!p.hasMoments)
    return;
  const ConvProblem &c = p.conv;
  int64_t runs = std::min(
      {getMostRuns(p, workspace),
       ceilDiv(product(c.output, c.rank), kLeastPixels),
       ceilDiv(kBlocks, c.batch * ceilDiv(c.outChannels, kChannelsPerBlock))});
  PartialMoments partial = placeMoments(p, o, workspace, runs);
  check(launchPartialMoments(c, o.output, partial, solver.getStream()),
        "find moments");
  mergeMoments(solver, p, o, partial);
}

void solveInStrips(Solver &solver, const NormedConvProblem &p,
                   const Operands &o, Workspace workspace) {
  convolveInStrips(
      p, o, workspace,
      [&](const Strip &strip) {
        check(launchNormalize(strip, solver.getStream()), "normalise");
      },
      [&](const auto &...strip) { run(solver, strip...); });
  findMoments(solver, p, o, workspace);
}

/// The kernel finds the moments too, if there is room for all its runs.
void solveInPatches(Solver &solver, const NormedConvProblem &p,
                    const Operands &o, Workspace workspace) {
  HopperPatches call{p, o};
  PartialMoments partial;
  if (p.hasMoments && call.countRuns() <= getMostRuns(p, workspace))
    partial = placeMoments(p, o, workspace, call.countRuns());
  call.partialMoments = partial.data;
  call.problem.hasMoments = partial.data != nullptr;
  check(launchHopperPatches(call, solver.getStream()), "convolve");
  if (partial.data)
    mergeMoments(solver, p, o, partial);
  else
    findMoments(solver, p, o, workspace);
}

} // namespace

void run(Solver &solver, const NormedConvProblem &p, const Operands &operands,
         Workspace workspace) {
  Operands o = operands;
  o.bias = p.conv.hasBias ? o.bias : nullptr;
  o.residual = p.conv.hasResidual ? o.residual : nullptr;
  if (!suitsPatchKernel(p.conv, o.getPlain()) ||
      commonAlignment(o.affine) != kVectorBytes)
    return solveInStrips(solver, p, o, workspace);
  Key key = describeConv("normed-conv", p.conv, o.getPlain());
  key.add("norms", p.prologue, p.isPerImage, p.hasMoments)
      .addSizes("accumulator", p.hasAccumulator);
  solver.solve(key, o, workspace, [&](Contest<Operands> &contest) {
    contest.enter("patches",
                  std::bind_front(solveInPatches, std::ref(solver), p));
    contest.enter("strips",
                  std::bind_front(solveInStrips, std::ref(solver), p));
  });
}

} // namespace autochunk::rt::cuda
