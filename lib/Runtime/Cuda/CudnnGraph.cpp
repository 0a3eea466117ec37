//===- CudnnGraph.cpp - A thin layer over cuDNN's graph API ---------------===//

#include "CudnnGraph.h"
#include "CudnnDescriptor.h"

#include <algorithm>
#include <array>
#include <deque>
#include <map>

namespace autochunk::rt::cuda {

void check(cudnnStatus_t status, std::string_view action) {
  if (status == CUDNN_STATUS_SUCCESS)
    return;
  std::array<char, 512> detail{};
  cudnnGetLastErrorString(detail.data(), detail.size());
  bool outOfMemory =
      status == CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED ||
      status == CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED;
  fail(action, std::string(cudnnGetErrorString(status)) + ' ' + detail.data(),
       outOfMemory);
}

cudnnDataType_t toCudnn(DType type) {
  switch (type) {
  case DType::F16:
    return CUDNN_DATA_HALF;
  case DType::BF16:
    return CUDNN_DATA_BFLOAT16;
  case DType::F64:
    return CUDNN_DATA_DOUBLE;
  case DType::I32:
    return CUDNN_DATA_INT32;
  default:
    return CUDNN_DATA_FLOAT;
  }
}

using namespace cudnn;

namespace {

struct KnobRange {
  int64_t least, most;
};
using Knobs = std::map<cudnnBackendKnobType_t, KnobRange>;

/// Reads an attribute that has a descriptor for each of some knobs.
std::vector<Descriptor> readDescriptors(Raw descriptor, Attribute name,
                                        cudnnBackendDescriptorType_t type) {
  std::vector<Descriptor> owners;
  std::vector<Raw> raws(CUDNN_KNOB_TYPE_COUNTS);
  for (Raw &raw : raws)
    raw = owners.emplace_back(type).get();
  owners.erase(owners.begin() +
                   read(descriptor, name, raws.data(), raws.size()),
               owners.end());
  return owners;
}

Descriptor getEngine(Raw configuration) {
  Descriptor descriptor(CUDNN_BACKEND_ENGINE_DESCRIPTOR);
  Raw engine = descriptor.get();
  read(configuration, CUDNN_ATTR_ENGINECFG_ENGINE, &engine, 1);
  return descriptor;
}

Knobs readKnobs(Raw engine) {
  Knobs knobs;
  for (const Descriptor &info :
       readDescriptors(engine, CUDNN_ATTR_ENGINE_KNOB_INFO,
                       CUDNN_BACKEND_KNOB_INFO_DESCRIPTOR))
    knobs[readOne<cudnnBackendKnobType_t>(info.get(),
                                          CUDNN_ATTR_KNOB_INFO_TYPE)] = {
        readOne<int64_t>(info.get(), CUDNN_ATTR_KNOB_INFO_MINIMUM_VALUE),
        readOne<int64_t>(info.get(), CUDNN_ATTR_KNOB_INFO_MAXIMUM_VALUE)};
  return knobs;
}

} // namespace

struct CudnnGraph::State {
  Solver &solver;
  cudnnDataType_t computeType;
  /// Descriptors refer to one another, so all live as long as any plan.
  std::deque<Descriptor> descriptors;
  std::vector<Raw> operations;
  Sizes operandIds;
  /// False once cuDNN has refused a part of the graph, which then has no plans.
  bool supported = true;

  Descriptor &create(cudnnBackendDescriptorType_t type) {
    return descriptors.emplace_back(type);
  }

  /// Runs `make`, which returns a descriptor, and finalizes that.
  template <typename Make>
  Raw finalize(Make make) {
    if (!supported)
      return nullptr;
    Descriptor &descriptor = make();
    supported = descriptor.finalize();
    return descriptor.get();
  }

  /// Factors have the compute type.
  Descriptor &setFactor(Descriptor &descriptor, Attribute name,
                        double value) const {
    return computeType == CUDNN_DATA_DOUBLE
               ? descriptor.set(name, value)
               : descriptor.set(name, static_cast<float>(value));
  }

  enum class Storage : uint8_t { Device, Host, None };

