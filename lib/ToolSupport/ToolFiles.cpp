//===- ToolFiles.cpp - The input and output of the tools ------------------===//

#include "ToolFiles.h"

#include "Devices.h"
#include "Graph/Graph.h"
#include "Runtime/System/Files.h"
#include "llvm/Support/JSON.h"
#include "llvm/Support/WithColor.h"

using namespace llvm;

Expected<std::unique_ptr<MemoryBuffer>>
autochunk::readModelFile(StringRef path) {
  auto file = MemoryBuffer::getFileOrSTDIN(path);
  if (!file)
    return createStringError("cannot open " + path + ": " +
                             file.getError().message());
  StringRef bytes = (*file)->getBuffer(), name = (*file)->getBufferIdentifier();
  bool hasMark = bytes.consume_front("\xEF\xBB\xBF");
  if (bytes.empty())
    return createStringError(name + " is empty");
  if (json::isUTF8(bytes))
    if (Error error = graph::checkText(bytes))
      return createStringError(name + ": " + toString(std::move(error)));
  return hasMark ? MemoryBuffer::getMemBufferCopy(bytes, name)
                 : std::move(*file);
}

static Error writeOutput(StringRef path, StringRef text) {
  try {
    if (path == "-")
      outs() << text;
    else
      autochunk::rt::writeFile(path.str(), std::string_view(text));
    return Error::success();
  } catch (const std::exception &exception) {
    return autochunk::toError(exception);
  }
}

static LogicalResult report(Error error) {
  if (!error)
    return success();
  WithColor::error() << toString(std::move(error)) << '\n';
  return failure();
}

LogicalResult autochunk::transformFile(StringRef inputPath,
                                       StringRef outputPath,
                                       FileTransform transform) {
  auto input = readModelFile(inputPath);
  if (!input)
    return report(input.takeError());
  std::string text;
  raw_string_ostream os(text);
  if (failed(transform(std::move(*input), os)))
    return failure();
  return report(writeOutput(outputPath, text));
}
