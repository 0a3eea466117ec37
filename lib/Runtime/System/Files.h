//===- Files.h - Files whose every failure is reported --------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_SYSTEM_FILES_H
#define AUTOCHUNK_LIB_RUNTIME_SYSTEM_FILES_H

#include "Error.h"

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

namespace autochunk::rt {

using Path = std::filesystem::path;

/// A failure that an `errno` describes.
class FileError : public Error {
public:
  template <typename... Parts>
  FileError(int cause, autochunk_status status, const Parts &...parts)
      : Error(status, parts...), cause(cause) {}

  int getCause() const { return cause; }

private:
  int cause;
};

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
  /// Takes what a call that opened `path` returned, and throws if that failed.
  Descriptor(int number, const Path &path);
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

/// If it fails, `errno` says why.
bool writeAll(int file, std::string_view bytes);

/// Writes `pieces` one after another. The file appears whole or not at all.
void writeFile(const Path &path, std::span<const std::string_view> pieces);
void writeFile(const Path &path, std::string_view contents);

/// What is in `folder`, as far as it can be read.
std::vector<Path> listFolder(const Path &folder);

/// An exclusive lock that dies with its process.
class FileLock {
public:
  /// Creates the file if it can.
  explicit FileLock(const Path &path);
  FileLock(const FileLock &) = delete;
  ~FileLock();

  bool isOpen() const { return number >= 0; }
  /// If it fails, `errno` says why.
  bool tryToTake() const;
  /// Waits for it. Does nothing where the file system has no locks.
  void take() const;
  /// Whether the file has not been removed since it was opened.
  bool isLinked() const;

private:
  int number;
};

/// A new, hidden folder, removed with its contents. If its process is killed,
/// the next one to be made in the same place removes it.
class TemporaryFolder {
public:
  explicit TemporaryFolder(
      const Path &parent = std::filesystem::temp_directory_path());
  TemporaryFolder(const TemporaryFolder &) = delete;
  ~TemporaryFolder();

  /// One that can be moved to `destination`, whose parents it creates.
  static TemporaryFolder beside(const Path &destination);

  /// Removes those in `parent` whose processes have died.
  static void removeAbandoned(const Path &parent);

  const Path &getPath() const { return path; }

  /// Puts the folder in the place of any at `destination`, in one step where
  /// the file system can. The old one goes only once the new one is on the
  /// disk.
  void moveTo(const Path &destination) const;

private:
  /// Holds `path`, the lock, and any folder that was moved out of the way.
  Path root;
  Path path;
  std::optional<FileLock> lock;
};

/// The folder that holds `bin`, `lib` and `include`, wherever it has moved.
Path getInstallPrefix();

} // namespace autochunk::rt

#endif // AUTOCHUNK_LIB_RUNTIME_SYSTEM_FILES_H
