//===- Toolchain.cpp - From emitted source to a shared library ------------===//

#include "Toolchain.h"

#include "Runtime/Host.h"
#include "Runtime/Libraries.h"
#include "Runtime/Process.h"

#include <algorithm>
#include <charconv>
#include <iterator>

namespace autochunk {

using rt::Error;
using Command = std::vector<std::string>;

/// The oldest GPU that the kernels support.
static constexpr int kOldestComputeCapability = 80;

static std::string getVariable(const char *name) {
  const char *value = std::getenv(name);
  return value ? value : "";
}

/// The command in the environment's `variable`, or else the first of `usual`
/// that exists.
static Command findCompiler(const char *variable, const Command &usual,
                            std::string_view advice) {
  std::string chosen = getVariable(variable);
  for (const std::string &name : chosen.empty() ? usual : Command{chosen})
    if (auto program = rt::findProgram(name))
      return {*program};
  if (chosen.empty())
    throw Error(AUTOCHUNK_UNAVAILABLE, "cannot find ", usual.front(), ". ",
                advice, ", or set ", variable);

  // It may have several words, as in CXX="ccache g++".
  std::istringstream words(chosen);
  Command command(std::istream_iterator<std::string>(words), {});
  auto program = command.empty() ? std::nullopt : rt::findProgram(command[0]);
  if (!program)
    throw Error(AUTOCHUNK_UNAVAILABLE, "cannot find '", chosen, "', which ",
                variable, " names. ", advice);
  command[0] = *program;
  return command;
}

static Command findCxx(const char *variable) {
  return findCompiler(variable, {"g++"},
                      "Install GCC 12 or later; on Debian, `apt install g++`");
}

Toolchain::Toolchain(rt::Device device, const std::string &arch,
                     int deviceIndex) {
  target.device = device;
  if (device == rt::Device::Cuda)
    setUpCuda(arch, deviceIndex);
  else
    setUpCpu(arch);
}

void Toolchain::setUpCpu(const std::string &arch) {
  command = findCxx("CXX");
  command.push_back("-march=" + (arch.empty() ? "native" : arch));

  // The compiler defines a macro, such as __SSE4_2__, for each feature in use.
  std::string macros = run({"-dM", "-E", "-x", "c++", "/dev/null"});
  for (const auto &[feature, isPresent] : rt::getCpuFeatures()) {
    std::string macro = " __" + feature + "__ ";
    std::ranges::transform(macro, macro.begin(), [](char c) {
      return c == '.' ? '_' : static_cast<char>(std::toupper(c));
    });
    if (macros.find(macro) != std::string::npos)
      target.cpuFeatures.push_back(feature);
  }

  command.insert(command.end(), {"-fopenmp", "-ffp-contract=off",
                                 "-fno-math-errno", "-fno-trapping-math",
                                 "-fwrapv", "-fPIC", "-fvisibility=hidden"});
  if (macros.find(" __x86_64__ ") != std::string::npos)
    libraries.emplace_back("-lmvec");
  libraries.emplace_back("-lm");
}

static int parseComputeCapability(std::string_view arch) {
  int capability = 0;
  if (!arch.starts_with("sm_") ||
      std::from_chars(arch.begin() + 3, arch.end(), capability).ptr !=
          arch.end())
    throw Error(AUTOCHUNK_INVALID_ARGUMENT, "'", arch,
                "' is not a GPU architecture, such as sm_90");
  return capability;
}

static int findComputeCapability(int deviceIndex) {
  try {
    return rt::getBackend(rt::Device::Cuda, deviceIndex)
        .getInfo()
        .computeCapability;
  } catch (const Error &error) {
    if (error.getStatus() != AUTOCHUNK_UNAVAILABLE || deviceIndex != 0)
      throw;
    return kOldestComputeCapability;
  }
}

void Toolchain::setUpCuda(const std::string &arch, int deviceIndex) {
  Command usual = {"nvcc", "/usr/local/cuda/bin/nvcc"};
  if (std::string home = getVariable("CUDA_HOME"); !home.empty())
    usual.insert(usual.begin() + 1, home + "/bin/nvcc");
  command =
      findCompiler("CUDACXX", usual,
                   "Install the CUDA toolkit, version 13, and put its bin "
                   "folder on PATH");
  findCxx("NVCC_CCBIN"); // nvcc's own complaint is obscure.

  target.computeCapability = arch.empty() ? findComputeCapability(deviceIndex)
                                          : parseComputeCapability(arch);
  if (target.computeCapability < kOldestComputeCapability)
    throw Error(AUTOCHUNK_INCOMPATIBLE, "AutoChunk needs sm_",
                kOldestComputeCapability, " or later, not sm_",
                target.computeCapability);
  // This form of -arch embeds PTX too, for newer GPUs.
  command.insert(command.end(),
                 {"-arch=sm_" + std::to_string(target.computeCapability),
                  "--fmad=false", "--split-compile=0",
                  "--expt-relaxed-constexpr", "-cudart=static",
                  "-Xcompiler=-fPIC,-fvisibility=hidden"});
}

std::string Toolchain::run(Command arguments, const rt::Path &folder) const {
  arguments.insert(arguments.begin(), command.begin(), command.end());
  auto [exitCode, output] =
      rt::runProcess(arguments, {folder, /*captureErrors=*/true});
  constexpr size_t kShown = 6000;
  if (exitCode != 0)
    throw Error(AUTOCHUNK_INTERNAL_ERROR, command[0], " failed with exit code ",
                exitCode, ":\n", output.substr(0, kShown),
                output.size() > kShown ? "\n..." : "");
  return output;
}

std::string Toolchain::build(std::string_view source) const {
  // nvcc hands its paths to a shell, so it sees none that a user chose.
  rt::TemporaryFolder scratch;
  const rt::Path &folder = scratch.getPath();
  std::filesystem::create_directory_symlink(rt::getInstallPrefix() / "include",
                                            folder / "include");
  std::string input(rt::files::getSource(target.device));
  std::string output(rt::files::kProgram);
  rt::writeFile(folder / input, source);

  // Warnings about generated code would only bury an error.
  Command arguments = {"-std=c++20", "-O3", "-w", "-shared",
                       "-Iinclude",  input, "-o", output};
  arguments.insert(arguments.end(), libraries.begin(), libraries.end());
  run(arguments, folder);
  return std::string(rt::MappedFile(folder / output).getBytes());
}

} // namespace autochunk
