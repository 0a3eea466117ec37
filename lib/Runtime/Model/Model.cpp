//===- Model.cpp - A compiled model, ready to run -------------------------===//

#include "Model.h"

#include "Loading.h"
#include "Runtime/System/Host.h"
#include "Runtime/Tensors/Safetensors.h"

#include <algorithm>

namespace autochunk::rt {

//===----------------------------------------------------------------------===//
// Opening
//===----------------------------------------------------------------------===//

static Manifest readManifest(const Path &folder) {
  Path path = folder / files::kManifest;
  if (std::filesystem::exists(folder) && !std::filesystem::exists(path))
    throw Error(AUTOCHUNK_INVALID_FILE, folder.string(),
                " is not a compiled model: it has no ", files::kManifest);
  MappedFile file(path);
  return blame(path, [&] { return Manifest::parse(file.getBytes()); });
}

static Backend &getCompatibleBackend(const Target &target, int deviceIndex) {
  for (const std::string &feature : target.cpuFeatures) {
    auto known = getCpuFeatures().find(feature);
    if (known == getCpuFeatures().end() || !known->second)
      throw Error(AUTOCHUNK_INCOMPATIBLE, "the model was compiled for ",
                  feature, ", which this ", getCpuName(),
                  " lacks. Compile it here, or with an older --arch");
  }
  Backend &backend = getBackend(target.device, deviceIndex);
  if (DeviceInfo info = backend.getInfo();
      info.computeCapability < target.computeCapability)
    throw Error(AUTOCHUNK_INCOMPATIBLE, "the model was compiled for sm_",
                target.computeCapability, ", but this ", info.name, " is sm_",
                info.computeCapability, ". Compile it with --arch=sm_",
                info.computeCapability);
  return backend;
}

static HostNeeds getHostNeeds(const Manifest &manifest) {
  auto list = [](const std::vector<TensorSlot> &slots) {
    std::vector<HostNeeds::Tensor> tensors;
    for (size_t i = 0; i < slots.size(); ++i)
      if (slots[i].isOnHost)
        tensors.push_back({i, slots[i].type.getBytes()});
    return tensors;
  };
  return {manifest.hostArenaBytes, manifest.stagingBytes, list(manifest.inputs),
          list(manifest.weights), list(manifest.outputs)};
}

Model::Model(const Path &path, int deviceIndex)
    : folder(std::filesystem::absolute(path)), manifest(readManifest(path)),
      backend(getCompatibleBackend(manifest.target, deviceIndex)),
      executor(backend.createExecutor(loadProgram(path, manifest, backend),
                                      getHostNeeds(manifest))) {}

Model::Model(Manifest signature, Program program)
    : manifest(std::move(signature)),
      backend(getCompatibleBackend(manifest.target, 0)),
      executor(
          backend.createExecutor(std::move(program), getHostNeeds(manifest))) {}

Model::~Model() {
  backend.tearDown([&] {
    executor.reset();
    weights.reset();
  });
}

void Model::loadWeights(const std::optional<Path> &path) {
  if (!path && manifest.weights.empty())
    return;
  if (!path && !std::filesystem::exists(folder / files::kWeights))
    throw Error(AUTOCHUNK_IO_ERROR, folder.string(), " has no ",
                files::kWeights, ", so the weights must be given");
  auto stored =
      std::make_shared<WeightFiles>(path.value_or(folder / files::kWeights));
  // A mismatched file must not cost the model the weights that it has.
  for (const TensorSlot &slot : manifest.weights)
    stored->get(slot.name, slot.type);
  replaceWeights([&](const TensorSlot &slot) {
    return Held{stored->get(slot.name, slot.type), stored};
  });
}

void Model::loadWeights(
    const std::function<HostTensor(const TensorSlot &)> &make) {
  replaceWeights([&](const TensorSlot &slot) {
    auto tensor = std::make_shared<HostTensor>(make(slot));
    return Held{tensor->view(), tensor};
  });
}

void Model::replaceWeights(
    const std::function<Held(const TensorSlot &)> &source) {
  weights.reset(); // Weights never exist twice.
  Weights loaded{{}, {backend, manifest.weights}};
  for (size_t i = 0; const TensorSlot &slot : manifest.weights) {
    auto [tensor, owner] = source(slot);
    if (slot.isOnHost)
      loaded.owners.push_back(owner);
    if (std::ranges::is_sorted(slot.order))
      loaded.buffers.put(i++, tensor.data);
    else
      loaded.buffers.put(i++, transpose(tensor, slot.order).data.data());
  }
  weights.emplace(std::move(loaded));
}

void Model::releaseHostMemory() {
  if (!isCaptured())
    backend.tearDown([&] { executor->releaseHostMemory(); });
}

std::string Model::getPinningRefusal() const {
  std::string refusal = weights ? weights->buffers.getPinningRefusal() : "";
  return refusal.empty() ? executor->getPinningRefusal() : refusal;
}

//===----------------------------------------------------------------------===//
// Running
//===----------------------------------------------------------------------===//

namespace {

/// The memory of a tensor or of the arena.
struct Extent {
  uintptr_t begin, end;
  std::string_view role;
  const TensorSlot *slot;
};

std::ostream &operator<<(std::ostream &os, const Extent &extent) {
  os << extent.role;
  return extent.slot ? os << " '" << extent.slot->name << "'" : os;
}

/// Checks that buffers are there, are aligned, and that none that the program
/// writes overlaps another.
class CallChecker {
public:
  explicit CallChecker(Phase phase) : phase(phase) {}