  Tensor addTensor(Storage storage, cudnnDataType_t type, Sizes sizes,
                   Sizes strides, int64_t alignment = 16) {
    auto id = static_cast<int64_t>(descriptors.size()) + 1;
    if (storage != Storage::None)
      operandIds.push_back(id);
    Raw tensor = finalize([&]() -> Descriptor & {
      return create(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
          .set(CUDNN_ATTR_TENSOR_DATA_TYPE, type)
          .set(CUDNN_ATTR_TENSOR_DIMENSIONS, sizes)
          .set(CUDNN_ATTR_TENSOR_STRIDES, strides)
          .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, id)
          .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, alignment)
          .set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, storage == Storage::None)
          .set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, storage == Storage::Host);
    });
    return {tensor, std::move(sizes), std::move(strides)};
  }

  Raw describe(const Window &window);

  /// These return configurations: engines with a value for each knob.
  std::vector<Raw> askHeuristics(Raw graph,
                                 std::initializer_list<cudnnBackendHeurMode_t>);
  std::vector<Raw> sweepEngines(Raw graph);
  std::vector<Raw> findEngine(Raw graph, const std::string &name);
  /// Null if it does not apply.
  Raw createEngine(Raw graph, int64_t index);
  /// Sets each knob to its least value. Null if the engine refuses that.
  Raw configure(Raw engine, const Knobs &knobs);
};

CudnnGraph::CudnnGraph(Solver &solver, DType computeType)
    : state(new State{solver, toCudnn(computeType), {}, {}, {}}) {}

using Tensor = CudnnGraph::Tensor;

Tensor CudnnGraph::operand(DType type, Sizes sizes, Sizes strides,
                           int64_t alignment) {
  return state->addTensor(State::Storage::Device, toCudnn(type),
                          std::move(sizes), std::move(strides), alignment);
}

Tensor CudnnGraph::scalar(size_t rank) {
  return state->addTensor(State::Storage::Host, CUDNN_DATA_FLOAT,
                          Sizes(rank, 1), Sizes(rank, 1));
}

Tensor CudnnGraph::temporary(Sizes sizes, Sizes strides,
                             std::optional<cudnnDataType_t> type) {
  return state->addTensor(State::Storage::None,
                          type.value_or(state->computeType), std::move(sizes),
                          std::move(strides));
}

Raw CudnnGraph::State::describe(const Window &window) {
  return finalize([&]() -> Descriptor & {
    return create(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
        .set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, computeType)
        .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_CROSS_CORRELATION)
        .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS,
             static_cast<int64_t>(window.strides.size()))
        .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, window.padLow)
        .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, window.padHigh)
        .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, window.dilations)
        .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, window.strides);
  });
}

Tensor CudnnGraph::convolve(const Tensor &input, const Tensor &filter,
                            const Window &window, bool accumulate,
                            const Tensor &result) {
  Raw settings = state->describe(window);
  state->operations.push_back(state->finalize([&]() -> Descriptor & {
    Descriptor &op =
        state->create(CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR)
            .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, input.descriptor)
            .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, filter.descriptor)
            .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, result.descriptor)
            .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, settings);
    state->setFactor(op, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, 1);
    return state->setFactor(op, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA,
                            accumulate ? 1 : 0);
  }));
  return result;
}

Tensor CudnnGraph::correlate(const Tensor &input, const Tensor &gradient,
                             const Window &window, const Tensor &result) {
  Raw settings = state->describe(window);
  state->operations.push_back(state->finalize([&]() -> Descriptor & {
    Descriptor &op =
        state
            ->create(
                CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR)
            .set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
                 input.descriptor)
            .set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
                 gradient.descriptor)
            .set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
                 result.descriptor)
            .set(CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
                 settings);
    state->setFactor(op, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA, 1);
    return state->setFactor(
        op, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA, 0);
  }));
  return result;
}

Tensor CudnnGraph::multiply(const Tensor &lhs, const Tensor &rhs,
                            const Tensor &result, Lengths lengths) {
  Raw settings = state->finalize([&]() -> Descriptor & {
    return state->create(CUDNN_BACKEND_MATMUL_DESCRIPTOR)
        .set(CUDNN_ATTR_MATMUL_COMP_TYPE, state->computeType);
  });
  state->operations.push_back(state->finalize([&]() -> Descriptor & {
    Descriptor &op =
        state->create(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR)
            .set(CUDNN_ATTR_OPERATION_MATMUL_ADESC, lhs.descriptor)
            .set(CUDNN_ATTR_OPERATION_MATMUL_BDESC, rhs.descriptor)
            .set(CUDNN_ATTR_OPERATION_MATMUL_CDESC, result.descriptor)
            .set(CUDNN_ATTR_OPERATION_MATMUL_DESC, settings);
    if (lengths.rows)
      op.set(CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC, lengths.rows);
    if (lengths.columns)
      op.set(CUDNN_ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC, lengths.columns);
    if (lengths.depth)
      op.set(CUDNN_ATTR_OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC, lengths.depth);
    return op;
  }));
  return result;
}

