//===- Manifest.cpp - What a compiled model says of itself ----------------===//

#include "Manifest.h"

#include "Runtime/System/Json.h"

#include <numeric>

namespace autochunk::rt {

static constexpr const char *kFormat = "autochunk-model";

Fingerprint Fingerprint::of(std::string_view contents) {
  uint64_t hash = 0xcbf29ce484222325; // FNV-1a
  for (char byte : contents)
    hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001b3;
  std::ostringstream checksum;
  checksum << std::hex << hash;
  return {std::ssize(contents), checksum.str()};
}

static std::vector<TensorSlot> parseSlots(const Json &entries) {
  std::vector<TensorSlot> slots;
  for (const Json &entry : entries.get_ref<const Json::array_t &>()) {
    auto name = entry.at("name").get<std::string>();
    auto element =
        parseDType(entry.at("type").get<std::string>(), Spelling::Manifest);
    if (!element)
      throw Error(AUTOCHUNK_INVALID_FILE, "'", name, "' has an unknown type");
    TensorType type(*element, toSizes(entry.at("shape")));

    Shape order = toSizes(entry.at("order"));
    Shape dims(type.getShape().size());
    std::iota(dims.begin(), dims.end(), 0);
    if (!std::ranges::is_permutation(order, dims))
      throw Error(AUTOCHUNK_INVALID_FILE, "the order of '", name,
                  "' is not a permutation of its dimensions");
    slots.push_back({name, type, order, entry.value("gradient", false)});
    if (entry.contains("tied_to"))
      slots.back().tiedTo = toSize(entry.at("tied_to"));
    slots.back().isOnHost = entry.value("on_host", false);
    if (slots.back().isOnHost && order != dims)
      throw Error(AUTOCHUNK_INVALID_FILE, "'", name,
                  "' lies on the host, so it must be row-major");
  }
  return slots;
}

static Target parseTarget(const Json &entry) {
  auto device = entry.at("device").get<std::string>();
  if (device != spell(Device::Cpu) && device != spell(Device::Cuda))
    throw Error(AUTOCHUNK_INCOMPATIBLE, "unknown device '", device, "'");
  return {device == spell(Device::Cuda) ? Device::Cuda : Device::Cpu,
          toSize(entry.at("compute_capability")),
          entry.at("cpu_features").get<std::vector<std::string>>()};
}

static Fingerprint parseFingerprint(const Json &entry) {
  return {toSize(entry.at("bytes")), entry.at("checksum").get<std::string>()};
}

/// Checks the inputs that outputs and values name.
static void checkReferences(const Manifest &manifest) {
  auto isInput = [&](int64_t number, const TensorType &type) {
    return number < std::ssize(manifest.inputs) &&
           manifest.inputs[number].type == type;
  };
  for (const TensorSlot &slot : manifest.outputs)
    if (slot.tiedTo &&
        (!isInput(*slot.tiedTo, slot.type) ||
         manifest.inputs[*slot.tiedTo].isOnHost != slot.isOnHost))
      throw Error(AUTOCHUNK_INVALID_FILE, "'", slot.name,
                  "' is tied to no input of its type and place");
  for (const auto &[input, least, most] : manifest.values)
    if (!isInput(input, {DType::I64, {}}) || least > most)
      throw Error(AUTOCHUNK_INVALID_FILE,
                  "a run-time value must be an input of one i64, with a range");
}

Manifest Manifest::parse(std::string_view text) {
  return readJson(text, [](const Json &root) {
    if (!root.contains("format") || root.at("format") != kFormat)
      throw Error(AUTOCHUNK_INVALID_FILE,
                  "not the manifest of a compiled model");
    if (int64_t version = toSize(root.at("version")); version > kVersion)
      throw Error(AUTOCHUNK_INCOMPATIBLE, "format version ", version,
                  ", written by AutoChunk ", root.value("compiler", "?"),
                  ", is newer than version ", kVersion,
                  ", which AutoChunk " AUTOCHUNK_VERSION
                  " reads. Upgrade, or compile the model again");
    Manifest manifest;
    manifest.version = toSize(root.at("version"));
    manifest.target = parseTarget(root.at("target"));
    manifest.program = parseFingerprint(root.at("program"));
    if (manifest.version != 1)
      manifest.kernels = parseFingerprint(root.at("kernels"));
    manifest.arenaBytes = toSize(root.at("arena_bytes"));
    manifest.hostArenaBytes = toSize(root.value("host_arena_bytes", Json(0U)));
    manifest.stagingBytes = toSize(root.value("staging_bytes", Json(0U)));
    root.at("checks_indices").get_to(manifest.checksIndices);
    manifest.faults = root.value("faults", manifest.faults);
    manifest.inputs = parseSlots(root.at("inputs"));
    manifest.weights = parseSlots(root.at("weights"));
    manifest.outputs = parseSlots(root.at("outputs"));
    for (const Json &value : root.value("values", Json::array()))
      manifest.values.push_back({toSize(value.at("input")),
                                 toSize(value.at("least")),
                                 toSize(value.at("most"))});
    checkReferences(manifest);
    return manifest;
  });
}

static Json printSlots(const std::vector<TensorSlot> &slots) {
  Json entries = Json::array();
  for (const TensorSlot &slot : slots) {
    entries.push_back({{"name", slot.name},
                       {"type", spell(slot.type.getElement())},
                       {"shape", slot.type.getShape()},
                       {"order", slot.order}});
    if (slot.isGradient)
      entries.back()["gradient"] = true;
    if (slot.tiedTo)
      entries.back()["tied_to"] = *slot.tiedTo;
    if (slot.isOnHost)
      entries.back()["on_host"] = true;
  }
  return entries;
}

/// Gives a line to each field, and to each element of a field that is a list.
static std::string toLines(const Json &root) {
  std::string text;
  for (const auto &[key, value] : root.items()) {
    text += (text.empty() ? "{\n  " : ",\n  ") + toText(key) + ": ";
    if (!value.is_array() || value.empty()) {
      text += toText(value);
      continue;
    }
    for (const Json &element : value)
      text += (&element == &value.front() ? "[\n    " : ",\n    ") +
              toText(element);
    text += "\n  ]";
  }
  return text + "\n}\n";
}

std::string Manifest::print() const {
  Json root = {
      {"format", kFormat},
      {"version", version},
      {"compiler", AUTOCHUNK_VERSION},
      {"target",
       {{"device", spell(target.device)},
        {"compute_capability", target.computeCapability},
        {"cpu_features", target.cpuFeatures}}},
      {"program", {{"bytes", program.bytes}, {"checksum", program.checksum}}},
      {"kernels", {{"bytes", kernels.bytes}, {"checksum", kernels.checksum}}},
      {"arena_bytes", arenaBytes},
      {"checks_indices", checksIndices},
      {"inputs", printSlots(inputs)},
      {"weights", printSlots(weights)},
      {"outputs", printSlots(outputs)}};
  if (hostArenaBytes > 0)
    root["host_arena_bytes"] = hostArenaBytes;
  if (stagingBytes > 0)
    root["staging_bytes"] = stagingBytes;
  if (!faults.empty())
    root["faults"] = faults;
  for (const auto &[input, least, most] : values)
    root["values"].push_back(
        {{"input", input}, {"least", least}, {"most", most}});
  return toLines(root);
}

} // namespace autochunk::rt
