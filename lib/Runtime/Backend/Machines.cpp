//===- Machines.cpp - Reads, prints and caches machine descriptions -------===//

#include "Machines.h"

#include "Libraries.h"
#include "Runtime/Model/Manifest.h"
#include "Runtime/System/Cache.h"
#include "Runtime/System/Json.h"

#include <cmath>
#include <mutex>

namespace autochunk::rt {

Machine Machine::parse(std::string_view json, Device device) {
  return readJson(json, [&](Json fields) {
    if (!fields.is_object())
      throw Error(AUTOCHUNK_INVALID_FILE,
                  "a machine description must be a JSON object");
    Machine machine = getDefault(device);
    forEachField(machine, [&](std::string_view name, double &value) {
      auto given = fields.find(name);
      if (given == fields.end())
        return;
      value = given->is_number() ? given->get<double>() : 0;
      if (!std::isnormal(value) || value < 0)
        throw Error(AUTOCHUNK_INVALID_FILE, "the machine's '", name,
                    "' must be a positive number");
      fields.erase(given);
    });
    if (!fields.empty())
      throw Error(AUTOCHUNK_INVALID_FILE, "a machine has no '",
                  fields.begin().key().substr(0, 80), "'; its fields are ",
                  kFieldNames);
    return machine;
  });
}

std::string Machine::print() const {
  nlohmann::ordered_json fields;
  forEachField(*this, [&](std::string_view name, double value) {
    fields[std::string(name)] = value;
  });
  return fields.dump(2) + '\n';
}

namespace {
struct Entry {
  Machine machine;
  /// In seconds since 1970.
  int64_t expiry;
};
} // namespace

static std::optional<Entry> readEntry(const Path &path) try {
  return readJson(MappedFile(path).getBytes(), [](const Json &entry) {
    return Entry{Machine::parse(entry.at("machine").dump(), Device::Cuda),
                 toSize(entry.at("expiry"))};
  });
} catch (const Error &) {
  return std::nullopt;
}

static void writeEntry(const Path &path, const Entry &entry) try {
  std::filesystem::create_directory(path.parent_path());
  writeFile(path, toText({{"machine", Json::parse(entry.machine.print())},
                          {"expiry", entry.expiry}}));
} catch (const std::runtime_error &) {
  return; // The next process measures again.
}

/// Moves each rate of `known` to that of `measured`, unless the two are near.
static Machine settle(Machine known, const Machine &measured) {
  constexpr double kNear = 1.12;
  for (double Machine::*rate :
       {&Machine::bytesPerSecond, &Machine::cacheBytesPerSecond,
        &Machine::halfFlops, &Machine::tf32Flops, &Machine::floatFlops,
        &Machine::doubleFlops, &Machine::softmaxElements,
        &Machine::uploadBytesPerSecond, &Machine::downloadBytesPerSecond,
        &Machine::duplexBytesPerSecond}) {
    double value = measured.*rate,
           unit = std::pow(10, std::floor(std::log10(value)) - 1);
    if (value > known.*rate * kNear || value < known.*rate / kNear)
      known.*rate = std::round(value / unit) * unit;
  }
  known.multiprocessors = measured.multiprocessors;
  known.cacheBytes = measured.cacheBytes;
  return known;
}

Machine recallOrMeasure(const std::string &kind,
                        const std::function<Measurement()> &measure) {
  Path cache = getCacheFolder(),
       path = cache / "machines" / (Fingerprint::of(kind).checksum + ".json");
  // Processes that start together would spoil each other's measurements.
  std::optional<FileLock> lock;
  std::optional<Entry> entry;
  if (!cache.empty()) {
    lock.emplace(cache / "measuring").take();
    entry = readEntry(path);
  }
  int64_t now = std::time(nullptr);
  if (entry && now < entry->expiry)
    return entry->machine;

  // Even a clean measurement may have met a steady load, so none lasts for
  // ever.
  constexpr int64_t kHour = 3600, kWeek = kHour * 24 * 7;
  auto [measured, isClean] = measure();
  Machine machine = entry && !isClean
                        ? entry->machine
                        : settle(entry ? entry->machine : Machine(), measured);
  if (!cache.empty())
    writeEntry(path, {machine, now + (isClean ? kWeek : kHour)});
  return machine;
}

Machine describeMachine(Device device, int index) {
  if (device == Device::Cpu)
    return Machine::getDefault(device);
  // Never destroyed, as a thread may ask while the process exits.
  static auto &described = *new std::map<int, Machine>;
  static std::mutex mutex;
  std::scoped_lock lock(mutex);
  if (!described.contains(index)) {
    Backend &backend = getBackend(device, index);
    Machine machine =
        recallOrMeasure(backend.getInfo().name + " with " + getCpuName(),
                        [&] { return backend.measure(); });
    described.emplace(index, machine);
  }
  return described.at(index);
}

} // namespace autochunk::rt
