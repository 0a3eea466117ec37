//===- Json.h - Reading JSON that may be damaged --------------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_SYSTEM_JSON_H
#define AUTOCHUNK_LIB_RUNTIME_SYSTEM_JSON_H

#include "Error.h"
#include "Runtime/Tensors/Tensor.h"

#include <nlohmann/json.hpp>

namespace autochunk::rt {

using Json = nlohmann::json;

/// Parses `text` and hands it to `read`. Bad syntax, a missing key and a value
/// of the wrong type all throw AUTOCHUNK_INVALID_FILE.
template <typename Read>
auto readJson(std::string_view text, Read &&read) {
  try {
    return read(Json::parse(text));
  } catch (const Json::exception &error) {
    // The message begins with "[json.exception.kind.number] ".
    std::string_view message = error.what();
    throw Error(AUTOCHUNK_INVALID_FILE,
                "malformed JSON: ", message.substr(message.find(' ') + 1, 200));
  }
}

/// Unlike Json::get, it neither truncates nor wraps.
inline int64_t toSize(const Json &value) {
  if (!value.is_number_unsigned() || value.get<uint64_t>() > INT64_MAX)
    throw Error(AUTOCHUNK_INVALID_FILE,
                "a size is not an integer from 0 to 2^63 - 1");
  return value.get<int64_t>();
}

inline Shape toSizes(const Json &values) {
  Shape sizes;
  for (const Json &value : values.get_ref<const Json::array_t &>())
    sizes.push_back(toSize(value));
  return sizes;
}

/// Names come from models, and need not be valid UTF-8.
inline std::string toText(const Json &value, int indent = -1) {
  return value.dump(indent, ' ', /*ensure_ascii=*/false,
                    Json::error_handler_t::replace);
}

} // namespace autochunk::rt

#endif // AUTOCHUNK_LIB_RUNTIME_SYSTEM_JSON_H
