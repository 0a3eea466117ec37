//===- Files.h - Files whose every failure is reported --------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_FILES_H
#define AUTOCHUNK_LIB_RUNTIME_FILES_H

#include "Error.h"

#include <filesystem>
#include <memory>
#include <span>
#include <string_view>
#include <utility>

namespace autochunk::rt {

using Path = std::filesystem::path;

/// Throws AUTOCHUNK_IO_ERROR for `errno`, as "cannot <verb> <path>: <reason>".
[[noreturn]] void throwSystemError(std::string_view verb, const Path &path);

/// Calls `parse`, and names `path` in any error that it throws.
template <typename Parse>
auto blame(const Path &path, Parse &&parse) {
  try {
    return parse();
  } catch (const Error &error) {
    throw Error(error.getStatus(), path.string(), ": ", error.what());
  }
}

/// An open file or folder.
class Descriptor {
public:
  /// Throws if open(2) fails.
  Descriptor(const Path &path, int flags);
  Descriptor(const Descriptor &) = delete;
  ~Descriptor();

  int get() const { return number; }

private:
  int number;
};

/// The contents of a regular file.
class MappedFile {
public:
  explicit MappedFile(const Path &path);

  /// Stays valid if this object is moved.
  std::string_view getBytes() const {
    return {data.get(), data.get_deleter().size};
  }

private:
  struct Unmap {
    void operator()(char *address) const;
    size_t size;
  };
  std::unique_ptr<char, Unmap> data;
};

/// Writes `pieces` one after another. The file appears whole or not at all.
void writeFile(const Path &path, std::span<const std::string_view> pieces);
void writeFile(const Path &path, std::string_view contents);

/// A new folder, removed with its contents unless it has been renamed.
class TemporaryFolder {
public:
  /// Its path is `prefix` and a random suffix.
  explicit TemporaryFolder(
      const Path &prefix = std::filesystem::temp_directory_path() /
                           "autochunk-");
  TemporaryFolder(const TemporaryFolder &) = delete;
  ~TemporaryFolder();

  const Path &getPath() const { return path; }

private:
  Path path;
};

/// The folder that holds `bin`, `lib` and `include`, wherever it has moved.
Path getInstallPrefix();

} // namespace autochunk::rt

#endif // AUTOCHUNK_LIB_RUNTIME_FILES_H
