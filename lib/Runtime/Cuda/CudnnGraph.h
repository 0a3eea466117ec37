//===- CudnnGraph.h - A thin layer over cuDNN's graph API -----------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CUDA_CUDNNGRAPH_H
#define AUTOCHUNK_LIB_RUNTIME_CUDA_CUDNNGRAPH_H

#include "Solver.h"

#include <cudnn_graph.h>

namespace autochunk::rt::cuda {

void check(cudnnStatus_t status, std::string_view action);

cudnnDataType_t toCudnn(DType type);

using Sizes = std::vector<int64_t>;

/// A graph of operations, from which cuDNN makes plans. Copies share it.
class CudnnGraph {
public:
  struct Tensor {
    cudnnBackendDescriptor_t descriptor;
    Sizes sizes, strides;
  };

  struct Window {
    Sizes strides, dilations, padLow, padHigh;
  };

  struct Pointwise {
    cudnnPointwiseMode_t mode;
    std::vector<Tensor> inputs;
    /// Multiplies the second input.
    double secondScale = 1;
    /// The dimension whose indices GEN_INDEX gives.
    int64_t axis = -1;
    /// The type in which it computes, if that is not the graph's.
    std::optional<cudnnDataType_t> precision = {};
  };

  /// Operands that say how much of a product counts, for each of its batch.
  struct Lengths {
    cudnnBackendDescriptor_t rows, columns, depth;
  };

  /// Where to look for engines, from the cheapest to the dearest.
  enum class Search : uint8_t {
    /// cuDNN's heuristic A, and then its list of fallbacks.
    Quick,
    /// Heuristic B, which knows engines that A overlooks.
    Thorough,
    /// No heuristic: each tile size of each engine that can forgo a workspace.
    Sweep
  };

  /// Which engines may compete.
  struct Limits {
    int64_t workspaceBytes;
    bool allowTensorCores;
    /// The reference engine solves anything, but is far too slow on long sums.
    bool allowReference;
    bool requireTensorCores = false;
    Search search = Search::Quick;
    /// That takes about half a second for each size. cuDNN's kernel cache is no
    /// way out: in 9.19 it gives attention the kernel for another length.
    bool allowCompiling = false;
  };

  /// Runs a plan, given the address of each operand in order of declaration.
  using Launch = Plan<std::vector<const void *>>;

  /// `computeType` is F32 or F64.
  CudnnGraph(Solver &solver, DType computeType);

  /// A tensor in device memory.
  Tensor operand(DType type, Sizes sizes, Sizes strides, int64_t alignment);
  /// An operand that is one float on the host.
  Tensor scalar(size_t rank);
  /// A tensor that is never stored, by default of the compute type.
  Tensor temporary(Sizes sizes, Sizes strides,
                   std::optional<cudnnDataType_t> type = {});

  /// These return their `result`.
  Tensor convolve(const Tensor &input, const Tensor &filter, const Window &,
                  bool accumulate, const Tensor &result);
  /// The gradient of a convolution's filter.
  Tensor correlate(const Tensor &input, const Tensor &gradient, const Window &,
                   const Tensor &result);
  Tensor multiply(const Tensor &lhs, const Tensor &rhs, const Tensor &result,
                  Lengths = {});
  Tensor reduce(cudnnReduceTensorOp_t, const Tensor &input,
                const Tensor &result);
  Tensor apply(const Pointwise &, const Tensor &result);
  /// The result is a temporary of the first input's shape.
  Tensor apply(const Pointwise &, std::optional<cudnnDataType_t> type = {});

  /// Completes the graph, and returns a builder for each engine that the search
  /// finds, best first; or with no search for the `wanted` one, unless that is
  /// empty. `bind` makes a plan of the engine's Launch.
  template <typename Operands, typename Bind>
  auto listPlans(const Limits &limits, const std::string &wanted, Bind bind) {
    using Entrant = typename Contest<Operands>::Entrant;
    std::vector<typename Contest<Operands>::Builder> builders;
    for (cudnnBackendDescriptor_t engine : listEngines(limits, wanted))
      builders.push_back([=, *this] {
        Launch launch = build(engine, limits);
        if (!launch)
          return Entrant();
        return Entrant{wanted.empty() ? getName(engine) : wanted, bind(launch)};
      });
    return builders;
  }

private:
  std::vector<cudnnBackendDescriptor_t> listEngines(const Limits &,
                                                    const std::string &wanted);
  /// Empty if the engine does not apply, or is beyond the limits.
  Launch build(cudnnBackendDescriptor_t engine, const Limits &limits) const;
  /// Its number and its knobs, such as "57,2=1,14=3".
  static std::string getName(cudnnBackendDescriptor_t engine);

  struct State;
  std::shared_ptr<State> state;
};

} // namespace autochunk::rt::cuda

#endif // AUTOCHUNK_LIB_RUNTIME_CUDA_CUDNNGRAPH_H
