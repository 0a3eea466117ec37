//===- ApiTest.cpp - Tests of the C API -----------------------------------===//

#include "Runtime/Tensors/Safetensors.h"
#include "Streamed.h"

#include <array>
#include <cmath>
#include <malloc.h>
#include <thread>

namespace autochunk::test {
namespace {

/// The memory of one call.
struct Call {
  Call() = default;
  Call(const Call &) = delete;

  alignas(256) std::array<float, 6> x = {1, 0, 0, 1, 1, 1};
  alignas(256) int64_t row = 1;
  alignas(256) std::array<float, 2> y = {};
  alignas(256) std::array<float, 128> arena = {};
  std::array<const void *, 2> inputs = {x.data(), &row};
  std::array<void *, 1> outputs = {y.data()};
  autochunk_call call = {inputs.data(), 2, outputs.data(), 1,
                         nullptr,       0, arena.data(),   sizeof arena,
                         nullptr};
};

using ModelHandle =
    std::unique_ptr<autochunk_model, void (*)(autochunk_model *)>;

#define EXPECT_STATUS(expression, status, text)                                \
  EXPECT_EQ(expression, status);                                               \
  EXPECT_THAT(autochunk_last_error(), HasSubstr(text))

class Api : public FolderTest {
protected:
  Api() { writeModel(modelPath); }

  autochunk_status open() {
    autochunk_model *opened = nullptr;
    autochunk_status status =
        autochunk_model_open(modelPath.c_str(), 0, &opened);
    EXPECT_EQ(opened != nullptr, status == AUTOCHUNK_OK);
    model.reset(opened);
    return status;
  }

  void load() {
    ASSERT_EQ(open(), AUTOCHUNK_OK) << autochunk_last_error();
    ASSERT_EQ(autochunk_model_load_weights(model.get(), nullptr), AUTOCHUNK_OK);
  }

  autochunk_status run(Call &call) {
    return autochunk_model_run(model.get(), &call.call);
  }

  void expectWorks() {
    Call call;
    EXPECT_EQ(run(call), AUTOCHUNK_OK) << autochunk_last_error();
    EXPECT_THAT(call.y, ElementsAre(9, 12));
  }

