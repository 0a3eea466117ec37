//===- Conv.cpp - Convolutions, through cuDNN -----------------------------===//

#include "Gemm.h"
#include "Kernels/Kernels.h"
#include "Windows.h"

namespace autochunk::rt::cuda {
namespace {

/// The problem's epilogue, on its output in place.
Epilogue getEpilogue(const ConvProblem &p, const ConvOperands &o) {
  Pitches pitches = p.getPitches();
  return {.type = p.type,
          .rows = countOutputPixels(p),
          .columns = p.outChannels,
          .inputPitch = pitches.output,
          .outputPitch = pitches.output,
          .activator = p.getActivator(),
          .input = o.output,
          .bias = o.bias,
          .residual = o.residual,
          .output = o.output,
          .residualPitch = pitches.residual};
}

/// Builds the cuDNN graphs of one problem.
class ConvGraph {
public:
  ConvGraph(Solver &solver, const ConvProblem &p, const ConvOperands &o,
            const CudnnGraph::Limits &limits)
      : solver(solver), p(p), o(o),
        graph(solver, p.type == DType::F64 ? DType::F64 : DType::F32),
        limits(limits), input(declare(o.input, p.batch, p.inChannels, p.input)),
        filter(declare(o.filter, p.outChannels, p.inChannels / p.groups,
                       p.window)),
        output(declare(o.output, p.batch, p.outChannels, p.output)),
        window(getWindow(p)) {}

  /// Plans with the whole epilogue inside. cuDNN's precompiled engines always
  /// have a residual; a factor of zero keeps them from reading it.
  auto listFusedPlans(const std::string &wanted) {
    constexpr int64_t kOnes[] = {1, 1, 1};
    CudnnGraph::Tensor bias = declare(o.bias, 1, p.outChannels, kOnes);
    CudnnGraph::Tensor sum =
        graph.convolve(input, filter, window, /*accumulate=*/false,
                       graph.temporary(output.sizes, output.strides));
    CudnnGraph::Tensor residual = declare(o.residual ? o.residual : o.output,
                                          p.batch, p.outChannels, p.output);
    sum = graph.apply(
        {CUDNN_POINTWISE_ADD, {sum, residual}, o.residual ? 1. : 0.});
    CudnnGraph::Pointwise last{CUDNN_POINTWISE_ADD, {sum, bias}};
    if (p.activation == Activation::Relu)
      last = {CUDNN_POINTWISE_RELU_FWD, {graph.apply(last)}};
    graph.apply(last, output);

    return graph.listPlans<ConvOperands>(
        limits, wanted, [](const CudnnGraph::Launch &launch) {
          return [launch](const ConvOperands &o, Workspace workspace) {
            launch({o.input, o.filter, o.output, o.bias,
                    o.residual ? o.residual : o.output},
                   workspace);
          };
        });
  }

  /// Plans that leave the epilogue to a kernel of ours.
  auto listPlainPlans(const std::string &wanted) {
    bool inPlace = o.residual == o.output;
    graph.convolve(input, filter, window, /*accumulate=*/inPlace, output);
    auto bind = [&solver = solver, p = p,
                 inPlace](const CudnnGraph::Launch &launch) {
      return [=, &solver](const ConvOperands &o, Workspace workspace) {
        launch({o.input, o.filter, o.output}, workspace);
        Epilogue epilogue = getEpilogue(p, o);
        epilogue.residual = inPlace ? nullptr : o.residual;
        if (o.bias || epilogue.residual || epilogue.activator)
          check(launchEpilogue(epilogue, solver.getStream()),
                "finish a convolution");
      };
    };
    return graph.listPlans<ConvOperands>(limits, wanted, bind);
  }

private:
  CudnnGraph::Tensor declare(const void *address, int64_t count,
                             int64_t channels, const int64_t *extents) {
    return declareImages(graph, p, address, count, channels, extents);
  }

