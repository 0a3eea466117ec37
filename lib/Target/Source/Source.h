//===- Source.h - Spelling names, types and literals in C++ ---------------===//

#ifndef AUTOCHUNK_LIB_TARGET_SOURCE_SOURCE_H
#define AUTOCHUNK_LIB_TARGET_SOURCE_SOURCE_H

#include "Graph/Graph.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringMap.h"
#include "llvm/Support/FormatVariadic.h"

namespace autochunk {

/// The type in which elements are stored, as the kernel headers name it.
llvm::StringRef spellType(mlir::Type element);
/// A literal of the type in which `number` computes.
std::string spellNumber(mlir::TypedAttr number);
std::string spellNumber(double number, rt::DType type);
/// A string literal that holds `text`, whatever its bytes are.
std::string spellString(llvm::StringRef text);
/// The same for lines of UTF-8, which it leaves as they are.
std::string spellRawString(llvm::StringRef text);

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
    text.append(getIndent(), ' ');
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
  size_t getIndent() const { return size_t{2} * depth; }

  const std::string &str() const { return text; }

private:
  std::string text;
  unsigned depth;
};

} // namespace autochunk

#endif // AUTOCHUNK_LIB_TARGET_SOURCE_SOURCE_H
