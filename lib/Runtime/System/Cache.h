//===- Cache.h - The disk cache, and its bound ----------------------------===//
//
// | entry              | holds                                              |
// |--------------------|----------------------------------------------------|
// | <hash>/plan*/      | a compiled model without weights                   |
// | kernels/<hash>*    | one compiled kernel                                |
// | engines/<name>.tsv | the fastest library plans on one platform          |
// | machines/<name>    | the description of one kind of GPU and host        |
//
// A hash has 16 or more hexadecimal digits. Descriptions, and whatever else is
// in the folder, are never removed. As in ccache, the file `usage` keeps a
// running total, so that the entries are listed only when that passes the
// bound.
//
// Any entry, or the whole folder, may vanish at any moment, so a user
// reads an entry into memory and takes any failure for a miss.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_SYSTEM_CACHE_H
#define AUTOCHUNK_LIB_RUNTIME_SYSTEM_CACHE_H

#include "Files.h"

namespace autochunk::rt {

/// Creates the folder if it can, for this user alone. Empty if the user has no
/// home.
Path getCacheFolder();

/// The most bytes that the cache may hold. Throws if AUTOCHUNK_CACHE_SIZE is
/// not a size.
int64_t getCacheBound();

/// Makes `entry` the last to be removed.
void markUsed(const Path &entry);

/// Counts what was just added to the cache. If that is now over its bound, the
/// least recently used entries go, until a tenth of it is free.
void noteAdded(int64_t bytes);

/// What `path` takes on the disk, with all that is in it.
int64_t getBytesOnDisk(const Path &path);

/// What addKernel stored under `name`, which starts with a hash; nothing if
/// that is gone or damaged. Any thread or process may call these two at once.
std::optional<std::string> findKernel(std::string_view name);

/// Does nothing if the cache cannot be written.
void addKernel(std::string_view name, std::string_view contents);

} // namespace autochunk::rt

#endif // AUTOCHUNK_LIB_RUNTIME_SYSTEM_CACHE_H
