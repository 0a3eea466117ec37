#include "Source.h"

#include "llvm/ADT/StringExtras.h"

#include <charconv>
#include <cmath>

using namespace mlir;
using namespace autochunk;

StringRef autochunk::spellType(Type element) {
  return spell(graph::getDType(element), rt::Spelling::Cpp);
}

std::string autochunk::spellNumber(double number, rt::DType type) {
  bool isDouble = type == rt::DType::F64;
  if (!std::isfinite(number)) {
    // A copy, as device code cannot bind a reference to the host's constant.
    return llvm::formatv("{0}{1}({2})", number < 0 ? "-" : "",
                         isDouble ? "double" : "float",
                         std::isnan(number) ? "kNaN" : "kInfinity");
  }
  // The shortest digits that read back as the same number.
  char digits[32];
  char *end = isDouble ? std::to_chars(digits, std::end(digits), number).ptr
                       : std::to_chars(digits, std::end(digits),
                                       static_cast<float>(number))
                             .ptr;
  std::string text(digits, end);
  if (text.find_first_of(".e") == std::string::npos)
    text += ".0";
  return isDouble ? text : text + "f";
}

std::string autochunk::spellNumber(TypedAttr number) {
  Type element = number.getType();
  if (auto real = dyn_cast<FloatAttr>(number))
    return spellNumber(real.getValueAsDouble(), graph::getDType(element));
  APInt value = cast<IntegerAttr>(number).getValue();
  if (element.isInteger(1))
    return value.isZero() ? "false" : "true";
  bool isSigned = !element.isUnsignedInteger() && !value.isMinSignedValue();
  return llvm::formatv("{0}({1}{2})", spellType(element),
                       llvm::toString(value, 10, isSigned),
                       isSigned ? "" : "U");
}

std::string autochunk::spellString(StringRef text) {
  std::string literal = "\"";
  llvm::raw_string_ostream(literal).write_escaped(text);
  return literal + '"';
}

std::string autochunk::spellRawString(StringRef text) {
  std::string delimiter;
  for (int tries = 0; text.contains(')' + delimiter + '"'); ++tries)
    delimiter = std::to_string(tries);
  return ("R\"" + delimiter + "(" + text + ")" + delimiter + "\"").str();
}

std::string Namer::take(StringRef path, StringRef kind) {
  constexpr size_t kLongest = 64;
  std::string name;
  for (char c : path.take_back(kLongest)) {
    if (llvm::isAlpha(c) || (llvm::isDigit(c) && !name.empty()))
      name += llvm::toLower(c);
    else if (!name.empty() && name.back() != '_')
      name += '_';
  }
  if (name.empty())
    name = "model";
  if (name.back() != '_')
    name += '_';
  name += kind;
  int earlier = uses[name]++;
  return earlier == 0 ? name : name + std::to_string(earlier + 1);
}
