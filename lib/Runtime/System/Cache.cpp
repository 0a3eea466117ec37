//===- Cache.cpp - The disk cache, and its bound --------------------------===//

#include "Cache.h"

#include "Host.h"
#include "Runtime/Model/Manifest.h"
#include "autochunk/Support/Sizes.h"

#include <fcntl.h>
#include <fstream>
#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

namespace autochunk::rt {

namespace fs = std::filesystem;

static Path getHome() {
  if (Path home = getSetting("HOME"); !home.empty())
    return home;
  passwd user = {}, *found = nullptr;
  char strings[4096];
  getpwuid_r(geteuid(), &user, strings, sizeof strings, &found);
  return found ? found->pw_dir : "";
}

static Path chooseFolder() {
  if (Path folder = getSetting("AUTOCHUNK_CACHE_DIR"); !folder.empty())
    return folder;
  if (Path folder = getSetting("XDG_CACHE_HOME"); !folder.empty())
    return folder / "autochunk";
  Path home = getHome();
  return home.empty() ? home : home / ".cache" / "autochunk";
}

Path getCacheFolder() {
  std::error_code ignored;
  Path folder = fs::absolute(chooseFolder(), ignored);
  if (fs::create_directories(folder, ignored))
    fs::permissions(folder, fs::perms::owner_all, ignored);
  return folder;
}

int64_t getCacheBound() {
  std::string_view text = getSetting("AUTOCHUNK_CACHE_SIZE");
  if (text.empty())
    return int64_t{5} << 30;
  std::optional<Quantity> size = Quantity::parse(text);
  if (!size || size->getUnitBytes() == 0)
    throw Error(AUTOCHUNK_INVALID_ARGUMENT,
                "AUTOCHUNK_CACHE_SIZE must be a size such as 512MiB or 20GB, "
                "not '",
                text, "'");
  return static_cast<int64_t>(
      std::min(size->number * size->getUnitBytes(), 0x1p62));
}

void markUsed(const Path &entry) {
  utimensat(AT_FDCWD, entry.c_str(), /*times=*/nullptr, 0);
}

static bool startsWithHash(const Path &path) {
  std::string name = path.filename();
  return std::min(name.find_first_not_of("0123456789abcdef"), name.size()) >=
         16;
}

int64_t getBytesOnDisk(const Path &path) {
  struct stat status = {};
  if (lstat(path.c_str(), &status) != 0)
    return 0;
  int64_t bytes = std::max<int64_t>(status.st_size, status.st_blocks * 512);
  if (S_ISDIR(status.st_mode))
    for (const Path &child : listFolder(path))
      bytes += getBytesOnDisk(child);
  return bytes;
}

namespace {
struct Entry {
  fs::file_time_type used;
  Path path;
  int64_t bytes;
};
} // namespace

static std::vector<Entry> findEntries(const Path &cache) {
  std::vector<Entry> entries;
  auto collect = [&](const Path &folder, auto isEntry) {
    TemporaryFolder::removeAbandoned(folder);
    std::error_code ignored;
    for (const Path &path : listFolder(folder))
      if (isEntry(path))
        entries.push_back(
            {fs::last_write_time(path, ignored), path, getBytesOnDisk(path)});
  };
  TemporaryFolder::removeAbandoned(cache / "drafts");
  collect(cache / "kernels", startsWithHash);
  collect(cache / "engines",
          [](const Path &path) { return path.extension() == ".tsv"; });
  for (const Path &folder : listFolder(cache))
    if (startsWithHash(folder))
      collect(folder, [](const Path &path) {
        return path.filename() == "plan" ||
               path.filename().native().starts_with("plan-");
      });
  return entries;
}

/// A model's folder of plans has a lock, held while one is sought or built.
static void removeIfOnlyALockIsLeft(const Path &folder) {
  Path path = folder / "lock";
  if (listFolder(folder) != std::vector{path})
    return;
  std::error_code ignored;
  if (FileLock lock(path); lock.tryToTake())
    fs::remove(path, ignored);
  fs::remove(folder, ignored);
}

/// Returns the bytes that are left.
static int64_t trim(const Path &cache, int64_t bound) {
  std::vector<Entry> entries = findEntries(cache);
  std::ranges::sort(entries, std::greater(), &Entry::used);
  int64_t total = 0;
  for (const Entry &entry : entries)
    total += entry.bytes;
  std::error_code ignored;
  for (int64_t goal = total > bound ? bound - bound / 10 : bound; total > goal;
       entries.pop_back()) {
    if (entries.size() == 1 && total <= bound)
      break;
    fs::remove_all(entries.back().path, ignored);
    total -= entries.back().bytes;
  }
  for (const Path &folder : listFolder(cache))
    if (startsWithHash(folder))
      removeIfOnlyALockIsLeft(folder);
  return total;
}

void noteAdded(int64_t bytes) {
  Path cache = getCacheFolder();
  if (cache.empty())
    return;
  int64_t bound = getCacheBound(), total = 0;
  Path usage = cache / "usage";
  FileLock lock(usage);
  lock.take();
  // The total is too high after entries have vanished, which costs one listing.
  if (std::ifstream(usage) >> total && total >= 0 && total <= bound - bytes)
    total += bytes;
  else
    total = trim(cache, bound);
  std::ofstream(usage) << total << '\n';
}

/// Follows a kernel in its file, which a crash may have left half written.
static std::string getSeal(std::string_view contents) {
  std::string checksum = Fingerprint::of(contents).checksum;
  checksum.resize(16, ' ');
  return checksum;
}

std::optional<std::string> findKernel(std::string_view name) {
  Path cache = getCacheFolder();
  if (cache.empty())
    return std::nullopt;
  Path path = cache / "kernels" / name;
  std::ostringstream file;
  file << std::ifstream(path, std::ios::binary).rdbuf();
  std::string contents = std::move(file).str();
  size_t size = contents.size() - std::min(contents.size(), getSeal("").size());
  if (contents.substr(size) != getSeal({contents.data(), size}))
    return std::nullopt;
  markUsed(path);
  contents.resize(size);
  return contents;
}

void addKernel(std::string_view name, std::string_view contents) {
  Path cache = getCacheFolder();
  if (cache.empty())
    return;
  Path path = cache / "kernels" / name;
  std::error_code ignored;
  fs::create_directory(path.parent_path(), ignored);
  try {
    // A new draft lists its neighbours, of which it must have few.
    auto draft = TemporaryFolder::beside(cache / "drafts" / name);
    std::ofstream(draft.getPath() / name, std::ios::binary)
        << contents << getSeal(contents);
    fs::rename(draft.getPath() / name, path);
  } catch (const std::runtime_error &) {
    return;
  }
  noteAdded(getBytesOnDisk(path));
}

} // namespace autochunk::rt
