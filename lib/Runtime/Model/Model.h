//===- Model.h - A compiled model, ready to run ---------------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_MODEL_MODEL_H
#define AUTOCHUNK_LIB_RUNTIME_MODEL_MODEL_H

#include "Manifest.h"
#include "Runtime/Backend/Libraries.h"
#include "Runtime/System/Files.h"

#include <optional>

namespace autochunk::rt {

/// The bytes of each slot.
std::vector<int64_t> getSizes(std::span<const TensorSlot> slots);

/// One block of device memory, cut into aligned buffers.
class DeviceBuffers {
public:
  DeviceBuffers(Backend &backend, std::span<const int64_t> sizes);

  const std::vector<void *> &getPointers() const { return pointers; }
  int64_t getBytes() const { return bytes; }

private:
  struct Deallocate {
    void operator()(void *memory) const { backend->deallocate(memory); }
    Backend *backend;
  };
  std::unique_ptr<void, Deallocate> block;
  int64_t bytes = 0;
  std::vector<void *> pointers;
};

/// What stands behind the C API, which documents these methods.
class Model {
public:
  Model(const Path &path, int deviceIndex);
  /// One that has no folder, on the first device.
  Model(Manifest signature, Program program);
  ~Model();

  /// If so, it must not be destroyed yet.
  bool isCaptured() const { return executor->isCaptured(); }

  const Manifest &getManifest() const { return manifest; }
  Backend &getBackend() const { return backend; }

  void loadWeights(const std::optional<Path> &path);
  /// Copies the row-major tensor that `source` gives for each weight. That must
  /// stay valid until `source` is called again.
  void loadWeights(const std::function<TensorView(const TensorSlot &)> &source);

  void run(const autochunk_call &call, Profile *profile = nullptr,
           Phase phase = Phase::Whole, CallOptions options = {});
  void check();

private:
  Error explain(const Fault &fault) const;

  Path folder;
  Manifest manifest;
  Backend &backend;
  std::unique_ptr<Executor> executor;
  std::optional<DeviceBuffers> weights;
};

} // namespace autochunk::rt

#endif // AUTOCHUNK_LIB_RUNTIME_MODEL_MODEL_H
