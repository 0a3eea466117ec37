//===- Files.cpp - Files whose every failure is reported ------------------===//

#include "Files.h"

#include <climits>
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <random>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

namespace autochunk::rt {

void throwSystemError(std::string_view verb, const Path &path) {
  std::string reason = std::generic_category().message(errno);
  throw Error(AUTOCHUNK_IO_ERROR, "cannot ", verb, ' ', path.string(), ": ",
              reason);
}

Descriptor::Descriptor(const Path &path, int flags)
    : number(open(path.c_str(), flags | O_CLOEXEC, 0666)) {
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

static Path withRandomSuffix(Path path) {
  std::random_device random;
  return path +=
         std::to_string(std::uniform_int_distribution<uint64_t>()(random));
}

static bool writeAll(int file, std::string_view bytes) {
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
  // Renaming would replace a link, a pipe or a device, and not write to it.
  bool inPlace = std::filesystem::is_other(path);
  Path target = inPlace ? path : std::filesystem::weakly_canonical(path);
  Path draft =
      inPlace ? target : withRandomSuffix(target.parent_path() / ".autochunk-");
  int file = open(draft.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
  if (file < 0)
    throwSystemError("write", path);
  bool succeeded = true;
  for (std::string_view piece : pieces)
    succeeded = succeeded && writeAll(file, piece);
  succeeded = close(file) == 0 && succeeded;
  if (succeeded && (inPlace || rename(draft.c_str(), target.c_str()) == 0))
    return;
  int cause = errno;
  if (!inPlace)
    unlink(draft.c_str());
  errno = cause;
  throwSystemError("write", path);
}

void writeFile(const Path &path, std::string_view contents) {
  writeFile(path, std::span(&contents, 1));
}

TemporaryFolder::TemporaryFolder(const Path &prefix)
    : path(withRandomSuffix(prefix)) {
  if (mkdir(path.c_str(), 0777) != 0)
    throwSystemError("create a folder in", path.parent_path());
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path, ignored);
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
