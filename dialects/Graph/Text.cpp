//===- Text.cpp - What is checked before a model's text is parsed ---------===//

#include "Graph/Graph.h"

#include "llvm/Support/FormatVariadic.h"

using namespace llvm;
using namespace autochunk;

Error graph::checkVersion(uint64_t version) {
  if (version <= kFormatVersion)
    return Error::success();
  return createStringError(
      formatv("the model has format version {0}, but this "
              "AutoChunk reads up to {1}; upgrade AutoChunk",
              version, kFormatVersion));
}

/// Takes the text after an opening quote.
static StringRef skipString(StringRef text) {
  while (!text.empty() && !text.consume_front("\""))
    text = text.substr(text.front() == '\\' ? 2 : 1);
  return text;
}

Error graph::checkText(StringRef text) {
  int64_t depth = 0;
  while (!text.empty()) {
    if (text.consume_front("\"")) {
      text = skipString(text);
    } else if (text.consume_front("//")) {
      text = text.split('\n').second;
    } else if (text.consume_front(kVersionAttr)) {
      uint64_t version = 0;
      if (!text.ltrim(" \t=").consumeInteger(10, version))
        if (Error error = checkVersion(version))
          return error;
    } else if (!text.consume_front("->")) {
      depth += StringRef("([{<").contains(text.front());
      depth -= depth > 0 && StringRef(")]}>").contains(text.front());
      text = text.drop_front();
    }
    if (depth > kMaxNesting)
      return createStringError(
          formatv("brackets nest more than {0} deep", kMaxNesting));
  }
  return Error::success();
}
