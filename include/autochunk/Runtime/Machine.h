//===- Machine.h - How fast a device and its link to the host are ---------===//

#ifndef AUTOCHUNK_RUNTIME_MACHINE_H
#define AUTOCHUNK_RUNTIME_MACHINE_H

#include "autochunk/Runtime/Record.h"
#include "autochunk/Runtime/Types.h"

#include <string>

namespace autochunk::rt {

/// What a plan's cost is reckoned from. Rates are those that the steps of a
/// model sustain, per second. The defaults are those of an H100.
struct Machine {
  /// The CPU simulates the link of the GPU.
  static Machine getDefault(Device device) {
    if (device == Device::Cuda)
      return {};
    return {40e9, 300e9, 400e9, 400e9,    50e9, 4e9,
            2e-6, 10e-6, 0.5,   32 << 20, 40e9};
  }

  /// Reads a JSON object of the fields below. One that is left out keeps the
  /// device's default. Throws rt::Error, which names a field that is unknown or
  /// not a positive number.
  static Machine parse(std::string_view json, Device device);
  std::string print() const;

  bool operator==(const Machine &) const = default;

  /// Read from or written to the device's memory.
  double bytesPerSecond = 3e12;
  double halfFlops = 640e12, tf32Flops = 300e12, floatFlops = 33e12,
         doubleFlops = 12e12;
  /// The scores that attention normalises.
  double softmaxElements = 2.8e12;
  double kernelLaunchSeconds = 2.5e-6, libraryLaunchSeconds = 4e-6;
  /// How many blocks of a product's result are computed at once.
  double multiprocessors = 132;
  /// The last level: its size, and the rate for what lies in it.
  double cacheBytes = 50 << 20, cacheBytesPerSecond = 4e12;
  /// Between pinned host memory and the device: each way alone, and the sum of
  /// both when they run together.
  double uploadBytesPerSecond = 45.7e9, downloadBytesPerSecond = 41.1e9,
         duplexBytesPerSecond = 57.3e9;
  /// The fixed cost of one transfer.
  double transferSeconds = 5e-6;

  AUTOCHUNK_FIELDS(bytesPerSecond, halfFlops, tf32Flops, floatFlops,
                   doubleFlops, softmaxElements, kernelLaunchSeconds,
                   libraryLaunchSeconds, multiprocessors, cacheBytes,
                   cacheBytesPerSecond, uploadBytesPerSecond,
                   downloadBytesPerSecond, duplexBytesPerSecond,
                   transferSeconds)
};

} // namespace autochunk::rt

#endif // AUTOCHUNK_RUNTIME_MACHINE_H
