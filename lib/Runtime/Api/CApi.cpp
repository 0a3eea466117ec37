//===- CApi.cpp - The C API -----------------------------------------------===//

#include "CApi.h"

#include "Runtime/Backend/Machines.h"
#include "Runtime/Model/Model.h"

#include <list>

using namespace autochunk::rt;

// NOLINTNEXTLINE(readability-identifier-naming)
struct autochunk_model : Model {
  using Model::Model;
};

// NOLINTNEXTLINE(readability-identifier-naming)
struct autochunk_pin {
  Pin pin;
};

static_assert(AUTOCHUNK_CUDA == static_cast<int>(Device::Cuda));

static_assert(AUTOCHUNK_FORWARD == static_cast<int>(Phase::Forward) &&
              AUTOCHUNK_BACKWARD == static_cast<int>(Phase::Backward));

/// A plain array, so that reporting a lack of memory needs none.
static thread_local char lastError[2048];

autochunk_status autochunk::rt::fail(autochunk_status status,
                                     const char *message, int cause) {
  std::snprintf(lastError, sizeof lastError, "%s", message);
  errno = cause;
  return status;
}

template <typename T>
static T *require(T *pointer, const char *name) {
  if (!pointer)
    throw Error(AUTOCHUNK_INVALID_ARGUMENT, "`", name, "` is null");
  return pointer;
}

static std::span<const TensorSlot> getSlots(const Model &model,
                                            autochunk_role role) {
  switch (role) {
  case AUTOCHUNK_INPUT:
    return model.getManifest().inputs;
  case AUTOCHUNK_OUTPUT:
    return model.getManifest().outputs;
  case AUTOCHUNK_WEIGHT:
    return model.getManifest().weights;
  }
  return {};
}

static Device toDevice(autochunk_target target) {
  if (target != AUTOCHUNK_CPU && target != AUTOCHUNK_CUDA)
    throw Error(AUTOCHUNK_INVALID_ARGUMENT, "there is no target ", target);
  return static_cast<Device>(target);
}

/// Destroys `model`, if any, and the models that were closed earlier, but for
/// those that a caller's graph still needs.
static void retire(autochunk_model *model) {
  using Models = std::list<std::unique_ptr<autochunk_model>>;
  // Never destroyed, as the driver may be gone when the process exits.
  static auto &retired = *new Models;
  static std::mutex mutex;
  std::scoped_lock lock(mutex);
  if (model)
    retired.emplace_back(model);
  retired.remove_if([](const auto &model) { return !model->isCaptured(); });
}

const char *autochunk_version() { return AUTOCHUNK_VERSION; }

const char *autochunk_last_error() { return lastError; }

autochunk_status autochunk_model_open(const char *path, int deviceIndex,
                                      autochunk_model **model) {
  return guard([&] {
    *require(model, "model") = nullptr;
    retire(nullptr);
    *model = new autochunk_model(require(path, "path"), deviceIndex);
  });
}

void autochunk_model_close(autochunk_model *model) { retire(model); }

autochunk_status autochunk_model_load_weights(autochunk_model *model,
                                              const char *path) {
  return guard([&] {
    require(model, "model")
        ->loadWeights(path ? std::optional<Path>(path) : std::nullopt);
  });
}

autochunk_target autochunk_model_target(const autochunk_model *model) {
  return model
             ? static_cast<autochunk_target>(model->getManifest().target.device)
             : AUTOCHUNK_CPU;
}

size_t autochunk_model_arena_bytes(const autochunk_model *model) {
  return model ? model->getManifest().arenaBytes : 0;
}

size_t autochunk_model_num_tensors(const autochunk_model *model,
                                   autochunk_role role) {
  return model ? getSlots(*model, role).size() : 0;
}

