//===- Loading.cpp - From a model's files to its program ------------------===//

#include "Loading.h"

#include "Runtime/Schedule/Schedule.h"

#include <map>
#include <mutex>

namespace autochunk::rt {

std::string readChecked(const Path &path, const Fingerprint &expected) {
  std::string bytes(MappedFile(path).getBytes());
  if (Fingerprint::of(bytes) != expected)
    throw Error(AUTOCHUNK_INVALID_FILE, path.string(),
                " is truncated, or does not belong with its manifest");
  return bytes;
}

using Kernels = std::vector<std::shared_ptr<const Kernel>>;

/// The sizes of a model have most kernels in common. Each is loaded once, and
/// unloaded with the last program that uses it.
static Kernels loadKernels(const Schedule &schedule, std::string_view code,
                           const Target &target, Backend &backend) {
  using Identity = std::tuple<Backend *, std::string, std::string>;
  // Never destroyed, as a model may be opened while the process exits.
  static auto &loaded = *new std::map<Identity, std::weak_ptr<const Kernel>>;
  static std::mutex mutex;
  std::scoped_lock lock(mutex);
  std::erase_if(loaded,
                [](const auto &entry) { return entry.second.expired(); });

  Kernels kernels;
  for (const auto &[name, symbol, bytes] : schedule.kernels) {
    if (bytes <= 0 || bytes > std::ssize(code))
      throw Error(AUTOCHUNK_INVALID_FILE, "the code of kernel '", name,
                  "' is missing");
    std::string_view image = code.substr(0, bytes);
    code.remove_prefix(bytes);
    std::weak_ptr<const Kernel> &known =
        loaded[Identity(&backend, symbol, image)];
    if (!kernels.emplace_back(known.lock()))
      known = kernels.back() =
          backend.loadKernel(image, symbol, target.computeCapability);
  }
  return kernels;
}

Program loadProgram(const Path &folder, const Manifest &manifest,
                    Backend &backend) {
  if (manifest.version == 1)
    return loadVersion1(folder, manifest);

  std::string text = readChecked(folder / files::kSchedule, manifest.program);
  std::string code = readChecked(folder / files::kKernels, manifest.kernels);
  Schedule schedule = blame(folder / files::kSchedule, [&] {
    Schedule parsed = Schedule::parse(text);
    parsed.verify(manifest);
    return parsed;
  });
  Kernels kernels = blame(folder / files::kKernels, [&] {
    return loadKernels(schedule, code, manifest.target, backend);
  });
  return [schedule = std::move(schedule), manifest,
          kernels = std::move(kernels)](Context &context,
                                        const Arguments &arguments) {
    walk(schedule, manifest, kernels, context, arguments);
  };
}

} // namespace autochunk::rt
