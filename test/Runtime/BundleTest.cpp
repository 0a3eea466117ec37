//===- BundleTest.cpp - Tests of building and writing a model -------------===//

#include "Target/Toolchain/Bundle.h"
#include "Fixture.h"
#include "Runtime/Model/Model.h"
#include "Target/Toolchain/Toolchain.h"

#include <csignal>
#include <sys/resource.h>
#include <thread>

namespace autochunk::test {
namespace {

class Bundles : public FolderTest {
protected:
  static Bundle makeBundle(std::string program) {
    Bundle bundle;
    bundle.manifest = getManifest();
    bundle.schedule = getSchedule();
    bundle.images = {std::move(program)};
    return bundle;
  }

  void expectOnlyAWholeModel() {
    EXPECT_EQ(std::distance(fs::directory_iterator(folder), {}), 1);
    EXPECT_EQ(Manifest::parse(read(modelPath / files::kManifest)).kernels,
              Fingerprint::of(read(modelPath / files::kKernels)));
  }
};

TEST_F(Bundles, ToolchainBuildsAProgramThatOpens) {
  Toolchain toolchain(Device::Cpu, /*arch=*/"", /*deviceIndex=*/0);
  Bundle bundle =
      makeBundle(toolchain.build(Words{read(getInput("Kernels.cpp"))})[0]);
  bundle.manifest.target = toolchain.getTarget();
  bundle.write(modelPath);
  EXPECT_NO_THROW(Model(modelPath, 0));
  EXPECT_THAT([&] { toolchain.build(Words{"#error broken"}); },
              fails(AUTOCHUNK_INTERNAL_ERROR, "#error broken"));
}

#ifdef __x86_64__
TEST_F(Bundles, ToolchainRecordsInstructionSets) {
  EXPECT_THAT(Toolchain(Device::Cpu, "x86-64-v2", 0).getTarget().cpuFeatures,
              ElementsAre("popcnt", "sse3", "sse4.1", "sse4.2", "ssse3"));
}
#endif

TEST_F(Bundles, MissingCompilerSaysWhatToInstall) {
  EXPECT_EXIT(
      {
        setenv("CXX", "/no/g++", /*replace=*/1);
        EXPECT_THAT([] { Toolchain(Device::Cpu, "", 0); },
                    fails(AUTOCHUNK_UNAVAILABLE, "apt install g++"));
        _exit(HasFailure());
      },
      testing::ExitedWithCode(0), "");
}

TEST_F(Bundles, ReplacesOnlyACompiledModel) {
  fs::create_directory(modelPath);
  makeBundle("first").write(modelPath / "");
  makeBundle("second").write(modelPath);
  expectOnlyAWholeModel();

  auto replaceIt = [&] { makeBundle("third").write(modelPath); };
  writeFile(modelPath / "notes.txt", "mine");
  EXPECT_THAT(replaceIt, fails(AUTOCHUNK_INVALID_ARGUMENT, "holds notes.txt"));
  EXPECT_EQ(read(modelPath / files::kKernels), "second");

  fs::remove_all(modelPath);
  fs::create_directory(modelPath);
  writeFile(modelPath / files::kWeights, "mine");
  EXPECT_THAT(replaceIt, fails(AUTOCHUNK_INVALID_ARGUMENT, "has no manifest"));

  fs::remove_all(modelPath);
  writeFile(modelPath, "mine");
  EXPECT_THAT(replaceIt, fails(AUTOCHUNK_INVALID_ARGUMENT, "it is a file"));
}

TEST_F(Bundles, FailedWriteKeepsTheEarlierModel) {
  makeBundle("first").write(modelPath);
  rlimit saved = {};
  getrlimit(RLIMIT_FSIZE, &saved);
  rlimit small = {4096, saved.rlim_max};
  auto *handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  EXPECT_THAT([&] { makeBundle(std::string(5000, 'x')).write(modelPath); },
              fails(AUTOCHUNK_IO_ERROR, "File too large"));
  setrlimit(RLIMIT_FSIZE, &saved);
  std::signal(SIGXFSZ, handler);
  expectOnlyAWholeModel();
  EXPECT_EQ(read(modelPath / files::kKernels), "first");
}

TEST_F(Bundles, RemovesTheDraftOfAKilledCompilerButNoLiveOne) {
  {
    TemporaryFolder live(folder);
    EXPECT_EXIT(
        {
          TemporaryFolder killed(folder);
          raise(SIGKILL);
        },
        testing::KilledBySignal(SIGKILL), "");
    EXPECT_EQ(listFolder(folder).size(), 2);
    makeBundle("first").write(modelPath);
    EXPECT_TRUE(fs::exists(live.getPath()));
  }
  expectOnlyAWholeModel();
}

TEST_F(Bundles, RestoresAModelThatAKilledCompilerHadMovedAside) {
  makeBundle("first").write(modelPath);
  Path aside = folder / ".autochunk-draft-1" / "displaced";
  fs::create_directories(aside);
  fs::rename(modelPath, aside / "model");
  TemporaryFolder::removeAbandoned(folder);
  expectOnlyAWholeModel();
}

TEST_F(Bundles, WritersMayRace) {
  {
    std::vector<std::jthread> writers;
    for (const char *program : {"a", "bb", "ccc"})
      writers.emplace_back([this, program] {
        for (int i = 0; i < 100; ++i)
          EXPECT_NO_THROW(makeBundle(program).write(modelPath));
      });
  }
  expectOnlyAWholeModel();
}

} // namespace
} // namespace autochunk::test
