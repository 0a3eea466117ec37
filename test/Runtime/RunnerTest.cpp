//===- RunnerTest.cpp - Tests of autochunk-run and the C example ----------===//

#include "Runtime/System/Json.h"
#include "Runtime/Tensors/Npy.h"
#include "Streamed.h"

namespace autochunk::test {
namespace {

class Runner : public FolderTest {
protected:
  Runner() {
    writeModel(modelPath);
    writeNpy(folder / "x.npy", {{DType::F32, {2, 3}}, kX});
    writeNpy(folder / "row.npy", {{DType::I64, {}}, &kRow});
  }

  std::string run(Words arguments, int exitCode = 0) {
    return runTool("autochunk-run", std::move(arguments), exitCode);
  }

  static constexpr float kX[] = {1, 0, 0, 1, 1, 1};
  static constexpr int64_t kRow = 1;
};

TEST_F(Runner, ReadsAndWritesNpy) {
  run({"--input", "row.npy", "--input", "x=x.npy", "model", "--output", "y.npy",
       "--poison"});
  EXPECT_THAT(toFloats(readNpy(folder / "y.npy").view()), ElementsAre(9, 12));
}

TEST_F(Runner, ChecksExpectedOutputs) {
  const double nearly[] = {9, 12.015};
  writeNpy(folder / "y.npy", {{DType::F64, {2}}, nearly});
  Words arguments = {"model", "--input=x.npy", "--input=row.npy",
                     "--expect=y.npy", "--json"};
  Json results = Json::parse(run(arguments, /*exitCode=*/2));
  EXPECT_NEAR(results["checks"][0]["relative_l2"].get<double>(), 1e-3, 1e-5);
  arguments.back() = "--tolerance=2e-3";
  EXPECT_THAT(run(arguments), HasSubstr("ok: 'y' against expected"));
}

TEST_F(Runner, SeedFixesInputsAndWeights) {
  fs::remove(modelPath / files::kWeights);
  EXPECT_THAT(run({"model"}, 1), HasSubstr("has no weights.safetensors"));
  run({"model", "--random-weights", "--seed=1", "--output=y.npy"});
  run({"model", "--random-weights", "--seed=1", "--expect=y.npy"});
  run({"model", "--random-weights", "--seed=2", "--expect=y.npy"}, 2);
}

TEST_F(Runner, PoisonExposesAnUninitialisedArena) {
  writeModel(folder / "forgetful", getForgetfulSchedule());
  EXPECT_THAT(run({"forgetful", "--baseline=model", "--poison"}, 2),
              HasSubstr("relative L2 error inf"));
}

TEST_F(Runner, TellsTheLibrariesShareApartOnlyAfterAWarmUp) {
  for (bool isCold : {true, false}) {
    const char *warmup = isCold ? "--warmup=0" : "--warmup=1";
    Json results = Json::parse(run({"model", warmup, "--json"}));
    EXPECT_EQ(results["memory"].at("library_bytes").is_null(), isCold);
    EXPECT_EQ(run({"model", warmup}).find("no warm-up") != std::string::npos,
              isCold);
  }
}

TEST_F(Runner, ProfilesAndScales) {
  Json results = Json::parse(
      run({"model", "--profile", "--trace=t.json", "--streams=3", "--json"}));
  EXPECT_EQ(results["memory"]["planned_bytes"], 520);
  EXPECT_EQ(results["streams"].size(), 3);
  EXPECT_EQ(results["profile"].size(), 2);
  Json trace = Json::parse(read(folder / "t.json"));
  Words spans;
  for (const Json &event : trace["traceEvents"])
    if (event["ph"] == "X")
      spans.push_back(event["name"]);
  EXPECT_THAT(spans, ElementsAre("layers.\"0\": matmul", "layers.\"0\": matmul",
                                 "body", "picker: gather"));
}

TEST_F(Runner, RefusesBadArguments) {
  const std::pair<const char *, const char *> cases[] = {
      {"--input=row.npy", "holds i64[], but input 'x' is f32[2, 3]"},
      {"--input=z=x.npy", "the model's inputs are: 'x', 'row'"},
      {"--input=absent.npy", "cannot open absent.npy"},
      {"--output=absent/y.npy", "cannot write absent/y.npy"},
      {"--max-memory=1GiB", "already compiled"},
      {"--compare", "--baseline"},
      {"--device=cuda", "was compiled for cpu"},
      {"--iterations=0", "--iterations"},
      {"--integer-range=1000000", "index is out of range"}};
  for (const auto &[flag, message] : cases)
    EXPECT_THAT(run({"model", flag}, 1), HasSubstr(message));
}

TEST_F(Runner, ShowsTheLinkAndARefusalToPin) {
  Streamed streamed;
  writeModel(modelPath, streamed.schedule, streamed.manifest);
  Json results = Json::parse(run({"model", "--profile", "--poison", "--json"}));
  EXPECT_GT(results["link"]["waiting_ms"], 0);
  EXPECT_EQ(results["memory"]["host_tensor_bytes"], 2 * 960);
  EXPECT_FALSE(results.contains("pinning_refusal"));
  setenv("AUTOCHUNK_PINNING", "0", /*replace=*/1);
  EXPECT_THAT(run({"model"}), HasSubstr("staged, which is slower"));
  unsetenv("AUTOCHUNK_PINNING");
}

TEST_F(Runner, DescribesTheMachine) {
  EXPECT_EQ(
      Machine::parse(run({"--describe-machine", "--device=cpu"}), Device::Cuda),
      Machine::getDefault(Device::Cpu));
  EXPECT_THAT(run({}, 1), HasSubstr("model is required"));
}

TEST_F(Runner, CExampleBuildsThroughTheInstalledPackage) {
  // CMake itself cannot build in a path with quotes.
  TemporaryFolder plain;
  const Path &root = plain.getPath();
  execute({TEST_CMAKE, "--install", getInstallPrefix(), "--component",
           "Runtime", "--prefix", root / "installed"});
  fs::rename(root / "installed", root / "moved");
  execute({TEST_CMAKE, "-S", getInput("../../../examples/c"), "-B",
           root / "build", "-G", TEST_GENERATOR,
           std::string("-DCMAKE_C_COMPILER=") + TEST_C_COMPILER,
           std::string("-DCMAKE_C_FLAGS=") + TEST_C_FLAGS,
           "-DCMAKE_PREFIX_PATH=" + (root / "moved").string()});
  execute({TEST_CMAKE, "--build", root / "build"});
  writeFile(folder / "x.bin", {reinterpret_cast<const char *>(kX), sizeof kX});
  EXPECT_EQ(execute({root / "build/run-model", "model", "x.bin"}),
            "y: 1 2 (8 bytes)\n");
  Streamed streamed;
  writeModel(folder / "streamed", streamed.schedule, streamed.manifest);
  EXPECT_EQ(execute({root / "build/run-model", "streamed"}),
            "y: (960 bytes)\n");
}

} // namespace
} // namespace autochunk::test