autochunk_status autochunk_model_tensor_info(const autochunk_model *model,
                                             autochunk_role role, size_t index,
                                             autochunk_tensor_info *info) {
  return guard([&] {
    auto slots = getSlots(*require(model, "model"), role);
    if (index >= slots.size())
      throw Error(AUTOCHUNK_INVALID_ARGUMENT, "there is no tensor ", index,
                  " among the ", slots.size(), " of that role");
    const std::string &name = slots[index].name;
    const TensorType &type = slots[index].type;
    const Shape &order = slots[index].order;
    *require(info, "info") = {
        name.c_str(), static_cast<autochunk_dtype>(type.getElement()),
        order.size(), type.getShape().data(),
        order.data(), static_cast<size_t>(type.getBytes())};
  });
}

int autochunk_model_tensor_is_on_host(const autochunk_model *model,
                                      autochunk_role role, size_t index) {
  return index < autochunk_model_num_tensors(model, role) &&
         getSlots(*model, role)[index].isOnHost;
}

size_t autochunk_model_host_bytes(const autochunk_model *model) {
  return model ? model->getManifest().getHostBytes() : 0;
}

autochunk_status autochunk_model_release_host_memory(autochunk_model *model) {
  return guard([&] { require(model, "model")->releaseHostMemory(); });
}

const char *autochunk_model_pinning_refusal(const autochunk_model *model) {
  static thread_local std::string lent;
  lent = model ? model->getPinningRefusal() : "";
  return lent.empty() ? nullptr : lent.c_str();
}

autochunk_status autochunk_pin_memory(autochunk_target target, int deviceIndex,
                                      const void *memory, size_t bytes,
                                      autochunk_pin **pin) {
  return guard([&] {
    *require(pin, "pin") = nullptr;
    if (bytes > 0)
      require(memory, "memory");
    if (!std::in_range<int64_t>(bytes))
      throw Error(AUTOCHUNK_INVALID_ARGUMENT, "`bytes` is too large");
    *pin = new autochunk_pin{getBackend(toDevice(target), deviceIndex)
                                 .pin(memory, static_cast<int64_t>(bytes))};
  });
}

void autochunk_unpin_memory(autochunk_pin *pin) { delete pin; }

autochunk_status autochunk_describe_machine(autochunk_target target,
                                            int deviceIndex,
                                            const char **json) {
  return guard([&] {
    static thread_local std::string lent;
    require(json, "json");
    lent = describeMachine(toDevice(target), deviceIndex).print();
    *json = lent.c_str();
  });
}

autochunk_status autochunk_model_call(autochunk_model *model,
                                      const autochunk_call *call,
                                      unsigned flags) {
  return guard([&] {
    unsigned pass =
        flags & ~unsigned{AUTOCHUNK_DETERMINISTIC | AUTOCHUNK_WAIT_FOR_FAULTS};
    if (pass > AUTOCHUNK_BACKWARD)
      throw Error(AUTOCHUNK_INVALID_ARGUMENT, "the flags ", flags,
                  " name both passes, or are unknown");
    require(model, "model")
        ->run(*require(call, "call"), nullptr, static_cast<Phase>(pass),
              {.isDeterministic = (flags & AUTOCHUNK_DETERMINISTIC) != 0,
               .waitsForFaults = (flags & AUTOCHUNK_WAIT_FOR_FAULTS) != 0});
  });
}

autochunk_status autochunk_model_run(autochunk_model *model,
                                     const autochunk_call *call) {
  return autochunk_model_call(model, call, 0);
}

autochunk_status autochunk_model_forward(autochunk_model *model,
                                         const autochunk_call *call) {
  return autochunk_model_call(model, call, AUTOCHUNK_FORWARD);
}

autochunk_status autochunk_model_backward(autochunk_model *model,
                                          const autochunk_call *call) {
  return autochunk_model_call(model, call, AUTOCHUNK_BACKWARD);
}

void autochunk_pause_recording() { getCaptureGate().close(); }

void autochunk_resume_recording() { getCaptureGate().open(); }

autochunk_status autochunk_model_check(autochunk_model *model) {
  return guard([&] { require(model, "model")->check(); });
}
