//===- Bundle.cpp - Writing a compiled model's folder ---------------------===//
//
// The files go to a hidden draft beside the destination, and one rename puts
// the draft in its place. So a reader, or a second compiler, sees the old model
// or the new one.
//
//===----------------------------------------------------------------------===//

#include "Bundle.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <fcntl.h>
#include <sys/file.h>

namespace autochunk {

namespace fs = std::filesystem;
namespace files = rt::files;

/// Follows links, and drops a trailing slash.
static rt::Path resolve(const rt::Path &folder) {
  rt::Path path = fs::weakly_canonical(fs::absolute(folder));
  return path.has_filename() ? path : path.parent_path();
}

void Bundle::checkDestination(const rt::Path &folder) {
  auto refuse = [&](const auto &...reason) {
    throw rt::Error(AUTOCHUNK_INVALID_ARGUMENT, "will not replace ",
                    folder.string(),
                    ", which is not a compiled model: ", reason...);
  };
  if (!fs::exists(folder))
    return;
  if (!fs::is_directory(folder))
    refuse("it is a file");

  constexpr std::array kOurs = {files::kManifest,
                                files::kProgram,
                                files::kWeights,
                                files::kReport,
                                files::kModule,
                                files::getSource(rt::Device::Cpu),
                                files::getSource(rt::Device::Cuda)};
  int count = 0;
  for (const fs::directory_entry &entry : fs::directory_iterator(folder)) {
    std::string name = entry.path().filename();
    if (std::ranges::count(kOurs, name) == 0 || entry.is_directory())
      refuse("it holds ", name);
    ++count;
  }
  if (count == 0)
    return;
  for (std::string_view name : {files::kManifest, files::kProgram})
    if (!fs::exists(folder / name))
      refuse("it has no ", name);
}

/// Removes the drafts of compilers that were killed. A live one locks its draft
/// as soon as it has made it.
static void removeAbandonedDrafts(const rt::Path &prefix) {
  const auto longAgo =
      fs::file_time_type::clock::now() - std::chrono::minutes(1);
  std::error_code ignored;
  for (const auto &entry :
       fs::directory_iterator(prefix.parent_path(), ignored)) {
    if (!entry.path().native().starts_with(prefix.native()) ||
        entry.last_write_time(ignored) > longAgo)
      continue;
    try {
      rt::Descriptor draft(entry.path(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW);
      if (flock(draft.get(), LOCK_EX | LOCK_NB) == 0)
        fs::remove_all(entry.path(), ignored);
    } catch (const rt::Error &) {
      continue; // Another compiler got there first.
    }
  }
}

/// Puts `draft` at `destination`. What was there ends up under the `prefix` of
/// drafts, and is removed.
static void publish(const rt::Path &draft, const rt::Path &destination,
                    const rt::Path &prefix) {
  while (std::rename(draft.c_str(), destination.c_str()) != 0) {
    if (errno != ENOTEMPTY && errno != EEXIST)
      rt::throwSystemError("write", destination);
    if (renameat2(AT_FDCWD, draft.c_str(), AT_FDCWD, destination.c_str(),
                  RENAME_EXCHANGE) == 0)
      return;
    if (errno != EINVAL && errno != ENOSYS && errno != ENOENT)
      rt::throwSystemError("replace", destination);

    // Some file systems, NFS among them, cannot exchange.
    rt::TemporaryFolder old(prefix);
    if (std::rename(destination.c_str(), old.getPath().c_str()) != 0 &&
        errno != ENOENT)
      rt::throwSystemError("replace", destination);
    if (std::rename(draft.c_str(), destination.c_str()) == 0)
      return;
    std::rename(old.getPath().c_str(), destination.c_str());
  }
}

void Bundle::write(const rt::Path &folder) {
  rt::Path destination = resolve(folder);
  fs::create_directories(destination.parent_path());
  rt::Path prefix = destination.parent_path() / ".autochunk-draft-";
  removeAbandonedDrafts(prefix);
  rt::TemporaryFolder draft(prefix);
  const rt::Path &path = draft.getPath();
  rt::Descriptor lock(path, O_RDONLY | O_DIRECTORY);
  flock(lock.get(), LOCK_EX);

  manifest.program = rt::Fingerprint::of(program);
  rt::writeFile(path / files::kManifest, manifest.print());
  rt::writeFile(path / files::kProgram, program);
  rt::writeFile(path / files::getSource(manifest.target.device), source);
  rt::writeFile(path / files::kModule, module);
  rt::writeFile(path / files::kReport, report);
  if (!weights.empty())
    rt::writeSafetensors(path / files::kWeights, weights);

  checkDestination(destination);
  publish(path, destination, prefix);
}

} // namespace autochunk
