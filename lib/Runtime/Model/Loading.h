//===- Loading.h - From a model's files to its program --------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_MODEL_LOADING_H
#define AUTOCHUNK_LIB_RUNTIME_MODEL_LOADING_H

#include "Manifest.h"
#include "Runtime/Backend/Backend.h"
#include "Runtime/System/Files.h"

namespace autochunk::rt {

/// The program needs the folder no longer.
Program loadProgram(const Path &folder, const Manifest &manifest,
                    Backend &backend);

/// A copy of a file's bytes. Refuses one without the `expected` fingerprint.
std::string readChecked(const Path &path, const Fingerprint &expected);

/// Loads the program.so of a model of format version 1.
Program loadVersion1(const Path &folder, const Manifest &manifest);

} // namespace autochunk::rt

#endif // AUTOCHUNK_LIB_RUNTIME_MODEL_LOADING_H
