//===- Source.h - Spelling names, types and literals in C++ ---------------===//

#ifndef AUTOCHUNK_TARGET_SOURCE_H
#define AUTOCHUNK_TARGET_SOURCE_H

#include "Graph/Graph.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringMap.h"
#include "llvm/ADT/UniqueVector.h"
#include "llvm/Support/FormatVariadic.h"

namespace autochunk {

/// The type in which elements are stored, as the kernel headers name it.
llvm::StringRef spellType(mlir::Type element);
/// A literal of the type in which `number` computes.
std::string spellNumber(mlir::TypedAttr number);
std::string spellNumber(double number, mlir::Type element);
/// A string literal that holds `text`, whatever its bytes are.
std::string spellString(llvm::StringRef text);

/// Makes distinct identifiers from the model's own names.
class Namer {
public:
  /// `kind` ends the name, which keeps it from being a keyword or a macro.
  std::string take(llvm::StringRef path, llvm::StringRef kind);

private:
  llvm::StringMap<int> uses;
};

/// Lines of source at a changing depth.
class SourceWriter {
public:
  explicit SourceWriter(unsigned depth = 0) : depth(depth) {}

  template <typename... Args>
  void line(const char *format, Args &&...args) {
    text.append(size_t{2} * depth, ' ');
    text += llvm::formatv(format, std::forward<Args>(args)...).str();
    text += '\n';
  }
  /// Writes a line and a brace, and goes deeper.
  template <typename... Args>
  void open(const char *format, Args &&...args) {
    line("{0} {{", llvm::formatv(format, std::forward<Args>(args)...).str());
    ++depth;
  }
  void close(llvm::StringRef after = "") {
    --depth;
    line("}{0}", after);
  }
  /// Ends one block and begins the next on the same line.
  void reopen(const llvm::Twine &between) {
    close((" " + between + " {").str());
    ++depth;
  }
  void blank() { text += '\n'; }

  const std::string &str() const { return text; }

private:
  std::string text;
  unsigned depth;
};

/// The part of a source file before the program: each distinct definition once,
/// under the name that its first user gave it.
class Definitions {
public:
  /// Returns the name of `before NAME after`.
  std::string define(llvm::StringRef path, llvm::StringRef kind,
                     llvm::StringRef before, llvm::StringRef after);
  const std::string &str() const { return text; }

  Namer namer;
  /// The messages with which kernels can fail.
  llvm::UniqueVector<std::string> faults;

private:
  std::string text;
  llvm::StringMap<std::string> names;
};

} // namespace autochunk

#endif // AUTOCHUNK_TARGET_SOURCE_H
