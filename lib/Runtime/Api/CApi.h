//===- CApi.h - How a C function turns exceptions into statuses -----------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_API_CAPI_H
#define AUTOCHUNK_LIB_RUNTIME_API_CAPI_H

#include "Runtime/System/Files.h"

namespace autochunk::rt {

/// Keeps `message` for autochunk_last_error, and leaves `cause` in errno.
autochunk_status fail(autochunk_status status, const char *message,
                      int cause = 0);

template <typename Body>
autochunk_status guard(Body &&body) noexcept {
  try {
    body();
    return AUTOCHUNK_OK;
  } catch (const FileError &error) {
    return fail(error.getStatus(), error.what(), error.getCause());
  } catch (const Error &error) {
    return fail(error.getStatus(), error.what());
  } catch (const std::bad_alloc &) {
    return fail(AUTOCHUNK_OUT_OF_MEMORY, "the host is out of memory");
  } catch (const std::filesystem::filesystem_error &error) {
    return fail(AUTOCHUNK_IO_ERROR, error.what(), error.code().value());
  } catch (const std::exception &error) {
    return fail(AUTOCHUNK_INTERNAL_ERROR, error.what());
  }
}

} // namespace autochunk::rt

#endif // AUTOCHUNK_LIB_RUNTIME_API_CAPI_H
