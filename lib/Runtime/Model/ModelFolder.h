//===- ModelFolder.h - Putting a compiled model's folder in its place -----===//

#ifndef AUTOCHUNK_LIB_RUNTIME_MODEL_MODELFOLDER_H
#define AUTOCHUNK_LIB_RUNTIME_MODEL_MODELFOLDER_H

#include "Runtime/System/Files.h"

namespace autochunk::rt {

/// The names of all the files that may belong to one program. A model has its
/// weights too, and one saved from Python may have more programs.
std::span<const std::string_view> getProgramFiles();

/// Throws unless `folder` is absent, empty, or a compiled model to which
/// nothing was added.
void checkReplaceable(const Path &folder);

/// Moves the model in `draft`, which lies beside `folder`, to `folder`, if that
/// is replaceable. A reader, or another writer, sees one model or the other.
void publishModel(const TemporaryFolder &draft, const Path &folder);

} // namespace autochunk::rt

#endif // AUTOCHUNK_LIB_RUNTIME_MODEL_MODELFOLDER_H