  void addWritten(const Extent &extent) {
    if (!checkPointer(extent, AUTOCHUNK_OUTPUT_ALIGNMENT))
      return;
    written.insert(findPlace(extent), extent);
  }

  /// Comes after every addWritten.
  void addRead(const Extent &extent) {
    if (checkPointer(extent, AUTOCHUNK_INPUT_ALIGNMENT))
      findPlace(extent);
  }

  /// Leaves out the tensors that `isExempt`.
  template <typename Pointer>
  void addTensors(std::string_view role, const std::vector<TensorSlot> &slots,
                  const Pointer *pointers, size_t count,
                  const std::function<bool(int64_t)> &isExempt = nullptr) {
    if (count != slots.size())
      throw Error(AUTOCHUNK_INVALID_ARGUMENT, "the model has ", slots.size(),
                  ' ', role, "(s), but the call has ", count);
    if (count > 0 && !pointers)
      throw Error(AUTOCHUNK_INVALID_ARGUMENT, "the array of ", role,
                  "s is null");
    for (size_t i = 0; i < count; ++i) {
      constexpr bool kIsOutput = std::is_same_v<Pointer, void *>;
      if (slots[i].isGradient ? phase == Phase::Forward
                              : kIsOutput && phase == Phase::Backward)
        continue;
      if (isExempt && isExempt(static_cast<int64_t>(i)))
        continue;
      auto begin = reinterpret_cast<uintptr_t>(pointers[i]);
      Extent extent{begin, begin + slots[i].type.getBytes(), role, &slots[i]};
      if constexpr (kIsOutput)
        addWritten(extent);
      else
        addRead(extent);
    }
  }

private:
  /// Returns whether the extent holds any bytes.
  static bool checkPointer(const Extent &extent, uintptr_t alignment) {
    if (extent.begin == extent.end)
      return false;
    if (extent.begin == 0)
      throw Error(AUTOCHUNK_INVALID_ARGUMENT, extent, " is null");
    bool isOnHost = extent.slot && extent.slot->isOnHost;
    if (!isOnHost && extent.begin % alignment != 0)
      throw Error(AUTOCHUNK_INVALID_ARGUMENT, extent, " is not aligned to ",
                  alignment, " bytes");
    return true;
  }

  std::vector<Extent>::iterator findPlace(const Extent &extent) {
    auto next =
        std::ranges::upper_bound(written, extent.begin, {}, &Extent::end);
    if (next != written.end() && next->begin < extent.end)
      throw Error(AUTOCHUNK_INVALID_ARGUMENT, extent, " overlaps ", *next);
    return next;
  }

