//===- Model.h - A compiled model, ready to run ---------------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_MODEL_MODEL_H
#define AUTOCHUNK_LIB_RUNTIME_MODEL_MODEL_H

#include "Buffers.h"
#include "Runtime/Backend/Libraries.h"
#include "Runtime/System/Files.h"

#include <optional>

namespace autochunk::rt {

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
  /// Takes what `make` gives for each weight, one at a time.
  void loadWeights(const std::function<HostTensor(const TensorSlot &)> &make);

  void releaseHostMemory();
  std::string getPinningRefusal() const;

  void run(const autochunk_call &call, Profile *profile = nullptr,
           Phase phase = Phase::Whole, CallOptions options = {});
  void check();

private:
  /// A row-major tensor, and what keeps its memory alive.
  struct Held {
    TensorView tensor;
    std::shared_ptr<void> owner;
  };
  struct Weights {
    /// Of those on the host.
    std::vector<std::shared_ptr<void>> owners;
    SlotBuffers buffers;
  };

  void replaceWeights(const std::function<Held(const TensorSlot &)> &source);
  Error explain(const Fault &fault) const;

  Path folder;
  Manifest manifest;
  Backend &backend;
  std::unique_ptr<Executor> executor;
  std::optional<Weights> weights;
};

} // namespace autochunk::rt

#endif // AUTOCHUNK_LIB_RUNTIME_MODEL_MODEL_H
