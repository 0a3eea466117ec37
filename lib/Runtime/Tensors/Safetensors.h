//===- Safetensors.h - Weights by name ------------------------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_TENSORS_SAFETENSORS_H
#define AUTOCHUNK_LIB_RUNTIME_TENSORS_SAFETENSORS_H

#include "Runtime/System/Files.h"
#include "Tensor.h"

#include <map>
#include <set>

namespace autochunk::rt {

using NamedTensors = std::map<std::string, TensorView>;

/// Views the tensors in the bytes of a safetensors file. Those of a type that
/// no model can use, such as F8_E4M3, are left out.
NamedTensors parseSafetensors(std::string_view bytes);

void writeSafetensors(const Path &path, const NamedTensors &tensors);

/// The files that a `*.safetensors.index.json` names, relative to its folder.
std::set<Path> parseShardIndex(std::string_view text);

/// A safetensors file, or all the shards that a JSON index names.
class WeightFiles {
public:
  explicit WeightFiles(const Path &path);

  /// Throws unless there is a tensor of that name and type.
  TensorView get(const std::string &name, const TensorType &type) const;

private:
  void addFile(const Path &file);

  Path path;
  std::vector<MappedFile> files;
  NamedTensors tensors;
};

} // namespace autochunk::rt

#endif // AUTOCHUNK_LIB_RUNTIME_TENSORS_SAFETENSORS_H