  ModelHandle model{nullptr, autochunk_model_close};
};

TEST_F(Api, StreamsWeightsFromTheirFile) {
  Streamed streamed;
  std::swap(streamed.manifest.inputs, streamed.manifest.weights);
  streamed.schedule.buffers[Streamed::kX].space = Space::Weight;
  writeModel(modelPath, streamed.schedule, streamed.manifest);
  std::vector<int64_t> x(120, 3), y(120);
  writeSafetensors(modelPath / files::kWeights,
                   {{"x", {streamed.manifest.weights[0].type, x.data()}}});
  load();
  fs::remove(modelPath / files::kWeights);
  EXPECT_TRUE(
      autochunk_model_tensor_is_on_host(model.get(), AUTOCHUNK_WEIGHT, 0));
  EXPECT_FALSE(
      autochunk_model_tensor_is_on_host(model.get(), AUTOCHUNK_INPUT, 0));
  EXPECT_EQ(autochunk_model_host_bytes(model.get()), 64 * kMiB + 960);
  EXPECT_EQ(autochunk_model_pinning_refusal(model.get()), nullptr);

  alignas(256) char arena[1024];
  void *output = y.data();
  autochunk_call call = {nullptr, 0,     &output,      1,      nullptr,
                         0,       arena, sizeof arena, nullptr};
  for (int round = 0; round < 2; ++round) {
    y.back() = 0;
    EXPECT_EQ(autochunk_model_run(model.get(), &call), AUTOCHUNK_OK);
    EXPECT_TRUE(Streamed().isRight(x.data(), y.data()));
    EXPECT_EQ(autochunk_model_release_host_memory(model.get()), AUTOCHUNK_OK);
  }
}

TEST_F(Api, SaysWhenPinningIsRefused) {
  char memory[8];
  autochunk_pin *pin = nullptr;
  EXPECT_EQ(autochunk_pin_memory(AUTOCHUNK_CPU, 0, memory, 8, &pin),
            AUTOCHUNK_OK);
  autochunk_unpin_memory(pin);
  EXPECT_STATUS(autochunk_pin_memory(AUTOCHUNK_CPU, 0, nullptr, 8, &pin),
                AUTOCHUNK_INVALID_ARGUMENT, "`memory` is null");
  setenv("AUTOCHUNK_PINNING", "0", /*replace=*/1);
  EXPECT_STATUS(autochunk_pin_memory(AUTOCHUNK_CPU, 0, memory, 8, &pin),
                AUTOCHUNK_UNAVAILABLE, "cannot pin");
  unsetenv("AUTOCHUNK_PINNING");
  EXPECT_EQ(pin, nullptr);
}

TEST_F(Api, DescribesTheModel) {
  ASSERT_EQ(open(), AUTOCHUNK_OK);
  EXPECT_EQ(autochunk_model_target(model.get()), AUTOCHUNK_CPU);
  EXPECT_EQ(autochunk_model_arena_bytes(model.get()), 512);
  EXPECT_EQ(autochunk_model_num_tensors(model.get(), AUTOCHUNK_INPUT), 2);
  autochunk_tensor_info info;
  ASSERT_EQ(
      autochunk_model_tensor_info(model.get(), AUTOCHUNK_WEIGHT, 0, &info),
      AUTOCHUNK_OK);
  EXPECT_STREQ(info.name, "w");
  EXPECT_EQ(info.dtype, AUTOCHUNK_F32);
  EXPECT_EQ(info.bytes, 24);
  EXPECT_EQ(Shape(info.shape, info.shape + info.rank), (Shape{3, 2}));
  EXPECT_EQ(Shape(info.order, info.order + info.rank), (Shape{1, 0}));
  EXPECT_STATUS(
      autochunk_model_tensor_info(model.get(), AUTOCHUNK_WEIGHT, 1, &info),
      AUTOCHUNK_INVALID_ARGUMENT, "no tensor 1");
}

TEST_F(Api, BorrowsWeights) {
  ASSERT_EQ(open(), AUTOCHUNK_OK);
  Call call;
  EXPECT_STATUS(run(call), AUTOCHUNK_INVALID_ARGUMENT, "no weights");
  alignas(16) std::array<float, 6> columns = {1, 1, 1, 2, 2, 2};
  const void *weight = columns.data();
  call.call.weights = &weight;
  call.call.num_weights = 1;
  ASSERT_EQ(run(call), AUTOCHUNK_OK);
  EXPECT_THAT(call.y, ElementsAre(3, 6));
  columns[0] = 11;
  ASSERT_EQ(run(call), AUTOCHUNK_OK);
  EXPECT_THAT(call.y, ElementsAre(13, 6));
}

TEST_F(Api, RefusesBadCalls) {
  load();
  const std::pair<void (*)(Call &), const char *> cases[] = {
      {[](Call &c) { c.call.num_inputs = 1; }, "has 2 input(s)"},
      {[](Call &c) { c.call.outputs = nullptr; }, "outputs is null"},
      {[](Call &c) { c.call.arena_bytes = 511; }, "the model needs 512"},
      {[](Call &c) { c.call.arena = nullptr; }, "the arena is null"},
      {[](Call &c) { c.inputs[1] = nullptr; }, "input 'row' is null"},
      {[](Call &c) { c.inputs[0] = &c.x[1]; }, "'x' is not aligned to 16"},
      {[](Call &c) { c.outputs[0] = &c.x[4]; }, "'y' is not aligned to 256"},
      {[](Call &c) { c.outputs[0] = c.x.data(); }, "'x' overlaps output 'y'"},
      {[](Call &c) { c.outputs[0] = &c.arena[64]; }, "overlaps the arena"}};
  for (const auto &[spoil, message] : cases) {
    Call call;
    spoil(call);
    EXPECT_STATUS(run(call), AUTOCHUNK_INVALID_ARGUMENT, message);
  }
  EXPECT_STATUS(autochunk_model_run(model.get(), nullptr),
                AUTOCHUNK_INVALID_ARGUMENT, "`call` is null");
  Call good;
  for (unsigned flags : {AUTOCHUNK_FORWARD | AUTOCHUNK_BACKWARD, 16})
    EXPECT_STATUS(autochunk_model_call(model.get(), &good.call, flags),
                  AUTOCHUNK_INVALID_ARGUMENT, "the flags");
  EXPECT_STATUS(autochunk_model_check(nullptr), AUTOCHUNK_INVALID_ARGUMENT,
                "`model` is null");
  expectWorks();
}

TEST_F(Api, IndexOutOfRangeFailsOnlyItsOwnCall) {
  load();
  Call call;
  call.row = 2;
  EXPECT_STATUS(run(call), AUTOCHUNK_INDEX_OUT_OF_RANGE, "in picker");
  EXPECT_EQ(autochunk_model_check(model.get()), AUTOCHUNK_OK);
  expectWorks();
}

TEST_F(Api, KeepsItsWeightsIfOthersDoNotLoad) {
  load();
  Path path = folder / "short.safetensors";
  writeFile(path, read(modelPath / files::kWeights).substr(0, 50));
  EXPECT_STATUS(autochunk_model_load_weights(model.get(), path.c_str()),
                AUTOCHUNK_INVALID_FILE, "short.safetensors: truncated");
  expectWorks();
}

TEST_F(Api, RefusesDamagedModels) {
  fs::resize_file(modelPath / files::kKernels, 4096);
  EXPECT_STATUS(open(), AUTOCHUNK_INVALID_FILE, "kernels.bin is truncated");
  Path schedule = modelPath / files::kSchedule;
  writeFile(schedule, replace(read(schedule), "\"k\":3", "\"k\":4"));
  EXPECT_STATUS(open(), AUTOCHUNK_INVALID_FILE,
                "schedule.json is truncated, or does not belong");
  fs::remove(modelPath / files::kManifest);
  EXPECT_STATUS(open(), AUTOCHUNK_INVALID_FILE, "is not a compiled model");
  fs::remove_all(modelPath);
  EXPECT_STATUS(open(), AUTOCHUNK_IO_ERROR, "No such file");
}

TEST_F(Api, RefusesAModelForAnotherMachine) {
  Manifest manifest = getManifest();
  manifest.target.cpuFeatures = {"avx9000"};
  writeModel(modelPath, getSchedule(), manifest);
  EXPECT_STATUS(open(), AUTOCHUNK_INCOMPATIBLE, "compiled for avx9000");
}

TEST_F(Api, ReplacedModelRunsItsOwnCode) {
  load();
  ModelHandle old = std::move(model);
  writeModel(modelPath, getForgetfulSchedule());
  load();
  Call call;
  ASSERT_EQ(run(call), AUTOCHUNK_OK);
  EXPECT_THAT(call.y, ElementsAre(0, 0));
  model = std::move(old);
  expectWorks();
}

TEST_F(Api, ThreadsShareAModel) {
  load();
  std::vector<std::jthread> threads;
  for (int64_t row : {0, 1, 2, 1})
    threads.emplace_back([this, row] {
      Call call;
      call.row = row;
      for (int i = 0; i < 500; ++i) {
        ASSERT_EQ(run(call),
                  row == 2 ? AUTOCHUNK_INDEX_OUT_OF_RANGE : AUTOCHUNK_OK);
        ASSERT_EQ(call.y[0], row == 1 ? 9 : 1);
      }
    });
}

TEST_F(Api, CallsAndReloadsLeakNothing) {
  auto cycle = [&](int times) {
    for (int i = 0; i < times; ++i) {
      load();
      for (int call = 0; call < 100; ++call)
        expectWorks();
      model.reset();
    }
    return std::pair(
        static_cast<double>(mallinfo2().uordblks),
        std::distance(fs::directory_iterator("/proc/self/fd"), {}));
  };
  auto [bytesBefore, filesBefore] = cycle(20);
  auto [bytesAfter, filesAfter] = cycle(100);
  // The allocator's caches count as used, and vary a little.
  EXPECT_NEAR(bytesAfter, bytesBefore, 8192);
  EXPECT_EQ(filesAfter, filesBefore);
}

} // namespace
} // namespace autochunk::test
