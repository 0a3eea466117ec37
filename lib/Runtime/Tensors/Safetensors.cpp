//===- Safetensors.cpp - Weights by name ----------------------------------===//
//
// A file is the length of its header in eight little-endian bytes, the header
// in JSON, and the data that the header's offsets refer to.
//
//===----------------------------------------------------------------------===//

#include "Safetensors.h"

#include "Runtime/System/Json.h"

#include <cstring>

namespace autochunk::rt {

static constexpr uint64_t kMaxHeaderBytes = 100'000'000;

static std::optional<TensorView>
parseEntry(const std::string &name, const Json &entry, std::string_view data) {
  Shape offsets = toSizes(entry.at("data_offsets"));
  if (offsets.size() != 2 || offsets[0] > offsets[1])
    throw Error(AUTOCHUNK_INVALID_FILE, "tensor '", name, "' has bad offsets");
  if (std::cmp_greater(offsets[1], data.size()))
    throw Error(AUTOCHUNK_INVALID_FILE, "truncated: tensor '", name,
                "' ends at byte ", offsets[1], " of ", data.size());
  auto element =
      parseDType(entry.at("dtype").get<std::string>(), Spelling::Safetensors);
  if (!element)
    return std::nullopt;
  TensorType type(*element, toSizes(entry.at("shape")));
  if (type.getBytes() != offsets[1] - offsets[0])
    throw Error(AUTOCHUNK_INVALID_FILE, "tensor '", name, "' is ", type,
                " but has ", offsets[1] - offsets[0], " bytes");
  return TensorView{type, data.data() + offsets[0]};
}

NamedTensors parseSafetensors(std::string_view bytes) {
  uint64_t headerBytes = 0;
  if (bytes.size() < sizeof headerBytes)
    throw Error(AUTOCHUNK_INVALID_FILE, "too short for a safetensors file");
  std::memcpy(&headerBytes, bytes.data(), sizeof headerBytes);
  bytes.remove_prefix(sizeof headerBytes);
  if (headerBytes > std::min<uint64_t>(bytes.size(), kMaxHeaderBytes))
    throw Error(AUTOCHUNK_INVALID_FILE,
                "truncated, or not a safetensors file: its header claims ",
                headerBytes, " bytes");

  return readJson(bytes.substr(0, headerBytes), [&](const Json &header) {
    NamedTensors tensors;
    for (const auto &[name, entry] : header.get_ref<const Json::object_t &>()) {
      if (name == "__metadata__")
        continue;
      if (auto tensor = parseEntry(name, entry, bytes.substr(headerBytes)))
        tensors.emplace(name, std::move(*tensor));
    }
    return tensors;
  });
}

void writeSafetensors(const Path &path, const NamedTensors &tensors) {
  Json entries = Json::object();
  std::vector<std::string_view> pieces(2);
  size_t offset = 0;
  // Widest first, so that every tensor is aligned without gaps.
  for (int64_t width : {8, 4, 2, 1}) {
    for (const auto &[name, tensor] : tensors) {
      if (byteWidth(tensor.type.getElement()) != width)
        continue;
      size_t size = tensor.type.getBytes();
      entries[name] = {
          {"dtype", spell(tensor.type.getElement(), Spelling::Safetensors)},
          {"shape", tensor.type.getShape()},
          {"data_offsets", {offset, offset + size}}};
      pieces.emplace_back(static_cast<const char *>(tensor.data), size);
      offset += size;
    }
  }
  std::string header = toText(entries);
  header.append(-header.size() % 8, ' ');
  uint64_t headerBytes = header.size();
  pieces[0] = {reinterpret_cast<const char *>(&headerBytes),
               sizeof headerBytes};
  pieces[1] = header;
  writeFile(path, pieces);
}

std::set<Path> parseShardIndex(std::string_view text) {
  return readJson(text, [](const Json &index) {
    std::set<Path> shards;
    for (const Json &value : index.at("weight_map")) {
      Path shard = Path(value.get<std::string>()).lexically_normal();
      if (shard.empty() || shard.is_absolute() || *shard.begin() == "..")
        throw Error(AUTOCHUNK_INVALID_FILE, "the shard ", shard,
                    " lies outside the index's folder");
      shards.insert(shard);
    }
    return shards;
  });
}

WeightFiles::WeightFiles(const Path &path) : path(path) {
  if (path.extension() != ".json") {
    addFile(path);
    return;
  }
  MappedFile index(path);
  for (const Path &shard :
       blame(path, [&] { return parseShardIndex(index.getBytes()); }))
    addFile(path.parent_path() / shard);
}

void WeightFiles::addFile(const Path &file) {
  std::string_view bytes = files.emplace_back(file).getBytes();
  NamedTensors more = blame(file, [&] { return parseSafetensors(bytes); });
  tensors.merge(more);
  if (!more.empty())
    throw Error(AUTOCHUNK_INVALID_FILE, path.string(), ": tensor '",
                more.begin()->first, "' is in two shards");
}

TensorView WeightFiles::get(const std::string &name,
                            const TensorType &type) const {
  auto found = tensors.find(name);
  if (found == tensors.end())
    throw Error(AUTOCHUNK_INVALID_FILE, path.string(), ": no tensor '", name,
                "' of type ", type, ", which the model needs");
  if (found->second.type != type)
    throw Error(AUTOCHUNK_INVALID_FILE, path.string(), ": tensor '", name,
                "' is ", found->second.type, ", but the model needs ", type);
  return found->second;
}

} // namespace autochunk::rt