Tensor CudnnGraph::reduce(cudnnReduceTensorOp_t combiner, const Tensor &input,
                          const Tensor &result) {
  Raw settings = state->finalize([&]() -> Descriptor & {
    return state->create(CUDNN_BACKEND_REDUCTION_DESCRIPTOR)
        .set(CUDNN_ATTR_REDUCTION_COMP_TYPE, state->computeType)
        .set(CUDNN_ATTR_REDUCTION_OPERATOR, combiner);
  });
  state->operations.push_back(state->finalize([&]() -> Descriptor & {
    return state->create(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR)
        .set(CUDNN_ATTR_OPERATION_REDUCTION_DESC, settings)
        .set(CUDNN_ATTR_OPERATION_REDUCTION_XDESC, input.descriptor)
        .set(CUDNN_ATTR_OPERATION_REDUCTION_YDESC, result.descriptor);
  }));
  return result;
}

Tensor CudnnGraph::apply(const Pointwise &pointwise, const Tensor &result) {
  Raw settings = state->finalize([&]() -> Descriptor & {
    Descriptor &descriptor =
        state->create(CUDNN_BACKEND_POINTWISE_DESCRIPTOR)
            .set(CUDNN_ATTR_POINTWISE_MODE, pointwise.mode)
            .set(CUDNN_ATTR_POINTWISE_MATH_PREC,
                 pointwise.precision.value_or(state->computeType));
    return pointwise.axis < 0
               ? descriptor
               : descriptor.set(CUDNN_ATTR_POINTWISE_AXIS, pointwise.axis);
  });
  state->operations.push_back(state->finalize([&]() -> Descriptor & {
    constexpr std::array kInputs = {CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
                                    CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
                                    CUDNN_ATTR_OPERATION_POINTWISE_TDESC};
    Descriptor &op =
        state->create(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR)
            .set(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, settings)
            .set(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, result.descriptor);
    for (size_t i = 0; i < pointwise.inputs.size(); ++i)
      op.set(kInputs[i], pointwise.inputs[i].descriptor);
    state->setFactor(op, CUDNN_ATTR_OPERATION_POINTWISE_ALPHA1, 1);
    return state->setFactor(op, CUDNN_ATTR_OPERATION_POINTWISE_ALPHA2,
                            pointwise.secondScale);
  }));
  return result;
}

Tensor CudnnGraph::apply(const Pointwise &pointwise,
                         std::optional<cudnnDataType_t> type) {
  const Tensor &first = pointwise.inputs.front();
  return apply(pointwise, temporary(first.sizes, first.strides, type));
}

std::vector<Raw> CudnnGraph::State::askHeuristics(
    Raw graph, std::initializer_list<cudnnBackendHeurMode_t> modes) {
  std::vector<Raw> engines;
  for (cudnnBackendHeurMode_t mode : modes) {
    Descriptor &heuristic =
        create(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)
            .set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
            .set(CUDNN_ATTR_ENGINEHEUR_MODE, mode);
    if (!heuristic.finalize())
      continue;
    std::vector<Raw> found(
        read<Raw>(heuristic.get(), CUDNN_ATTR_ENGINEHEUR_RESULTS, nullptr, 0));
    if (found.empty())
      continue;
    for (Raw &engine : found)
      engine = create(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR).get();
    found.resize(read(heuristic.get(), CUDNN_ATTR_ENGINEHEUR_RESULTS,
                      found.data(), found.size()));
    engines.insert(engines.end(), found.begin(), found.end());
  }
  return engines;
}

Raw CudnnGraph::State::configure(Raw engine, const Knobs &knobs) {
  std::vector<Raw> choices;
  for (const auto &[type, range] : knobs) {
    Descriptor &choice =
        create(CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR)
            .set(CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, type)
            .set(CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE, range.least);
    if (!choice.finalize())
      return nullptr;
    choices.push_back(choice.get());
  }
  Descriptor &configuration =
      create(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR)
          .set(CUDNN_ATTR_ENGINECFG_ENGINE, engine)
          .set(CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, choices);
  return configuration.finalize() ? configuration.get() : nullptr;
}

Raw CudnnGraph::State::createEngine(Raw graph, int64_t index) {
  if (index < 0 ||
      index >= readOne<int64_t>(graph,
                                CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT))
    return nullptr;
  Descriptor &engine = create(CUDNN_BACKEND_ENGINE_DESCRIPTOR)
                           .set(CUDNN_ATTR_ENGINE_OPERATION_GRAPH, graph)
                           .set(CUDNN_ATTR_ENGINE_GLOBAL_INDEX, index);
  return engine.finalize() ? engine.get() : nullptr;
}

std::string CudnnGraph::getName(Raw configuration) {
  Descriptor engine = getEngine(configuration);
  std::string name = std::to_string(
      readOne<int64_t>(engine.get(), CUDNN_ATTR_ENGINE_GLOBAL_INDEX));
  for (const Descriptor &choice :
       readDescriptors(configuration, CUDNN_ATTR_ENGINECFG_KNOB_CHOICES,
                       CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR))
    name += ',' +
            std::to_string(readOne<cudnnBackendKnobType_t>(
                choice.get(), CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE)) +
            '=' +
            std::to_string(readOne<int64_t>(choice.get(),
                                            CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE));
  return name;
}

