//===- Fuzzer.cpp - libFuzzer's entry to each of our parsers --------------===//
//
// `fuzzer --npy CORPUS` feeds one of them. A refusal is what bad input should
// get; anything that a parser accepts must be safe to use.
//
//===----------------------------------------------------------------------===//

#include "Graph/Graph.h"
#include "Runtime/Model/Manifest.h"
#include "Runtime/Tensors/Npy.h"
#include "Runtime/Tensors/Safetensors.h"
#include "Target/Schedule/BuildSchedule.h"
#include "autochunk/Import/Onnx.h"
#include "autochunk/Planning/Limit.h"
#include "autochunk/Transforms/Pipeline.h"
#include "mlir/IR/Verifier.h"

using namespace autochunk;
using Parser = void (*)(std::string_view);

static void fuzzSafetensors(std::string_view bytes) {
  for (const auto &[name, tensor] : rt::parseSafetensors(bytes))
    rt::Fingerprint::of({static_cast<const char *>(tensor.data),
                         static_cast<size_t>(tensor.type.getBytes())});
}

static void fuzzLimit(std::string_view text) {
  if (llvm::Expected<Limit> limit = Limit::parse(text))
    formatBytes(limit->bytes);
  else
    consumeError(limit.takeError());
}

/// What imports must verify, and then be compiled or refused.
static void fuzzOnnx(std::string_view bytes) {
  mlir::MLIRContext context(mlir::MLIRContext::Threading::DISABLED);
  context.getDiagEngine().registerHandler([](mlir::Diagnostic &) {});
  auto module = importOnnx({bytes, "absent/model.onnx"}, context, {});
  if (!module)
    return;
  if (failed(mlir::verify(*module)))
    llvm::reportFatalInternalError("the imported module is invalid");
  PipelineOptions options;
  options.device = bytes.size() % 2 ? rt::Device::Cuda : rt::Device::Cpu;
  if (!errorToBool(runPipeline(*module, options).takeError()))
    if (auto program = buildSchedule(*module); succeeded(program))
      program->printSource();
}

constexpr std::pair<std::string_view, Parser> kParsers[] = {
    {"--limit", fuzzLimit},
    {"--manifest",
     [](std::string_view text) { rt::Manifest::parse(text).print(); }},
    {"--npy", [](std::string_view bytes) { rt::parseNpy(bytes); }},
    {"--onnx", fuzzOnnx},
    {"--safetensors", fuzzSafetensors},
    {"--schedule",
     [](std::string_view text) { rt::Schedule::parse(text).print(); }},
    {"--shards", [](std::string_view text) { rt::parseShardIndex(text); }}};

static Parser parser = nullptr;

// NOLINTBEGIN(readability-identifier-naming, readability-non-const-parameter)
extern "C" int LLVMFuzzerInitialize(int *count, char ***arguments) {
  for (auto [flag, candidate] : kParsers)
    if (llvm::is_contained(std::span(*arguments, *count), flag))
      parser = candidate;
  if (!parser)
    llvm::reportFatalUsageError("name a parser, as in --npy");
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char *data, size_t size) {
  try {
    parser({data, size});
  } catch (const rt::Error &) {
    return 0;
  }
  return 0;
}
// NOLINTEND(readability-identifier-naming, readability-non-const-parameter)