  Solver &solver;
  const ConvProblem &p;
  const ConvOperands &o;
  CudnnGraph graph;
  const CudnnGraph::Limits &limits;
  CudnnGraph::Tensor input, filter, output;
  CudnnGraph::Window window;
};

void convolveAsProduct(Solver &solver, const ConvProblem &p,
                       const ConvOperands &o, Workspace workspace) {
  gemm(solver,
       {p.type,
        p.type,
        1,
        p.batch * product(p.output, p.rank),
        p.outChannels,
        p.inChannels,
        {p.getPitches().input},
        {p.inChannels, 0, /*columnMajor=*/true},
        {p.getPitches().output},
        p.getActivator(),
        p.allowTF32,
        /*listedAlignment=*/0,
        o.residual ? p.getPitches().residual : 0},
       {o.input, o.filter, o.bias, o.residual, o.output}, workspace);
}

/// The kernel has only a ReLU inside.
void convolveImplicitly(Solver &solver, ConvProblem p, const ConvOperands &o,
                        Workspace) {
  Epilogue later = getEpilogue(p, {.output = o.output});
  if (later.activator.kind > Activation::Relu)
    p.activation = Activation::None;
  check(launchImplicitGemm(p, o, solver.getStream()), "convolve");
  if (later.activator.kind > Activation::Relu)
    check(launchEpilogue(later, solver.getStream()), "finish a convolution");
}

/// Our kernels for products also take windows that the copy engine can
/// describe. They have the larger tiles, and gain most where cuDNN cannot fuse.
bool suitsHopperKernels(const ConvProblem &p, const ConvOperands &o) {
  constexpr int64_t kLeastChannels = 32, kLeastOutputs = 1 << 18,
                    kLongestStride = 8, kWidestWindow = 120;
  auto isFit = [&](int dim) {
    return p.strides[dim] <= kLongestStride &&
           p.window[dim] * p.dilations[dim] <= kWidestWindow;
  };
  return byteWidth(p.type) == 2 && p.rank == 2 && p.groups == 1 &&
         !isProduct(p) && p.inChannels >= kLeastChannels &&
         p.outChannels >= 2 * kLeastChannels &&
         p.batch * product(p.output, p.rank) * p.outChannels >= kLeastOutputs &&
         isFit(0) && isFit(1) &&
         suitsTensorCores(p, commonAlignment(o.input, o.filter, o.bias,
                                             o.residual, o.output)) &&
         getComputeCapability() == 90;
}

void enterHopperKernels(Contest<ConvOperands> &contest, Solver &solver,
                        const ConvProblem &p) {
  for (auto [name, launch] : kHopperGemms)
    contest.enter(name, [=, &solver](const ConvOperands &o, Workspace) {
      check(launch({o.input, o.filter, p.inChannels, /*lhsPitch=*/0,
                    p.inChannels * product(p.window, p.rank),
                    /*isRhsColumnMajor=*/true, getEpilogue(p, o), /*batch=*/{},
                    &p},
                   solver.getStream()),
            "convolve");
    });
}

/// Enters the plans of cuDNN and our own.
void enterEngines(Contest<ConvOperands> &contest, Solver &solver,
                  const ConvProblem &p, const ConvOperands &o,
                  Workspace workspace) {
  using enum CudnnGraph::Search;
  CudnnGraph::Limits limits{workspace.bytes,
                            p.type != DType::F32 || p.allowTF32,
                            /*allowReference=*/p.groups > 1};
  auto enter = [&](const std::string &prefix, CudnnGraph::Search search) {
    // For tensors with gaps, cuDNN has only engines without tensor cores.
    if (p.pitches)
      return;
    limits.search = search;
    // On a fused graph, the thorough search only repeats the quick one.
    if (p.hasBias && p.activation <= Activation::Relu && search != Thorough)
      contest.enterFamily(
          prefix + "fused", countEnginesToTime(p),
          [&](const std::string &wanted) {
            return ConvGraph(solver, p, o, limits).listFusedPlans(wanted);
          });
    size_t count = contest.size() < kEnoughPlans ? countEnginesToTime(p) : 2;
    contest.enterFamily(
        prefix + "plain", count, [&](const std::string &wanted) {
          return ConvGraph(solver, p, o, limits).listPlainPlans(wanted);
        });
  };

  if (suitsTensorCores(p, commonAlignment(o.input, o.filter, o.output))) {
    // For some shapes, all that the quick search finds either copies whole
    // tensors to the workspace or, without tensor cores, is 20 times too slow.
    limits.requireTensorCores = true;
    enter("", Quick);
    if (contest.size() < kEnoughPlans) {
      enter("thorough-", Thorough);
      enter("swept-", Sweep);
    }
    if (!contest.empty())
      return;
    limits.requireTensorCores = false;
  }
  enter("any-", Quick);
  auto enterKernel = [&](const char *name, auto launch) {
    contest.enter(name, [=, &solver](const ConvOperands &o, Workspace) {
      check(launch(p, o, solver.getStream()), "convolve");
    });
  };
  if (isDepthwise(p) && canSlideDepthwise(p, o))
    enterKernel("sliding", launchSlidingDepthwise);
  if (isDepthwise(p) && product(p.window, p.rank) <= kMaxDepthwiseTaps)
    enterKernel("depthwise", launchDepthwise);
  else
    contest.enter("implicit",
                  std::bind_front(convolveImplicitly, std::ref(solver), p));
}

void convolveWhole(Solver &solver, const ConvProblem &p, const ConvOperands &o,
                   Workspace workspace) {
  Key key = describeConv("conv", p, o);
  bool triesOurs = suitsHopperKernels(p, o);
  bool triesPatches = suitsPatchKernel(p, o) &&
                      (!isProduct(p) || p.activation > Activation::Relu);
  key.add("hopper", triesOurs, triesPatches);
  solver.solve(key, o, workspace, [&](Contest<ConvOperands> &contest) {
    if (p.activation == Activation::Relu)
      contest.require(keepsNaN(solver, p.type, p.outChannels, o, workspace));
    if (isProduct(p))
      contest.enter("product",
                    std::bind_front(convolveAsProduct, std::ref(solver), p));
    enterEngines(contest, solver, p, o, workspace);
    if (triesOurs)
      enterHopperKernels(contest, solver, p);
    if (triesPatches)
      contest.enter("patches", [p, &solver](const ConvOperands &o, Workspace) {
        check(launchHopperPatches({{p},
                                   {.input = o.input,
                                    .filter = o.filter,
                                    .bias = o.bias,
                                    .residual = o.residual,
                                    .output = o.output}},
                                  solver.getStream()),
              "convolve");
      });
  });
}

} // namespace

void run(Solver &solver, const ConvProblem &p, const ConvOperands &o,
         Workspace workspace) {
  forEachPart(p, [&](const ConvProblem &simple, const ConvPart &part) {
    convolveWhole(solver, simple, part.locate(o), workspace);
  });
}

} // namespace autochunk::rt::cuda