std::vector<Raw> CudnnGraph::State::findEngine(Raw graph,
                                               const std::string &name) {
  std::istringstream text(name);
  int64_t index = -1, type = 0, value = 0;
  Knobs knobs;
  text >> index;
  for (char comma = 0, equals = 0; text >> comma >> type >> equals >> value;)
    if (type >= 0 && type < CUDNN_KNOB_TYPE_COUNTS)
      knobs[static_cast<cudnnBackendKnobType_t>(type)] = {value, value};
  try {
    Raw engine = createEngine(graph, index);
    if (Raw configuration = engine ? configure(engine, knobs) : nullptr)
      return {configuration};
  } catch (const Error &error) {
    log("  engine ", name, " fails: ", error.what());
  }
  return {};
}

std::vector<Raw> CudnnGraph::State::sweepEngines(Raw graph) {
  std::vector<Raw> engines;
  auto count =
      readOne<int64_t>(graph, CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT);
  for (int64_t index = 0; index < count; ++index) {
    Raw engine = createEngine(graph, index);
    if (!engine)
      continue;
    Knobs knobs = readKnobs(engine);
    if (!knobs.contains(CUDNN_KNOB_TYPE_WORKSPACE) ||
        !knobs.contains(CUDNN_KNOB_TYPE_TILE_SIZE))
      continue;
    // At 0, an engine may split its sums and keep the parts in the workspace.
    knobs[CUDNN_KNOB_TYPE_WORKSPACE].least = 1;
    for (KnobRange &tile = knobs[CUDNN_KNOB_TYPE_TILE_SIZE];
         tile.least <= tile.most; ++tile.least)
      if (Raw configuration = configure(engine, knobs))
        engines.push_back(configuration);
  }
  return engines;
}

std::vector<Raw> CudnnGraph::listEngines(const Limits &limits,
                                         const std::string &wanted) {
  Raw graph = state->finalize([&]() -> Descriptor & {
    return state->create(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
        .set(CUDNN_ATTR_OPERATIONGRAPH_OPS, state->operations)
        .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, state->solver.getCudnn());
  });
  if (!state->supported)
    return {};
  if (!wanted.empty())
    return state->findEngine(graph, wanted);
  Search search = limits.search;
  if (search == Search::Sweep)
    return state->sweepEngines(graph);
  if (search == Search::Thorough)
    return state->askHeuristics(graph, {CUDNN_HEUR_MODE_B});
  return state->askHeuristics(graph,
                              {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK});
}

/// Whether an engine keeps to the limits, and gives the same full-precision
/// result each time.
static bool isAcceptable(Raw configuration, const CudnnGraph::Limits &limits) {
  Descriptor descriptor = getEngine(configuration);
  Raw engine = descriptor.get();
  constexpr int64_t kReference = 0;
  auto index = readOne<int64_t>(engine, CUDNN_ATTR_ENGINE_GLOBAL_INDEX);
  bool usesTensorCores = hasNote(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE,
                                 {CUDNN_NUMERICAL_NOTE_TENSOR_CORE});
  return (limits.allowReference || index != kReference) &&
         !hasNote(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE,
                  {CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS,
                   CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION,
                   CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC,
                   CUDNN_NUMERICAL_NOTE_FFT}) &&
         (usesTensorCores ? limits.allowTensorCores
                          : !limits.requireTensorCores) &&
         (limits.allowCompiling ||
          !hasNote(engine, CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE,
                   {CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION}));
}

CudnnGraph::Launch CudnnGraph::build(Raw engine, const Limits &limits) const {
  if (!isAcceptable(engine, limits))
    return nullptr;
  Descriptor &plan =
      state->create(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)
          .set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, state->solver.getCudnn())
          .set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, engine);
  if (!plan.finalize())
    return nullptr;
  if (readOne<int64_t>(plan.get(), CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE) >
      limits.workspaceBytes)
    return nullptr;

  return [state = state, plan = plan.get()](
             const std::vector<const void *> &addresses, Workspace workspace) {
    Descriptor pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    pack.set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, state->operandIds)
        .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, addresses)
        .set<const void *>(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, workspace.data);
    check(cudnnBackendFinalize(pack.get()), "give cuDNN its operands");
    check(cudnnBackendExecute(state->solver.getCudnn(), plan, pack.get()),
          "run a cuDNN plan");
  };
}

} // namespace autochunk::rt::cuda
