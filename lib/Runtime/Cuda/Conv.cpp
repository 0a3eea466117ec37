//===- Conv.cpp - Convolutions, through cuDNN -----------------------------===//

#include "CudnnGraph.h"
#include "Gemm.h"
#include "Kernels/Kernels.h"

#include <numeric>

namespace autochunk::rt::cuda {
namespace {

/// Many engines address a tensor with 32 bits.
constexpr int64_t kMaxTensorBytes = (int64_t{1} << 31) - 1;

constexpr size_t kEnginesToTime = 8;
/// With fewer plans than this, a dearer search is worth its time.
constexpr size_t kEnoughPlans = 4;

int64_t product(const int64_t *sizes, int count) {
  return std::accumulate(sizes, sizes + count, int64_t{1}, std::multiplies());
}

/// The input elements that one output element spans along dimension `i`.
int64_t reach(const ConvProblem &p, int i) {
  return (p.window[i] - 1) * p.dilations[i] + 1;
}

/// Restates a problem in the form that most engines take.
ConvProblem simplify(ConvProblem p) {
  for (int i = 0; i < p.rank; ++i) {
    // With a stride, different padding at the end can give the same windows.
    int64_t room = p.input[i] + 2 * p.padLow[i] - reach(p, i);
    if (room >= 0 && room / p.strides[i] + 1 == p.output[i])
      p.padHigh[i] = p.padLow[i];
  }
  // Windows that tile the last dimension are single pixels with more channels.
  int last = p.rank - 1;
  if (p.groups == 1 && p.window[last] == p.strides[last] &&
      p.dilations[last] == 1 && p.padLow[last] == 0 &&
      p.input[last] == p.output[last] * p.window[last]) {
    p.inChannels *= p.window[last];
    p.input[last] = p.output[last];
    p.window[last] = p.strides[last] = 1;
    p.padHigh[last] = 0;
  }
  return p;
}

/// Whether each output pixel is one input pixel times a matrix.
bool isProduct(const ConvProblem &p) {
  return p.groups == 1 && product(p.window, p.rank) == 1 &&
         product(p.strides, p.rank) == 1;
}

/// Whether tensor cores can read a problem's tensors as they lie.
bool suitsTensorCores(const ConvProblem &p, const ConvOperands &o) {
  int64_t rows = (p.inChannels | p.outChannels) * byteWidth(p.type);
  return (p.type == DType::F32 ? p.allowTF32 : p.type != DType::F64) &&
         p.groups == 1 &&
         commonAlignment(o.input, o.filter, o.output, rows) == kVectorBytes;
}

/// Builds the cuDNN graphs of one problem.
class ConvGraph {
public:
  ConvGraph(Solver &solver, const ConvProblem &p, const ConvOperands &o,
            CudnnGraph::Limits limits)
      : solver(solver), p(p), o(o),
        graph(solver, p.type == DType::F64 ? DType::F64 : DType::F32),
        limits(limits), input(declare(o.input, p.batch, p.inChannels, p.input)),
        filter(declare(o.filter, p.outChannels, p.inChannels / p.groups,
                       p.window)),
        output(declare(o.output, p.batch, p.outChannels, p.output)),
        window{spatial(p.strides, 1), spatial(p.dilations, 1),
               spatial(p.padLow, 0), spatial(p.padHigh, 0)} {}

  /// Plans with the whole epilogue inside. cuDNN's precompiled engines always
  /// have a residual; a factor of zero keeps them from reading it.
  auto listFusedPlans() {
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
        limits, [](const CudnnGraph::Launch &launch) {
          return [launch](const ConvOperands &o, Workspace workspace) {
            launch({o.input, o.filter, o.output, o.bias,
                    o.residual ? o.residual : o.output},
                   workspace);
          };
        });
  }

  /// Plans that leave the epilogue to a kernel of ours.
  auto listPlainPlans() {
    bool inPlace = o.residual == o.output;
    graph.convolve(input, filter, window, /*accumulate=*/inPlace, output);
    auto bind = [&solver = solver, p = p,
                 inPlace](const CudnnGraph::Launch &launch) {
      return [=, &solver](const ConvOperands &o, Workspace workspace) {
        launch({o.input, o.filter, o.output}, workspace);
        const void *residual = inPlace ? nullptr : o.residual;
        if (!o.bias && !residual && p.activation == Activation::None)
          return;
        check(
            launchEpilogue({p.type, p.batch * product(p.output, p.rank),
                            p.outChannels, p.outChannels, p.outChannels,
                            p.activation, o.output, o.bias, residual, o.output},
                           solver.getStream()),
            "finish a convolution");
      };
    };
    return graph.listPlans<ConvOperands>(limits, bind);
  }

private:
  /// cuDNN wants two dimensions at least; `filler` describes an added one.
  Sizes spatial(const int64_t *values, int64_t filler) const {
    Sizes sizes(values, values + p.rank);
    if (p.rank == 1)
      sizes.insert(sizes.begin(), filler);
    return sizes;
  }

  /// Declares a packed channels-last tensor, in cuDNN's order of dimensions.
  CudnnGraph::Tensor declare(const void *address, int64_t count,
                             int64_t channels, const int64_t *extents) {
    Sizes sizes = spatial(extents, 1);
    sizes.insert(sizes.begin(), {count, channels});
    Sizes strides(sizes.size(), 1);
    strides[0] = channels;
    for (size_t i = sizes.size() - 1; i >= 2; strides[0] *= sizes[i--])
      strides[i] = strides[0];
    return graph.operand(p.type, sizes, strides, commonAlignment(address));
  }

