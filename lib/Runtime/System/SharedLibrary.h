//===- SharedLibrary.h - Native code, loaded from memory ------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_SYSTEM_SHAREDLIBRARY_H
#define AUTOCHUNK_LIB_RUNTIME_SYSTEM_SHAREDLIBRARY_H

#include <string>
#include <string_view>

namespace autochunk::rt {

/// It holds no file open. Failures throw rt::Error.
class SharedLibrary {
public:
  explicit SharedLibrary(std::string_view bytes);
  SharedLibrary(const SharedLibrary &) = delete;
  ~SharedLibrary();

  void *find(const std::string &symbol) const;

private:
  void *handle;
};

} // namespace autochunk::rt

#endif // AUTOCHUNK_LIB_RUNTIME_SYSTEM_SHAREDLIBRARY_H
