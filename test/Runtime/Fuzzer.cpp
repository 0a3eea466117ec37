//===- Fuzzer.cpp - libFuzzer's entry to one of our parsers ---------------===//

#include "Runtime/Manifest.h"
#include "Runtime/Npy.h"
#include "Runtime/Safetensors.h"

using namespace autochunk::rt;

[[maybe_unused]] static void fuzzNpy(std::string_view bytes) {
  parseNpy(bytes);
}

[[maybe_unused]] static void fuzzSafetensors(std::string_view bytes) {
  for (const auto &[name, tensor] : parseSafetensors(bytes))
    Fingerprint::of({static_cast<const char *>(tensor.data),
                     static_cast<size_t>(tensor.type.getBytes())});
}

[[maybe_unused]] static void fuzzManifest(std::string_view bytes) {
  Manifest::parse(bytes).print();
}

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char *data, size_t size) {
  try {
    FUZZ({data, size});
  } catch (const Error &) {
    return 0; // A refusal is what bad input should get.
  }
  return 0;
}
