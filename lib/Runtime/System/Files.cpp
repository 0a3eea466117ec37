//===- Files.cpp - Files whose every failure is reported ------------------===//

#include "Files.h"

#include <algorithm>
#include <climits>
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <random>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

namespace autochunk::rt {

namespace fs = std::filesystem;

void throwSystemError(std::string_view verb, const Path &path) {
  int cause = errno;
  throw FileError(cause, AUTOCHUNK_IO_ERROR, "cannot ", verb, ' ',
                  path.string(), ": ", std::generic_category().message(cause));
}

Descriptor::Descriptor(const Path &path, int flags)
    : Descriptor(open(path.c_str(), flags | O_CLOEXEC, 0666), path) {}

Descriptor::Descriptor(int number, const Path &path) : number(number) {
  if (number < 0)
    throwSystemError("open", path);
}

Descriptor::~Descriptor() { close(number); }

MappedFile::MappedFile(const Path &path) : data(nullptr, Unmap{0}) {
  Descriptor file(path, O_RDONLY | O_NONBLOCK);
  struct stat status = {};
  if (fstat(file.get(), &status) != 0)
    throwSystemError("read", path);
  if (!S_ISREG(status.st_mode))
    throw Error(AUTOCHUNK_IO_ERROR, path.string(), " is not a regular file");
  auto size = static_cast<size_t>(status.st_size);
  if (size == 0)
    return;
  void *address = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (address == MAP_FAILED)
    throwSystemError("read", path);
  data = {static_cast<char *>(address), Unmap{size}};
}

void MappedFile::Unmap::operator()(char *address) const {
  munmap(address, size);
}

bool writeAll(int file, std::string_view bytes) {
  while (!bytes.empty()) {
    ssize_t written = write(file, bytes.data(), bytes.size());
    if (written >= 0)
      bytes.remove_prefix(written);
    else if (errno != EINTR)
      return false;
  }
  return true;
}

void writeFile(const Path &path, std::span<const std::string_view> pieces) {
  auto writeTo = [&](const Path &target) {
    int file = open(target.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    if (file < 0)
      throwSystemError("write", path);
    bool succeeded = std::ranges::all_of(
        pieces, [&](std::string_view piece) { return writeAll(file, piece); });
    if (close(file) != 0 || !succeeded)
      throwSystemError("write", path);
  };
  // Renaming would replace a link, a pipe or a device, and not write to it.
  if (fs::is_other(path))
    return writeTo(path);
  Path target = fs::weakly_canonical(fs::absolute(path));
  std::optional<TemporaryFolder> folder;
  try {
    folder.emplace(target.parent_path());
  } catch (const FileError &error) {
    errno = error.getCause();
    throwSystemError("write", path);
  }
  Path draft = folder->getPath() / target.filename();
  writeTo(draft);
  if (rename(draft.c_str(), target.c_str()) != 0)
    throwSystemError("write", path);
}

void writeFile(const Path &path, std::string_view contents) {
  writeFile(path, std::span(&contents, 1));
}

std::vector<Path> listFolder(const Path &folder) {
  std::vector<Path> paths;
  std::error_code failure;
  for (fs::directory_iterator next(folder, failure), end;
       !failure && next != end; next.increment(failure))
    paths.push_back(next->path());
  return paths;
}

FileLock::FileLock(const Path &path)
    : number(open(path.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC,
                  0666)) {}

FileLock::~FileLock() {
  if (!isOpen())
    return;
  // Closing would leave it to any process that was forked meanwhile.
  flock(number, LOCK_UN);
  close(number);
}

bool FileLock::tryToTake() const {
  return flock(number, LOCK_EX | LOCK_NB) == 0;
}

void FileLock::take() const {
  while (flock(number, LOCK_EX) != 0 && errno == EINTR)
    continue;
}

bool FileLock::isLinked() const {
  struct stat status = {};
  return fstat(number, &status) == 0 && status.st_nlink > 0;
}

//===----------------------------------------------------------------------===//
// Temporary folders
//===----------------------------------------------------------------------===//

constexpr std::string_view kDraftPrefix = ".autochunk-draft-";
constexpr std::string_view kLock = "lock", kDisplaced = "displaced";

/// Removes a temporary folder. What it displaced, and nothing then replaced,
/// goes back first.
static void dismantle(const Path &root, std::optional<FileLock> &lock) {
  std::error_code ignored;
  for (const Path &old : listFolder(root / kDisplaced))
    fs::rename(old, root.parent_path() / old.filename(), ignored);
  fs::remove_all(root, ignored);
  // NFS keeps a file that is open, and with it the folder.
  lock.reset();
  fs::remove_all(root, ignored);
}

void TemporaryFolder::removeAbandoned(const Path &parent) {
  for (const Path &root : listFolder(parent)) {
    struct stat status = {};
    if (!root.filename().native().starts_with(kDraftPrefix) ||
        lstat(root.c_str(), &status) != 0 || !S_ISDIR(status.st_mode) ||
        status.st_uid != geteuid())
      continue;
    // Its maker may be about to lock it, and must then find it gone.
    Path doomed = root.native() + "-abandoned";
    if (std::optional<FileLock> lock(root / kLock);
        lock->tryToTake() && rename(root.c_str(), doomed.c_str()) == 0)
      dismantle(doomed, lock);
  }
}

TemporaryFolder::TemporaryFolder(const Path &parent) {
  removeAbandoned(parent);
  std::random_device random;
  // Until it is locked, another process may take it for abandoned.
  do {
    root = fs::absolute(parent) / kDraftPrefix;
    root += std::to_string(std::uniform_int_distribution<uint64_t>()(random));
    if (mkdir(root.c_str(), 0700) != 0)
      throwSystemError("create a folder in", parent);
    lock.emplace(root / kLock);
    if (!lock->isOpen() && errno != ENOENT)
      break;
  } while (!lock->isOpen() || (!lock->tryToTake() && errno == EWOULDBLOCK) ||
           !lock->isLinked());

  path = root / "files";
  if (mkdir(path.c_str(), 0777) != 0) {
    int cause = errno;
    dismantle(root, lock);
    errno = cause;
    throwSystemError("create a folder in", parent);
  }
}

TemporaryFolder::~TemporaryFolder() { dismantle(root, lock); }

/// Follows links, and drops a trailing slash.
static Path resolve(const Path &folder) {
  Path path = fs::weakly_canonical(fs::absolute(folder));
  return path.has_filename() ? path : path.parent_path();
}

TemporaryFolder TemporaryFolder::beside(const Path &destination) {
  Path parent = resolve(destination).parent_path();
  fs::create_directories(parent);
  return TemporaryFolder(parent);
}

static void flush(const Path &path) {
  for (const Path &child : listFolder(path))
    flush(child);
  if (fsync(Descriptor(path, O_RDONLY).get()) != 0 && errno != EINVAL)
    throwSystemError("write", path);
}

void TemporaryFolder::moveTo(const Path &destination) const {
  Path target = resolve(destination);
  std::error_code ignored;
  if (fs::file_status old = fs::status(target, ignored); fs::exists(old))
    fs::permissions(path, old.permissions() | fs::perms::owner_all, ignored);

  while (rename(path.c_str(), target.c_str()) != 0) {
    if (errno != ENOTEMPTY && errno != EEXIST)
      throwSystemError("write", destination);
    flush(path);
    if (renameat2(AT_FDCWD, path.c_str(), AT_FDCWD, target.c_str(),
                  RENAME_EXCHANGE) == 0)
      return;
    if (errno != EINVAL && errno != ENOSYS && errno != ENOENT)
      throwSystemError("replace", destination);

    // Some file systems, NFS among them, cannot exchange.
    Path old = root / kDisplaced / target.filename();
    fs::remove_all(old);
    fs::create_directory(old.parent_path());
    if (rename(target.c_str(), old.c_str()) != 0 && errno != ENOENT)
      throwSystemError("replace", destination);
  }
  // It has been replaced, so it must not go back, even in part.
  fs::rename(root / kDisplaced, root / "replaced", ignored);
}

Path getInstallPrefix() {
  // This code is linked into lib/libautochunk.so and into the tools in bin.
  static const char kAnchor = 0;
  Dl_info symbol;
  link_map *object = nullptr;
  char folder[PATH_MAX];
  if (dladdr1(&kAnchor, &symbol, reinterpret_cast<void **>(&object),
              RTLD_DL_LINKMAP) != 0 &&
      object->l_name[0] != '\0' && dlinfo(object, RTLD_DI_ORIGIN, folder) == 0)
    return std::filesystem::canonical(folder).parent_path();
  return std::filesystem::canonical("/proc/self/exe")
      .parent_path()
      .parent_path();
}

} // namespace autochunk::rt