  Phase phase;
  /// Disjoint and in order.
  std::vector<Extent> written;
};

} // namespace

static void checkTies(const Manifest &manifest, const autochunk_call &call) {
  for (size_t i = 0; i < manifest.outputs.size(); ++i)
    if (auto input = manifest.outputs[i].tiedTo;
        input && call.outputs[i] != call.inputs[*input])
      throw Error(AUTOCHUNK_INVALID_ARGUMENT, "output '",
                  manifest.outputs[i].name, "' updates input '",
                  manifest.inputs[*input].name,
                  "', so the two must be one buffer");
}

static std::vector<int64_t> readValues(const Manifest &manifest,
                                       const autochunk_call &call) {
  std::vector<int64_t> values;
  for (const auto &[input, least, most] : manifest.values) {
    const std::string &name = manifest.inputs[input].name;
    if (!call.inputs[input])
      throw Error(AUTOCHUNK_INVALID_ARGUMENT, "input '", name, "' is null");
    int64_t value =
        values.emplace_back(*static_cast<const int64_t *>(call.inputs[input]));
    if (value < least || value > most)
      throw Error(AUTOCHUNK_INVALID_ARGUMENT, "input '", name, "' is ", value,
                  ", but must be from ", least, " to ", most);
  }
  return values;
}

void Model::run(const autochunk_call &call, Profile *profile, Phase phase,
                CallOptions options) {
  if (phase != Phase::Whole &&
      std::ranges::none_of(manifest.outputs, &TensorSlot::isGradient))
    throw Error(AUTOCHUNK_INVALID_ARGUMENT,
                "the model was not compiled for training");
  if (std::cmp_less(call.arena_bytes, manifest.arenaBytes))
    throw Error(AUTOCHUNK_INVALID_ARGUMENT, "the arena has ", call.arena_bytes,
                " bytes, but the model needs ", manifest.arenaBytes);
  CallChecker checker(phase);
  auto arena = reinterpret_cast<uintptr_t>(call.arena);
  checker.addWritten(
      {arena, arena + manifest.arenaBytes, "the arena", nullptr});
  checker.addTensors("output", manifest.outputs, call.outputs,
                     call.num_outputs);
  checker.addTensors("input", manifest.inputs, call.inputs, call.num_inputs,
                     [&](int64_t input) {
                       return std::ranges::count(manifest.outputs, input,
                                                 &TensorSlot::tiedTo) > 0 ||
                              std::ranges::count(manifest.values, input,
                                                 &RunTimeValue::input) > 0;
                     });
  checkTies(manifest, call);
  std::vector<int64_t> values = readValues(manifest, call);

  Arguments arguments{{call.inputs, call.num_inputs},
                      {call.weights, call.weights ? call.num_weights : 0},
                      {call.outputs, call.num_outputs},
                      call.arena,
                      values,
                      phase};
  if (call.weights)
    checker.addTensors("weight", manifest.weights, call.weights,
                       call.num_weights);
  else if (weights)
    arguments.weights = weights->buffers.getPointers();
  else if (!manifest.weights.empty())
    throw Error(AUTOCHUNK_INVALID_ARGUMENT,
                "the model has no weights: call autochunk_model_load_weights, "
                "or pass them with the call");

  check();
  options.waitsForFaults &= manifest.checksIndices;
  try {
    executor->run(arguments, call.stream, profile, options);
  } catch (const Fault &fault) {
    throw explain(fault);
  }
}

void Model::check() {
  if (int32_t word = manifest.checksIndices ? executor->takeFault() : 0)
    throw explain(Fault(word, "an earlier call"));
}

Error Model::explain(const Fault &fault) const {
  autochunk_status status = fault.word % 2 ? AUTOCHUNK_INDEX_OUT_OF_RANGE
                                           : AUTOCHUNK_ASSERTION_FAILED;
  if (size_t number = fault.word / 2 - 1; number < manifest.faults.size())
    return Error(status, manifest.faults[number]);
  return Error(status, "an index is out of range",
               fault.module.empty() ? "" : " in ", fault.module);
}

} // namespace autochunk::rt
