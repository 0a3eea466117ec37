//===- FilterGradient.cpp - The gradient of a convolution's filter --------===//

#include "Gemm.h"
#include "Kernels/Kernels.h"
#include "Windows.h"

#include <algorithm>

namespace autochunk::rt::cuda {
namespace {

using Operands = FilterGradientOperands;

/// With fewer channels to a group, most of a tile would be empty.
constexpr int64_t kFewChannels = 32;

/// cuDNN neither widens its result nor adds to another, so for that it writes
/// to the start of the workspace.
auto listCudnnPlans(Solver &solver, const FilterGradientProblem &problem,
                    const Operands &o, CudnnGraph::Limits limits,
                    const std::string &wanted) {
  const ConvProblem &p = problem.conv;
  bool isStaged = o.accumulator || problem.outputType != p.type;
  int64_t stagedBytes = isStaged ? partialSumBytes(p) : 0;
  limits.workspaceBytes -= stagedBytes;

  CudnnGraph graph(solver, p.type == DType::F64 ? DType::F64 : DType::F32);
  CudnnGraph::Tensor input =
      declareImages(graph, p, o.input, p.batch, p.inChannels, p.input);
  CudnnGraph::Tensor gradient =
      declareImages(graph, p, o.gradient, p.batch, p.outChannels, p.output);
  graph.correlate(input, gradient, getWindow(p),
                  declareImages(graph, p, o.output, p.outChannels,
                                p.inChannels / p.groups, p.window));
  return graph.listPlans<Operands>(
      limits, wanted, [=, &solver](const CudnnGraph::Launch &launch) {
        return [=, &solver](const Operands &o, Workspace workspace) {
          launch({o.input, o.gradient, isStaged ? workspace.data : o.output},
                 {advance(workspace.data, stagedBytes, DType::U8),
                  workspace.bytes - stagedBytes});
          if (isStaged)
            check(launchAddFilters(problem, o, workspace.data,
                                   solver.getStream()),
                  "add up a filter's gradient");
        };
      });
}

void sumAsProduct(Solver &solver, const FilterGradientProblem &problem,
                  const Operands &o, Workspace workspace) {
  const ConvProblem &p = problem.conv;
  gemm(solver,
       {p.type,
        problem.outputType,
        1,
        p.outChannels,
        p.inChannels,
        p.batch * product(p.output, p.rank),
        {p.outChannels, 0, /*columnMajor=*/true},
        {p.inChannels},
        {p.inChannels},
        Activator(),
        p.allowTF32},
       {o.gradient, o.input, nullptr, o.accumulator, o.output}, workspace);
}

void enterPlans(Contest<Operands> &contest, Solver &solver,
                const FilterGradientProblem &problem, const Operands &o,
                Workspace workspace) {
  const ConvProblem &p = problem.conv;
  CudnnGraph::Limits limits{workspace.bytes,
                            p.type != DType::F32 || p.allowTF32,
                            /*allowReference=*/false};
  auto enter = [&](const char *family, CudnnGraph::Search search) {
    limits.search = search;
    contest.enterFamily(
        family, countEnginesToTime(p), [&](const std::string &wanted) {
          return listCudnnPlans(solver, problem, o, limits, wanted);
        });
  };

  if (isProduct(p))
    contest.enter("product",
                  std::bind_front(sumAsProduct, std::ref(solver), problem));
  int64_t alignment = commonAlignment(o.input, o.gradient, o.output);
  if (suitsTensorCores(p, alignment)) {
    limits.requireTensorCores = true;
    enter("quick", CudnnGraph::Search::Quick);
    if (contest.size() < kEnoughPlans)
      enter("thorough", CudnnGraph::Search::Thorough);
    if (!contest.empty())
      return;
    limits.requireTensorCores = false;
  }
  auto enterKernel = [&](const char *name, auto launch) {
    contest.enter(name, [=, &solver](const Operands &o, Workspace workspace) {
      check(launch(problem, o, workspace, solver.getStream()),
            "sum a filter's gradient");
    });
  };
  // Some engines accept a misaligned operand, and then fault on it. Some accept
  // uneven padding, and then sum the wrong elements.
  if (alignment == kVectorBytes &&
      std::equal(p.padLow, p.padLow + p.rank, p.padHigh))
    enter("any", CudnnGraph::Search::Quick);
  if (!isDepthwise(p))
    enterKernel("tiled", launchTiledFilterGradient);
  if (isDepthwise(p) || p.outChannels / p.groups < kFewChannels)
    enterKernel("direct", launchFilterGradient);
}

} // namespace

void run(Solver &solver, const FilterGradientProblem &whole,
         const Operands &operands, Workspace workspace) {
  const void *accumulator =
      whole.hasAccumulator ? operands.accumulator : nullptr;
  forEachPart(whole.conv, [&](const ConvProblem &p, const ConvPart &place) {
    Operands o{
        advance(operands.input, place.firstInput * whole.conv.inChannels,
                p.type),
        advance(operands.gradient, place.firstOutput * p.outChannels, p.type),
        std::exchange(accumulator, operands.output), operands.output};
    FilterGradientProblem part{p, whole.outputType, o.accumulator != nullptr};
    Key key = describeWindows("filter-gradient", p)
                  .add("sum", part.outputType, part.hasAccumulator)
                  .add("aligned", commonAlignment(o.input),
                       commonAlignment(o.gradient), commonAlignment(o.output));
    solver.solve(key, o, workspace, [&](Contest<Operands> &contest) {
      enterPlans(contest, solver, part, o, workspace);
    });
  });
}

} // namespace autochunk::rt::cuda
