//===- Limit.h - The forms of a memory limit ------------------------------===//

#ifndef AUTOCHUNK_PLANNING_LIMIT_H
#define AUTOCHUNK_PLANNING_LIMIT_H

#include "llvm/ADT/StringRef.h"
#include "llvm/Support/Error.h"

#include <string>

namespace autochunk {

struct Limit {
  enum class Kind : uint8_t { None, Bytes, Share, Min, Auto };

  Kind kind = Kind::None;
  int64_t bytes = 0;
  /// The fraction of the unchunked peak.
  double share = 0;
  /// Whether the bytes were given with no unit, perhaps by mistake.
  bool isBare = false;

  /// Reads `512MiB`, `1.5GB`, `2g`, `1048576`, `40%`, `min`, `auto`, or "" for
  /// none.
  static llvm::Expected<Limit> parse(llvm::StringRef text);
  /// Reads a size, which may be `0`; `auto`; or "" for none.
  static llvm::Expected<Limit> parseForHost(llvm::StringRef text);
};

/// Such as `12 B` or `1.50 MiB`.
std::string formatBytes(int64_t bytes);

} // namespace autochunk

#endif // AUTOCHUNK_PLANNING_LIMIT_H
