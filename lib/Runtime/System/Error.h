//===- Error.h - How the runtime fails ------------------------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_SYSTEM_ERROR_H
#define AUTOCHUNK_LIB_RUNTIME_SYSTEM_ERROR_H

#include "autochunk/Runtime/autochunk.h"

#include <sstream>
#include <stdexcept>

namespace autochunk::rt {

/// Thrown by the core and by backends. The C API returns its status.
class AUTOCHUNK_API Error : public std::runtime_error {
public:
  /// The message is `parts`, printed one after another.
  template <typename... Parts>
  explicit Error(autochunk_status status, const Parts &...parts)
      : std::runtime_error(join(parts...)), status(status) {}

  autochunk_status getStatus() const { return status; }

private:
  template <typename... Parts>
  static std::string join(const Parts &...parts) {
    std::ostringstream text;
    (text << ... << parts);
    return text.str();
  }

  autochunk_status status;
};

} // namespace autochunk::rt

#endif // AUTOCHUNK_LIB_RUNTIME_SYSTEM_ERROR_H
