//===- AllocationTest.cpp - The verifier catches planted faults -----------===//

#include "Context.h"

#include "autochunk/Analysis/Memory.h"
#include "autochunk/Transforms/Pipeline.h"
#include "llvm/Support/FormatVariadic.h"

using namespace autochunk;
using testing::HasSubstr;

class Verifier : public WithContext {
protected:
  /// Returns the errors of a chain of three steps of 256 bytes, in an arena of
  /// 512.
  std::string verify(const char *first, const char *second, const char *last) {
    std::string text = llvm::formatv(R"(
      !t = tensor<64xf32>
      module attributes {{graph.arena = 512} {{
        func.func @main(%x: !t) -> !t {{
          %0 = graph.scan sum %x dim 0 {{graph.place = array<i64: {0}>} : !t
          %1 = graph.scan sum %0 dim 0 {{graph.place = array<i64: {1}>} : !t
          %2 = graph.scan sum %1 dim 0 {{graph.place = array<i64: {2}>} : !t
          return %2 : !t
        }
      })",
                                     first, second, last);
    auto module = mlir::parseSourceString<mlir::ModuleOp>(text, &context);
    auto buffers = Buffers::analyze(*graph::getMainBody(*module), Target());
    bool passes = succeeded(verifyAllocation(*module, *buffers));
    EXPECT_EQ(passes, errors.empty());
    return std::exchange(errors, "");
  }
};

TEST_F(Verifier, AcceptsSoundPlaces) {
  EXPECT_EQ(verify("-1, 0", "-1, 256", "0, 0"), "");
  EXPECT_EQ(verify("0, 0", "-1, 0", "0, 0"), "");
}

TEST_F(Verifier, CatchesOverlaps) {
  EXPECT_THAT(verify("-1, 0", "-1, 0", "0, 0"), HasSubstr("overlaps"));
  EXPECT_THAT(verify("-1, 0", "0, 0", "0, 0"), HasSubstr("overlaps"));
}

TEST_F(Verifier, CatchesStrayPlaces) {
  EXPECT_THAT(verify("-1, 0", "-1, 512", "0, 0"), HasSubstr("out of bounds"));
  EXPECT_THAT(verify("1, 0", "-1, 0", "0, 0"), HasSubstr("out of bounds"));
  EXPECT_THAT(verify("-1, 4", "-1, 256", "0, 0"), HasSubstr("misaligned"));
  EXPECT_THAT(verify("-1, 0", "-1, 256", "-1, 0"),
              HasSubstr("outside its output"));
}

TEST_F(Verifier, CatchesAForwardPassThatWritesToAGradient) {
  auto module = mlir::parseSourceString<mlir::ModuleOp>(R"(
      !t = tensor<64xf32>
      module attributes {graph.arena = 512} {
        func.func @main(%x: !t) -> (!t, !t {graph.gradient = "input"}) {
          %0 = graph.scan sum %x dim 0 {graph.place = array<i64: 1, 0>} : !t
          %1 = graph.scan sum %0 dim 0 {graph.place = array<i64: 0, 0>} : !t
          graph.backward
          %2 = graph.scan sum %x dim 0 {graph.place = array<i64: 1, 0>} : !t
          return %1, %2 : !t, !t
        }
      })",
                                                        &context);
  auto buffers = Buffers::analyze(*graph::getMainBody(*module), Target());
  EXPECT_TRUE(failed(verifyAllocation(*module, *buffers)));
  EXPECT_THAT(errors, HasSubstr("only the backward pass"));
}

TEST_F(Verifier, CatchesAResultThatSlidesTooClose) {
  auto module = mlir::parseSourceFile<mlir::ModuleOp>(
      EXAMPLES "/../test/Compiler/Chunk/slide.mlir", &context);
  PipelineOptions options;
  options.maxMemory = "1.2MiB";
  options.device = rt::Device::Cpu;
  llvm::cantFail(runPipeline(*module, options));
  module->walk([&](graph::ScanOp input) {
    input->setAttr("graph.place",
                   mlir::DenseI64ArrayAttr::get(&context, {-1, 0}));
  });
  auto buffers =
      Buffers::analyze(*graph::getMainBody(*module), Target::of(*module));
  EXPECT_TRUE(failed(verifyAllocation(*module, *buffers)));
  EXPECT_THAT(errors, HasSubstr("overlaps"));
}
