//===- Types.h - The devices, and what is known of each element type ------===//

#ifndef AUTOCHUNK_RUNTIME_TYPES_H
#define AUTOCHUNK_RUNTIME_TYPES_H

#include <cstdint>

namespace autochunk::rt {

enum class Device : int32_t { Cpu, Cuda };

enum class DType : int32_t {
#define AUTOCHUNK_ELEMENT_TYPE(Id, ...) Id,
#include "autochunk/Runtime/ElementTypes.def"
};

enum class Kind : uint8_t { Float, Bool, Signed, Unsigned };

/// The languages and formats that each have their own names for the types.
enum class Spelling : uint8_t {
  Enumerator,
  Safetensors,
  Cpp,
  Manifest,
  Mlir,
  Torch,
  Npy
};

struct ElementType {
  DType type;
  Kind kind;
  /// By Spelling.
  const char *names[7];
};

/// By DType.
inline constexpr ElementType kElementTypes[] = {
#define AUTOCHUNK_ELEMENT_TYPE(Id, ID, KIND, bytes, Class, Cpp, ours, mlir,    \
                               torch, npy)                                     \
  {DType::Id, Kind::KIND, {#Id, #ID, #Cpp, #ours, #mlir, #torch, #npy}},
#include "autochunk/Runtime/ElementTypes.def"
};

/// Device code may call this, so it has a table of its own.
constexpr int64_t byteWidth(DType type) {
  constexpr int64_t kWidths[] = {
#define AUTOCHUNK_ELEMENT_TYPE(Id, ID, KIND, bytes, ...) bytes,
#include "autochunk/Runtime/ElementTypes.def"
  };
  return kWidths[static_cast<int>(type)];
}

constexpr Kind getKind(DType type) {
  return kElementTypes[static_cast<int>(type)].kind;
}
constexpr bool isFloat(DType type) { return getKind(type) == Kind::Float; }

constexpr const char *spell(DType type,
                            Spelling spelling = Spelling::Manifest) {
  return kElementTypes[static_cast<int>(type)]
      .names[static_cast<int>(spelling)];
}

} // namespace autochunk::rt

#endif // AUTOCHUNK_RUNTIME_TYPES_H
