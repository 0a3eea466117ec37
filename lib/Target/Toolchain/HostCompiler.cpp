//===- HostCompiler.cpp - Kernels for the CPU, as shared libraries --------===//

#include "Compilers.h"

#include "Runtime/System/Host.h"
#include "Runtime/System/Process.h"

#include <algorithm>
#include <iterator>

namespace autochunk {

using Command = std::vector<std::string>;

/// The command in CXX, or else g++.
static Command findCompiler() {
  constexpr std::string_view kAdvice =
      "Install GCC 12 or later; on Debian, `apt install g++`";
  std::string chosen(rt::getSetting("CXX"));
  if (auto program = rt::findProgram(chosen.empty() ? "g++" : chosen))
    return {*program};
  if (chosen.empty())
    throw rt::Error(AUTOCHUNK_UNAVAILABLE, "cannot find g++. ", kAdvice,
                    ", or set CXX");

  // It may have several words, as in CXX="ccache g++".
  std::istringstream words(chosen);
  Command command(std::istream_iterator<std::string>(words), {});
  auto program = command.empty() ? std::nullopt : rt::findProgram(command[0]);
  if (!program)
    throw rt::Error(AUTOCHUNK_UNAVAILABLE, "cannot find '", chosen,
                    "', which CXX names. ", kAdvice);
  command[0] = *program;
  return command;
}

namespace {
class HostCompiler final : public KernelCompiler {
public:
  explicit HostCompiler(const std::string &arch) : command(findCompiler()) {
    // Warnings about generated code would only bury an error.
    command.insert(command.end(),
                   {"-march=" + (arch.empty() ? "native" : arch), "-std=c++20",
                    "-O3", "-w", "-fopenmp-simd", "-ffp-contract=off",
                    "-fno-math-errno", "-fno-trapping-math", "-fwrapv", "-fPIC",
                    "-fvisibility=hidden", "-pipe"});

    // The compiler defines a macro, such as __SSE4_2__, for each feature in
    // use.
    std::string macros = run({"-dM", "-E", "-x", "c++", "/dev/null"});
    for (const auto &[feature, isPresent] : rt::getCpuFeatures()) {
      std::string macro = " __" + feature + "__ ";
      std::ranges::transform(macro, macro.begin(), [](char c) {
        return c == '.' ? '_' : static_cast<char>(std::toupper(c));
      });
      if (macros.find(macro) != std::string::npos)
        target.cpuFeatures.push_back(feature);
    }

    if (macros.find(" __x86_64__ ") != std::string::npos)
      libraries.insert(libraries.begin(), "-lmvec");
    // Else g++ copies a vector in halves, and stalls on reading it whole.
    if (macros.find(" __AVX__ ") != std::string::npos &&
        macros.find(" __clang__ ") == std::string::npos)
      command.insert(command.end(), {"-mmove-max=256", "-mstore-max=256"});
    for (const std::string &word : command)
      identity += word + '\n';
    identity += macros;
  }

  std::string compile(const std::string &source) const override {
    rt::TemporaryFolder scratch;
    rt::writeFile(scratch.getPath() / "kernel.cpp", source);
    // Leaving out the C++ library makes linking three times as fast.
    Command arguments = {"-shared",    "-nostdlib",
                         "-s",         "-Wl,--as-needed,-z,noseparate-code",
                         "-I",         rt::getInstallPrefix() / "include",
                         "kernel.cpp", "-o",
                         "kernel.so"};
    arguments.insert(arguments.end(), libraries.begin(), libraries.end());
    run(arguments, scratch.getPath());
    return std::string(
        rt::MappedFile(scratch.getPath() / "kernel.so").getBytes());
  }

private:
  std::string run(Command arguments, const rt::Path &folder = {}) const {
    arguments.insert(arguments.begin(), command.begin(), command.end());
    auto [exitCode, output] =
        rt::runProcess(arguments, {folder, /*captureErrors=*/true});
    if (exitCode != 0)
      fail(command[0] + " failed with exit code " + std::to_string(exitCode),
           output);
    return output;
  }

  /// What comes before and after the source.
  Command command, libraries = {"-lm", "-lgcc", "-lc"};
};
} // namespace

std::unique_ptr<KernelCompiler> createHostCompiler(const std::string &arch) {
  return std::make_unique<HostCompiler>(arch);
}

} // namespace autochunk
