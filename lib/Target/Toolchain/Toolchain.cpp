//===- Toolchain.cpp - Compiles kernels, through the disk cache -----------===//
//
// An entry is named by a hash of the kernel's text, our headers and the
// compiler.
//
//===----------------------------------------------------------------------===//

#include "Toolchain.h"

#include "Runtime/System/Cache.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/BLAKE3.h"
#include "llvm/Support/Threading.h"

#include <atomic>
#include <future>

namespace autochunk {

void KernelCompiler::fail(std::string_view what, std::string_view log) {
  constexpr size_t kShown = 6000;
  throw rt::Error(AUTOCHUNK_INTERNAL_ERROR, what, ":\n", log.substr(0, kShown),
                  log.size() > kShown ? "\n..." : "");
}

static std::string hash(llvm::StringRef bytes) {
  return llvm::toHex(llvm::BLAKE3::hash<16>(llvm::arrayRefFromStringRef(bytes)),
                     /*LowerCase=*/true);
}

static std::string hashHeaders() {
  rt::Path folder =
      rt::getInstallPrefix() / "include/autochunk/Runtime/Kernels";
  std::vector<rt::Path> headers = rt::listFolder(folder);
  if (headers.empty())
    throw rt::Error(AUTOCHUNK_UNAVAILABLE, "cannot find the headers in ",
                    folder.string(), ". Install AutoChunk again");
  std::ranges::sort(headers);
  std::string text;
  for (const rt::Path &header : headers)
    text += rt::MappedFile(header).getBytes();
  return hash(text);
}

Toolchain::Toolchain(rt::Device device, const std::string &arch,
                     int deviceIndex)
    : compiler(device == rt::Device::Cuda ? createNvrtc(arch, deviceIndex)
                                          : createHostCompiler(arch)) {
  rt::getCacheBound(); // Refuses a bad setting before any work is done.
}

std::vector<std::string>
Toolchain::build(std::span<const std::string> sources) const {
  std::string setting = hash(compiler->identity) + hashHeaders();
  std::vector<std::string> images(sources.size());
  std::vector<size_t> missing;
  for (size_t i = 0; i < sources.size(); ++i) {
    if (std::optional<std::string> image =
            rt::findKernel(hash(setting + sources[i])))
      images[i] = std::move(*image);
    else
      missing.push_back(i);
  }

  // The longest first, so that no thread is left with one at the end.
  std::ranges::sort(missing, std::greater(),
                    [&](size_t i) { return sources[i].size(); });
  std::atomic<size_t> next = 0;
  auto work = [&] {
    for (size_t turn = next++; turn < missing.size(); turn = next++) {
      size_t i = missing[turn];
      images[i] = compiler->compile(sources[i]);
      rt::addKernel(hash(setting + sources[i]), images[i]);
    }
  };
  std::vector<std::future<void>> workers(std::min<size_t>(
      missing.size(), llvm::hardware_concurrency().compute_thread_count()));
  for (std::future<void> &worker : workers)
    worker = std::async(std::launch::async, work);
  for (std::future<void> &worker : workers)
    worker.get();
  return images;
}

} // namespace autochunk
