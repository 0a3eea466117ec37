//===- PythonApi.cpp - What the Python package shares with the tools ------===//
//
// These functions are for python/autochunk/_native, which ships with this
// library, and are no part of the C API. A string that one gives is valid
// until this thread gets another.
//
//===----------------------------------------------------------------------===//

#include "CApi.h"
#include "Runtime/Backend/Libraries.h"
#include "Runtime/Model/ModelFolder.h"
#include "Runtime/System/Cache.h"
#include "Runtime/System/Host.h"
#include "autochunk/Runtime/Types.h"
#include "autochunk/Support/Sizes.h"

using namespace autochunk::rt;

static const char *lend(std::string text) {
  static thread_local std::string lent;
  return (lent = std::move(text)).c_str();
}

// NOLINTBEGIN(readability-identifier-naming,misc-use-internal-linkage)
extern "C" {

autochunk_status autochunk_python_free_host_bytes(int64_t *bytes) {
  return guard([&] { *bytes = getHostFreeBytes(); });
}

autochunk_status autochunk_python_describe_device(autochunk_target target,
                                                  int index,
                                                  const char **text) {
  return guard([&] {
    DeviceInfo info = getBackend(static_cast<Device>(target), index).getInfo();
    *text = lend(info.name + ", with " + info.libraries);
  });
}

autochunk_status autochunk_python_automatic_limit(int64_t freeBytes,
                                                  int64_t *limit) {
  return guard([&] { *limit = autochunk::getAutomaticLimit(freeBytes); });
}

/// Gives 0 for a limit that is no size, such as `40%`.
autochunk_status autochunk_python_size_bytes(const char *limit, double *bytes) {
  return guard([&] {
    auto size = autochunk::Quantity::parse(limit);
    *bytes = size ? size->number * size->getUnitBytes() : 0;
  });
}

/// Also refuses a bad bound, before any work is done.
autochunk_status autochunk_python_cache_folder(const char **path) {
  return guard([&] {
    getCacheBound();
    *path = lend(getCacheFolder());
  });
}

autochunk_status autochunk_python_mark_used(const char *entry) {
  return guard([&] { markUsed(entry); });
}

autochunk_status autochunk_python_note_added(const char *entry) {
  return guard([&] { noteAdded(getBytesOnDisk(entry)); });
}

/// Gives a line for each type, in order, with its names in PyTorch and in MLIR.
autochunk_status autochunk_python_element_types(const char **names) {
  return guard([&] {
    std::ostringstream lines;
    for (const ElementType &element : kElementTypes)
      lines << spell(element.type, Spelling::Torch) << ' '
            << spell(element.type, Spelling::Mlir) << '\n';
    *names = lend(lines.str());
  });
}

/// Gives one name to a line.
autochunk_status autochunk_python_program_files(const char **names) {
  return guard([&] {
    std::string lines;
    for (std::string_view name : getProgramFiles())
      lines.append(name).append("\n");
    *names = lend(lines);
  });
}

/// Without a `parent`, it lies in the system's temporary folder.
autochunk_status autochunk_python_draft_in(const char *parent,
                                           TemporaryFolder **draft,
                                           const char **path) {
  return guard([&] {
    *draft = parent ? new TemporaryFolder(parent) : new TemporaryFolder;
    *path = lend((*draft)->getPath());
  });
}

autochunk_status autochunk_python_draft_of_model(const char *folder,
                                                 TemporaryFolder **draft,
                                                 const char **path) {
  return guard([&] {
    checkReplaceable(folder);
    *draft = new auto(TemporaryFolder::beside(folder));
    *path = lend((*draft)->getPath());
  });
}

autochunk_status autochunk_python_draft_publish(TemporaryFolder *draft,
                                                const char *folder) {
  return guard([&] { publishModel(*draft, folder); });
}

autochunk_status autochunk_python_draft_close(TemporaryFolder *draft) {
  return guard([&] { delete draft; });
}

} // extern "C"
// NOLINTEND(readability-identifier-naming,misc-use-internal-linkage)
