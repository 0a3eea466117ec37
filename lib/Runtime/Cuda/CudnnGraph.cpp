//===- CudnnGraph.cpp - A thin layer over cuDNN's graph API ---------------===//

#include "CudnnGraph.h"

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
  default:
    return CUDNN_DATA_FLOAT;
  }
}

namespace {

using Raw = cudnnBackendDescriptor_t;
using Attribute = cudnnBackendAttributeName_t;

/// The tag by which cuDNN knows a C++ type.
template <typename T>
constexpr std::nullptr_t kTag = nullptr;
#define AUTOCHUNK_TAG(TYPE, NAME)                                              \
  template <>                                                                  \
  constexpr cudnnBackendAttributeType_t kTag<TYPE> = CUDNN_TYPE_##NAME
AUTOCHUNK_TAG(bool, BOOLEAN);
AUTOCHUNK_TAG(int64_t, INT64);
AUTOCHUNK_TAG(float, FLOAT);
AUTOCHUNK_TAG(double, DOUBLE);
AUTOCHUNK_TAG(const void *, VOID_PTR);
AUTOCHUNK_TAG(Raw, BACKEND_DESCRIPTOR);
AUTOCHUNK_TAG(cudnnHandle_t, HANDLE);
AUTOCHUNK_TAG(cudnnDataType_t, DATA_TYPE);
AUTOCHUNK_TAG(cudnnConvolutionMode_t, CONVOLUTION_MODE);
AUTOCHUNK_TAG(cudnnPointwiseMode_t, POINTWISE_MODE);
AUTOCHUNK_TAG(cudnnReduceTensorOp_t, REDUCTION_OPERATOR_TYPE);
AUTOCHUNK_TAG(cudnnBackendHeurMode_t, HEUR_MODE);
AUTOCHUNK_TAG(cudnnBackendNumericalNote_t, NUMERICAL_NOTE);
AUTOCHUNK_TAG(cudnnBackendBehaviorNote_t, BEHAVIOR_NOTE);
AUTOCHUNK_TAG(cudnnBackendKnobType_t, KNOB_TYPE);
#undef AUTOCHUNK_TAG

/// Fills `values` with as many of an attribute's as fit, and returns how many
/// it has.
template <typename T>
int64_t read(Raw descriptor, Attribute name, T *values, size_t capacity) {
  int64_t count = 0;
  check(cudnnBackendGetAttribute(descriptor, name, kTag<T>,
                                 static_cast<int64_t>(capacity), &count,
                                 static_cast<void *>(values)),
        "query cuDNN");
  return count;
}

template <typename T>
T readOne(Raw descriptor, Attribute name) {
  T value{};
  read(descriptor, name, &value, 1);
  return value;
}

/// Whether an engine has any of the `notes`.
template <typename Note>
bool hasNote(Raw engine, Attribute name, std::initializer_list<Note> notes) {
  std::vector<Note> present(32);
  present.resize(read(engine, name, present.data(), present.size()));
  return std::ranges::find_first_of(present, notes) != present.end();
}

class Descriptor {
public:
  explicit Descriptor(cudnnBackendDescriptorType_t type) {
    Raw raw = nullptr;
    check(cudnnBackendCreateDescriptor(type, &raw), "describe work to cuDNN");
    handle.reset(raw);
  }

  Raw get() const { return handle.get(); }

  template <typename T>
  Descriptor &set(Attribute name, const std::vector<T> &values) {
    return set(name, values.data(), values.size());
  }
  template <typename T>
  Descriptor &set(Attribute name, const T &value) {
    return set(name, &value, 1);
  }

  /// Returns whether cuDNN supports what is described.
  bool finalize() {
    cudnnStatus_t status = cudnnBackendFinalize(get());
    if (status == CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED)
      check(status, "plan with cuDNN");
    return status == CUDNN_STATUS_SUCCESS;
  }

private:
  template <typename T>
  Descriptor &set(Attribute name, const T *values, size_t count) {
    check(cudnnBackendSetAttribute(get(), name, kTag<T>,
                                   static_cast<int64_t>(count),
                                   static_cast<const void *>(values)),
          "describe work to cuDNN");
    return *this;
  }

