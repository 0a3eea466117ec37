//===- Pins.h - Host memory that a GPU can copy by itself -----------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CUDA_PINS_H
#define AUTOCHUNK_LIB_RUNTIME_CUDA_PINS_H

#include "Runtime/Backend/Backend.h"

#include <optional>

namespace autochunk::rt::cuda {

/// One range that the driver has allocated or registered, for us or for anyone
/// else. A copy must lie within one.
struct Mapping {
  const char *begin, *end;
};

/// Nothing if the byte is pageable.
std::optional<Mapping> findMapping(const char *address);

/// Whether mappings cover all these bytes.
bool isPinned(const char *begin, int64_t bytes);

/// Registers the parts of the range that are pageable, and shares those that
/// other pins have registered. Throws AUTOCHUNK_UNAVAILABLE if that is refused.
Pin pin(const char *begin, int64_t bytes);

} // namespace autochunk::rt::cuda

#endif // AUTOCHUNK_LIB_RUNTIME_CUDA_PINS_H