  Solver &solver;
  const ConvProblem &p;
  const ConvOperands &o;
  CudnnGraph graph;
  CudnnGraph::Limits limits;
  CudnnGraph::Tensor input, filter, output;
  CudnnGraph::Window window;
};

Key getKey(const ConvProblem &p, const ConvOperands &o) {
  Key key("conv");
  key.add("type", p.type, p.allowTF32)
      .add("size", p.batch, p.inChannels, p.outChannels, p.groups);
  for (int i = 0; i < p.rank; ++i)
    key.add("axis", p.input[i], p.window[i], p.strides[i], p.dilations[i],
            p.padLow[i], p.padHigh[i]);
  return key
      .add("epilogue", p.hasBias, p.hasResidual, o.residual == o.output,
           p.activation)
      .add("aligned", commonAlignment(o.input), commonAlignment(o.filter),
           commonAlignment(o.bias), commonAlignment(o.residual),
           commonAlignment(o.output));
}

void convolveAsProduct(Solver &solver, const ConvProblem &p,
                       const ConvOperands &o, Workspace workspace) {
  gemm(solver,
       {p.type,
        p.type,
        1,
        p.batch * product(p.output, p.rank),
        p.outChannels,
        p.inChannels,
        {p.inChannels},
        {p.inChannels, 0, /*columnMajor=*/true},
        {p.outChannels},
        p.activation,
        p.allowTF32},
       {o.input, o.filter, o.bias, o.residual, o.output}, workspace);
}

/// Enters the plans of cuDNN and our own.
void enterEngines(Contest<ConvOperands> &contest, Solver &solver,
                  const ConvProblem &p, const ConvOperands &o,
                  Workspace workspace) {
  using enum CudnnGraph::Search;
  CudnnGraph::Limits limits{workspace.bytes,
                            p.type != DType::F32 || p.allowTF32,
                            /*allowCompiling=*/false,
                            /*allowReference=*/p.groups > 1};
  auto enter = [&](const std::string &prefix, CudnnGraph::Search search) {
    limits.search = search;
    // On a fused graph, the thorough search only repeats the quick one.
    if (p.hasBias && search != Thorough)
      contest.enterFamily(prefix + "fused", kEnginesToTime, [&] {
        return ConvGraph(solver, p, o, limits).listFusedPlans();
      });
    size_t count = contest.size() < kEnoughPlans ? kEnginesToTime : 2;
    contest.enterFamily(prefix + "plain", count, [&] {
      return ConvGraph(solver, p, o, limits).listPlainPlans();
    });
  };

  if (suitsTensorCores(p, o)) {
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
  contest.enter("implicit", [&solver, p](const ConvOperands &o, Workspace) {
    check(launchImplicitGemm(p, o, solver.getStream()), "convolve");
  });
}

void convolveWhole(Solver &solver, const ConvProblem &p, const ConvOperands &o,
                   Workspace workspace) {
  solver.solve(getKey(p, o), o, workspace, [&](Contest<ConvOperands> &contest) {
    if (p.activation == Activation::Relu)
      contest.require(keepsNaN(solver, p.type, p.outChannels, o, workspace));
    if (isProduct(p))
      contest.enter("product",
                    std::bind_front(convolveAsProduct, std::ref(solver), p));
    enterEngines(contest, solver, p, o, workspace);
  });
}

/// Halves a problem, by batch and then by rows, until engines can address it.
void convolveInParts(Solver &solver, const ConvProblem &p,
                     const ConvOperands &o, Workspace workspace) {
  int64_t inRow = product(p.input + 1, p.rank - 1) * p.inChannels;
  int64_t outRow = product(p.output + 1, p.rank - 1) * p.outChannels;
  int64_t inImage = p.input[0] * inRow, outImage = p.output[0] * outRow;
  int64_t count = p.batch > 1 ? p.batch : p.output[0];
  int64_t bytes = p.batch * std::max(inImage, outImage) * byteWidth(p.type);
  if (bytes <= kMaxTensorBytes || count == 1)
    return convolveWhole(solver, simplify(p), o, workspace);

  for (auto [begin, end] :
       {std::pair(int64_t{0}, count / 2), std::pair(count / 2, count)}) {
    ConvProblem part = p;
    int64_t inOffset = begin * inImage, outOffset = begin * outImage;
    if (p.batch > 1) {
      part.batch = end - begin;
    } else {
      int64_t low = begin * p.strides[0] - p.padLow[0];
      int64_t high = (end - 1) * p.strides[0] - p.padLow[0] + reach(p, 0);
      part.padLow[0] = std::max<int64_t>(-low, 0);
      part.padHigh[0] = std::max<int64_t>(high - p.input[0], 0);
      part.input[0] = high - low - part.padLow[0] - part.padHigh[0];
      part.output[0] = end - begin;
      inOffset = (low + part.padLow[0]) * inRow;
      outOffset = begin * outRow;
    }
    convolveInParts(solver, part,
                    {advance(o.input, inOffset, p.type), o.filter, o.bias,
                     advance(o.residual, outOffset, p.type),
                     advance(o.output, outOffset, p.type)},
                    workspace);
  }
}

} // namespace

void conv(Solver &solver, const ConvProblem &p, const ConvOperands &o,
          Workspace workspace) {
  convolveInParts(solver, p,
                  {o.input, o.filter, p.hasBias ? o.bias : nullptr,
                   p.hasResidual ? o.residual : nullptr, o.output},
                  workspace);
}

} // namespace autochunk::rt::cuda
