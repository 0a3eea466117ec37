//===- Manifest.h - What a compiled model says of itself ------------------===//
//
// docs/compiled-models.md describes the format.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_MODEL_MANIFEST_H
#define AUTOCHUNK_LIB_RUNTIME_MODEL_MANIFEST_H

#include "Runtime/Tensors/Tensor.h"

namespace autochunk::rt {

/// The files in a compiled model's folder.
namespace files {
constexpr std::string_view kManifest = "manifest.json";
constexpr std::string_view kSchedule = "schedule.json";
constexpr std::string_view kKernels = "kernels.bin";
constexpr std::string_view kVersion1Program = "program.so";
constexpr std::string_view kWeights = "weights.safetensors";
constexpr std::string_view kReport = "report.json";
constexpr std::string_view kModule = "program.mlir";
constexpr std::string_view getSource(Device device) {
  return device == Device::Cuda ? "program.cu" : "program.cpp";
}
} // namespace files

/// One tensor of rt::Arguments.
struct TensorSlot {
  std::string name;
  TensorType type;
  /// The dimensions from outermost to innermost in memory.
  Shape order;
  /// Whether it is an input or an output that only a backward pass has.
  bool isGradient = false;
  /// For an output: the input that it updates, and whose memory it must be.
  std::optional<int64_t> tiedTo = std::nullopt;
  /// If so, a call gives a host pointer, of any alignment.
  bool isOnHost = false;
};

/// A number that a schedule knows only at run time. It is an input of one i64,
/// which lies on the host whatever the target.
struct RunTimeValue {
  int64_t input, least, most;
};

/// What a program needs of the machine that runs it.
struct Target {
  Device device = Device::Cpu;
  int64_t computeCapability = 0;
  std::vector<std::string> cpuFeatures;
};

/// Tells a file from a truncated or different one. It does not authenticate.
struct Fingerprint {
  static Fingerprint of(std::string_view contents);
  bool operator==(const Fingerprint &) const = default;

  int64_t bytes = 0;
  std::string checksum;
};

struct Manifest {
  static constexpr int64_t kVersion = 2;

  static Manifest parse(std::string_view text);
  std::string print() const;

  uint64_t getHostBytes() const {
    return static_cast<uint64_t>(hostArenaBytes) + stagingBytes;
  }

  int64_t version = kVersion;
  Target target;
  /// Of the schedule, or in version 1 of the shared library; and of the
  /// kernels.
  Fingerprint program, kernels;
  int64_t arenaBytes = 0;
  /// The host memory that the runtime supplies: an arena for what is spilled,
  /// and at most `stagingBytes` through which pageable memory is copied.
  int64_t hostArenaBytes = 0, stagingBytes = 0;
  bool checksIndices = false;
  std::vector<std::string> faults;
  std::vector<TensorSlot> inputs, weights, outputs;
  std::vector<RunTimeValue> values;
};

constexpr std::string_view spell(Device device) {
  return device == Device::Cuda ? "cuda" : "cpu";
}

} // namespace autochunk::rt

#endif // AUTOCHUNK_LIB_RUNTIME_MODEL_MANIFEST_H
