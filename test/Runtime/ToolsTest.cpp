//===- ToolsTest.cpp - The compiler's tools, as a user meets them ---------===//

#include "Fixture.h"
#include "Runtime/System/Json.h"

namespace autochunk::test {
namespace {

/// With a byte-order mark and CRLF, as a Windows editor would save it.
constexpr std::string_view kModel =
    "\xEF\xBB\xBF"
    "module attributes {graph.version = 1, graph.weights = \"w.safetensors\"} "
    "{\r\n"
    "func.func @main(%x: tensor<4099x3xf32>) -> tensor<4099x3xf32> {\r\n"
    "  %w = graph.weight \"w\" : tensor<3x2xf32>\r\n"
    "  %v = graph.constant dense<[[1.0, 2.0, 3.0], [0.5, 0.0, -1.0]]> : "
    "tensor<2x3xf32>\r\n"
    "  %0 = graph.matmul %x, %w : (tensor<4099x3xf32>, tensor<3x2xf32>) -> "
    "tensor<4099x2xf32>\r\n"
    "  %1 = graph.matmul %0, %v : (tensor<4099x2xf32>, tensor<2x3xf32>) -> "
    "tensor<4099x3xf32>\r\n"
    "  return %1 : tensor<4099x3xf32>\r\n"
    "}\r\n}\r\n";

class Tools : public FolderTest {
protected:
  Tools() {
    writeFile(folder / "m.mlir", kModel);
    fs::copy_file(getInput("weights.safetensors"), folder / "w.safetensors");
  }

  std::string compile(Words flags, int exitCode = 0) {
    flags.insert(flags.end(), {"m.mlir", "--target=cpu", "-o", "model"});
    return runTool("autochunk-compile", flags, exitCode);
  }
};

TEST_F(Tools, MinimumCompilesAndMatchesTheUnchunkedProgram) {
  std::string refusal = compile({"--max-memory=1KiB", "--json", "--quiet"}, 3);
  EXPECT_FALSE(fs::exists(modelPath));
  // The message on standard error comes first.
  int64_t minimum =
      Json::parse(refusal.substr(refusal.find("\n{")))["minimum_bytes"];

  compile({"--max-memory=" + std::to_string(minimum)});
  fs::rename(modelPath, folder / "moved");
  Json results = Json::parse(
      runTool("autochunk-run", {"moved", "--baseline=m.mlir", "--poison",
                                "--json", "--iterations=1"}));
  EXPECT_LE(results["memory"]["planned_bytes"], minimum);
  EXPECT_GT(results["baseline"]["memory"]["planned_bytes"], minimum);
  EXPECT_EQ(results["checks"].at(0)["passed"], true);
}

TEST_F(Tools, AStreamedModelMatchesTheOneOnTheDevice) {
  writeFile(folder / "slow.json", R"({"uploadBytesPerSecond": 1e9})");
  Json results = Json::parse(runTool(
      "autochunk-run",
      {"m.mlir", "--device=cpu", "--on-host=weights,inputs,outputs",
       "--max-memory=32KiB", "--max-host-memory=1MiB", "--machine=slow.json",
       "--compare", "--poison", "--json", "--iterations=1"}));
  EXPECT_EQ(results["checks"].at(0)["passed"], true);
  EXPECT_GE(results["link"]["upload_bytes"], 4099 * 3 * 4);
  EXPECT_FALSE(results["baseline"].contains("link"));
}

TEST_F(Tools, WeightsMustBeThereUnlessLeftOut) {
  fs::resize_file(folder / "w.safetensors", 20);
  EXPECT_THAT(compile({}, 1), HasSubstr("w.safetensors: truncated"));
  fs::remove(folder / "w.safetensors");
  EXPECT_THAT(compile({}, 1), HasSubstr("--no-weights"));
  compile({"--no-weights"});
  EXPECT_FALSE(fs::exists(modelPath / files::kWeights));
}

TEST_F(Tools, BadInputLeavesAnEarlierOutputWhole) {
  writeFile(folder / "empty.mlir", "");
  writeFile(folder / "short.mlir", kModel.substr(0, kModel.size() / 2));
  for (auto [tool, flag] : {std::pair("autochunk-opt", "--max-memory=1GiB"),
                            std::pair("autochunk-translate", "--emit-cpu")}) {
    runTool(tool, {flag, "m.mlir", "-o", "out"});
    std::string earlier = read(folder / "out");
    EXPECT_THAT(earlier, HasSubstr("matmul"));
    for (const char *input : {"empty.mlir", "short.mlir", "absent.mlir"}) {
      EXPECT_THAT(runTool(tool, {flag, input, "-o", "out"}, 1),
                  HasSubstr(input));
      EXPECT_EQ(read(folder / "out"), earlier);
    }
  }
}

} // namespace
} // namespace autochunk::test
