//===- Refusal.h - How the importer gives up on a node --------------------===//
//
// Nearly every step of a converter can meet a malformed model. So that
// converters read as the formulas they are, such a step throws. The importer
// catches at each node and goes on; no exception leaves this library.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_IMPORT_REFUSAL_H
#define AUTOCHUNK_IMPORT_REFUSAL_H

#include "llvm/ADT/ArrayRef.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/JSON.h"

#include <stdexcept>
#include <string>
#include <vector>

namespace autochunk::importer {

struct Refusal : std::runtime_error {
  enum class Cause : uint8_t {
    Invalid,
    Unsupported,
    /// Unsupported, unless the caller fixes the shape of an input, or the
    /// values of `inputs`.
    Dynamic,
  };

  explicit Refusal(const std::string &reason, Cause cause = Cause::Invalid,
                   std::vector<std::string> inputs = {})
      : runtime_error(cause == Cause::Invalid ? reason
                                              : "unsupported " + reason),
        cause(cause), inputs(std::move(inputs)) {}

  Cause cause;
  std::vector<std::string> inputs;
};

/// Ends the import at once, where a Refusal would end only a node.
struct TooLarge : std::length_error {
  using length_error::length_error;
};

/// A refusal, and all the things of one kind that it is true of.
struct Complaint {
  std::string toText() const;
  llvm::json::Value toJSON() const;

  Refusal refusal;
  /// An operator, or a word such as "input". It is empty for the whole model.
  std::string kind = {};
  std::vector<std::string> names = {};
};

/// The model is wrong.
template <typename... Arguments>
[[noreturn]] void refuse(const char *format, const Arguments &...arguments) {
  throw Refusal(llvm::formatv(format, arguments...).str());
}

template <typename... Arguments>
void require(bool condition, const char *format,
             const Arguments &...arguments) {
  if (!condition)
    refuse(format, arguments...);
}

/// The model may be right, but we lack a feature.
template <typename... Arguments>
[[noreturn]] void unsupported(const char *format,
                              const Arguments &...arguments) {
  throw Refusal(llvm::formatv(format, arguments...).str(),
                Refusal::Cause::Unsupported);
}

/// Replaces any malformed sequences in a name from the model.
std::string toUtf8(llvm::StringRef name);
/// A name from the model as a JSON string, fit for one line of a message.
std::string quote(llvm::StringRef name);

using Ints = llvm::ArrayRef<int64_t>;

/// Gives `[2, 3]`.
std::string describe(Ints values);

/// Larger sizes are refused, so that arithmetic on them cannot overflow.
constexpr int64_t kMaxSize = int64_t{1} << 48;

/// The product of sizes, none of which may be negative.
int64_t countElements(Ints shape);
int64_t addSizes(Ints sizes);

} // namespace autochunk::importer

#endif // AUTOCHUNK_IMPORT_REFUSAL_H
