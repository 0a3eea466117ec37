//===- ToolFiles.h - The input and output of the tools --------------------===//

#ifndef AUTOCHUNK_LIB_TOOLSUPPORT_TOOLFILES_H
#define AUTOCHUNK_LIB_TOOLSUPPORT_TOOLFILES_H

#include "llvm/ADT/STLFunctionalExtras.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/LogicalResult.h"
#include "llvm/Support/MemoryBuffer.h"

namespace autochunk {

/// Reads a file, or standard input for "-", less any byte-order mark. An empty
/// one is an error, as is text that `graph::checkText` refuses.
llvm::Expected<std::unique_ptr<llvm::MemoryBuffer>>
readModelFile(llvm::StringRef path);

using FileTransform = llvm::function_ref<llvm::LogicalResult(
    std::unique_ptr<llvm::MemoryBuffer>, llvm::raw_ostream &)>;

/// Runs `transform` from one path to another, either of which may be "-", and
/// prints what goes wrong with them. An earlier output is replaced only once
/// the new one is whole.
llvm::LogicalResult transformFile(llvm::StringRef inputPath,
                                  llvm::StringRef outputPath,
                                  FileTransform transform);

} // namespace autochunk

#endif // AUTOCHUNK_LIB_TOOLSUPPORT_TOOLFILES_H