  Owned<Raw, cudnnBackendDestroyDescriptor> handle;
};

struct KnobRange {
  int64_t least, most;
};
using Knobs = std::map<cudnnBackendKnobType_t, KnobRange>;

Knobs readKnobs(Raw engine) {
  std::deque<Descriptor> owners;
  std::vector<Raw> infos(CUDNN_KNOB_TYPE_COUNTS);
  for (Raw &info : infos)
    info = owners.emplace_back(CUDNN_BACKEND_KNOB_INFO_DESCRIPTOR).get();
  infos.resize(
      read(engine, CUDNN_ATTR_ENGINE_KNOB_INFO, infos.data(), infos.size()));
  Knobs knobs;
  for (Raw info : infos)
    knobs[readOne<cudnnBackendKnobType_t>(info, CUDNN_ATTR_KNOB_INFO_TYPE)] = {
        readOne<int64_t>(info, CUDNN_ATTR_KNOB_INFO_MINIMUM_VALUE),
        readOne<int64_t>(info, CUDNN_ATTR_KNOB_INFO_MAXIMUM_VALUE)};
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
                            const Tensor &result) {
  Raw settings = state->finalize([&]() -> Descriptor & {
    return state->create(CUDNN_BACKEND_MATMUL_DESCRIPTOR)
        .set(CUDNN_ATTR_MATMUL_COMP_TYPE, state->computeType);
  });
  state->operations.push_back(state->finalize([&]() -> Descriptor & {
    return state->create(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR)
        .set(CUDNN_ATTR_OPERATION_MATMUL_ADESC, lhs.descriptor)
        .set(CUDNN_ATTR_OPERATION_MATMUL_BDESC, rhs.descriptor)
        .set(CUDNN_ATTR_OPERATION_MATMUL_CDESC, result.descriptor)
        .set(CUDNN_ATTR_OPERATION_MATMUL_DESC, settings);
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
    bool compares = pointwise.mode == CUDNN_POINTWISE_CMP_GE;
    Descriptor &descriptor =
        state->create(CUDNN_BACKEND_POINTWISE_DESCRIPTOR)
            .set(CUDNN_ATTR_POINTWISE_MODE, pointwise.mode)
            .set(CUDNN_ATTR_POINTWISE_MATH_PREC,
                 compares ? CUDNN_DATA_BOOLEAN : state->computeType);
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

std::vector<Raw> CudnnGraph::State::sweepEngines(Raw graph) {
  std::vector<Raw> engines;
  auto count =
      readOne<int64_t>(graph, CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT);
  for (int64_t index = 0; index < count; ++index) {
    Descriptor &engine = create(CUDNN_BACKEND_ENGINE_DESCRIPTOR)
                             .set(CUDNN_ATTR_ENGINE_OPERATION_GRAPH, graph)
                             .set(CUDNN_ATTR_ENGINE_GLOBAL_INDEX, index);
    if (!engine.finalize())
      continue;
    Knobs knobs = readKnobs(engine.get());
    if (!knobs.contains(CUDNN_KNOB_TYPE_WORKSPACE) ||
        !knobs.contains(CUDNN_KNOB_TYPE_TILE_SIZE))
      continue;
    // At 0, an engine may split its sums and keep the parts in the workspace.
    knobs[CUDNN_KNOB_TYPE_WORKSPACE].least = 1;
    for (KnobRange &tile = knobs[CUDNN_KNOB_TYPE_TILE_SIZE];
         tile.least <= tile.most; ++tile.least)
      if (Raw configuration = configure(engine.get(), knobs))
        engines.push_back(configuration);
  }
  return engines;
}

std::vector<Raw> CudnnGraph::listEngines(Search search) {
  Raw graph = state->finalize([&]() -> Descriptor & {
    return state->create(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
        .set(CUDNN_ATTR_OPERATIONGRAPH_OPS, state->operations)
        .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, state->solver.getCudnn());
  });
  if (!state->supported)
    return {};
  if (search == Search::Sweep)
    return state->sweepEngines(graph);
  if (search == Search::Thorough)
    return state->askHeuristics(graph, {CUDNN_HEUR_MODE_B});
  return state->askHeuristics(graph,
                              {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK});
}

/// Whether an engine keeps to the limits, and gives the same full-precision
/// result each time.
static bool isAcceptable(Raw configuration, CudnnGraph::Limits limits) {
  Descriptor descriptor(CUDNN_BACKEND_ENGINE_DESCRIPTOR);
  Raw engine = descriptor.get();
  read(configuration, CUDNN_ATTR_ENGINECFG_ENGINE, &engine, 1);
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

CudnnGraph::Launch CudnnGraph::build(Raw engine, Limits limits) const {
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
