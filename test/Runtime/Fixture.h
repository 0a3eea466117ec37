//===- Fixture.h - A folder with a small compiled model -------------------===//

#ifndef AUTOCHUNK_TEST_RUNTIME_FIXTURE_H
#define AUTOCHUNK_TEST_RUNTIME_FIXTURE_H

#include "Runtime/Model/Manifest.h"
#include "Runtime/Schedule/Schedule.h"
#include "Runtime/System/Files.h"
#include "Runtime/System/Process.h"

#include <cstring>
#include <gmock/gmock.h>

namespace autochunk::test {

using namespace rt;
using testing::ElementsAre;
using testing::HasSubstr;
namespace fs = std::filesystem;
using Words = std::vector<std::string>;

inline Path getInput(std::string_view name) { return Path(TEST_INPUTS) / name; }

inline std::string read(const Path &path) {
  return std::string(MappedFile(path).getBytes());
}

/// Replaces the first `from` in `text`, which must have one.
inline std::string replace(std::string text, std::string_view from,
                           std::string_view to) {
  return text.replace(text.find(from), from.size(), to);
}

inline std::vector<float> toFloats(const TensorView &tensor) {
  std::vector<float> values(tensor.type.getNumElements());
  std::memcpy(values.data(), tensor.data, values.size() * sizeof(float));
  return values;
}

/// Matches a function that throws an rt::Error.
inline auto fails(autochunk_status status, const std::string &text) {
  return testing::Throws<Error>(
      AllOf(testing::Property(&Error::getStatus, status),
            testing::Property(&Error::what, HasSubstr(text))));
}

class FolderTest : public testing::Test {
protected:
  static Manifest getManifest() {
    return Manifest::parse(read(getInput("manifest.json")));
  }

  /// y = (x * w)[row], a row of the product at a time.
  static Schedule getSchedule() {
    return Schedule::parse(read(getInput("schedule.json")));
  }

  /// One that reads the arena without having written it.
  static Schedule getForgetfulSchedule() {
    Schedule schedule = getSchedule();
    schedule.forward.erase(schedule.forward.begin());
    return schedule;
  }

  /// Writes a model with the kernels of Inputs/Kernels.cpp, whose w is [[1, 2],
  /// [3, 4], [5, 6]].
  static void writeModel(const Path &path, Schedule schedule = getSchedule(),
                         Manifest manifest = getManifest()) {
    fs::create_directories(path);
    std::string code;
    for (KernelImage &kernel : schedule.kernels) {
      code += read(TEST_KERNELS);
      kernel.bytes = std::ssize(read(TEST_KERNELS));
    }
    manifest.program = Fingerprint::of(schedule.print());
    manifest.kernels = Fingerprint::of(code);
    writeFile(path / files::kManifest, manifest.print());
    writeFile(path / files::kSchedule, schedule.print());
    writeFile(path / files::kKernels, code);
    writeFile(path / files::kWeights, read(getInput("weights.safetensors")));
  }

  /// Returns all that the command prints.
  std::string execute(const Words &command, int exitCode = 0) {
    ProcessResult result =
        runProcess(command, {folder, /*captureErrors=*/true});
    EXPECT_EQ(result.exitCode, exitCode) << result.output;
    return result.output;
  }

  std::string runTool(std::string_view name, Words arguments,
                      int exitCode = 0) {
    arguments.insert(arguments.begin(), getInstallPrefix() / "bin" / name);
    return execute(arguments, exitCode);
  }

  FolderTest() {
    fs::create_directory(folder);
    setenv("AUTOCHUNK_CACHE_DIR", (temporary.getPath() / "cache").c_str(),
           /*replace=*/1);
  }

  TemporaryFolder temporary;
  const Path folder = temporary.getPath() / "autochunk \"tést\" $x";
  const Path modelPath = folder / "model";
};

} // namespace autochunk::test

#endif // AUTOCHUNK_TEST_RUNTIME_FIXTURE_H
