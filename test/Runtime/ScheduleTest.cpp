//===- ScheduleTest.cpp - Tests of what a schedule can say ----------------===//

#include "Fixture.h"
#include "Runtime/Model/Model.h"
#include "Runtime/System/Json.h"
#include "autochunk/Runtime/Kernels/Interface.h"

#include <random>

namespace autochunk::test {
namespace {

class Schedules : public FolderTest {
protected:
  static TensorSlot getSlot(const char *name, const Shape &shape) {
    return {name, {DType::I64, shape}, shape.empty() ? Shape() : Shape{0}};
  }

  /// The buffers are the inputs, and then the outputs that are not tied.
  Model open(const Manifest &manifest, std::vector<Step> steps) {
    Schedule schedule{{{"divide", "divide", 0}}, {}, std::move(steps), {}};
    for (auto [space, slots] : {std::pair(Space::Input, manifest.inputs),
                                std::pair(Space::Output, manifest.outputs)})
      for (int64_t i = 0; i < std::ssize(slots); ++i)
        if (!slots[i].tiedTo)
          schedule.buffers.push_back({slots[i].name, space, i, 0, DType::I64,
                                      slots[i].type.getShape()});
    writeModel(modelPath, schedule, manifest);
    return {modelPath, 0};
  }

  static void run(Model &model, std::vector<const void *> inputs,
                  std::vector<void *> outputs) {
    model.run({inputs.data(), inputs.size(), outputs.data(), outputs.size(),
               nullptr, 0, nullptr, 0, nullptr});
  }

  /// `factor` times the first run-time value.
  static Affine timesValue(int64_t factor) {
    Affine affine;
    affine.factors = {factor};
    return affine;
  }

  alignas(256) int64_t numbers[4] = {7, 8, 9, 10};
  alignas(256) int64_t first[4] = {};
  alignas(256) int64_t second[4] = {};
};

TEST_F(Schedules, AStepHasSeveralResultsAndTakesARunTimeValue) {
  Manifest manifest;
  manifest.inputs = {getSlot("numbers", {4}), getSlot("divisor", {})};
  manifest.outputs = {getSlot("quotients", {4}), getSlot("remainders", {4})};
  manifest.values = {{/*input=*/1, /*least=*/1, /*most=*/5}};
  Model model = open(manifest, {{"", "divide",
                                 Launch{0,
                                        {{4, 1}, {1, 1}},
                                        {Address{2, 0}, Address{3, 0}},
                                        {Address{0, 0}, timesValue(1)}}}});
  int64_t divisor = 3;
  auto divide = [&] { run(model, {numbers, &divisor}, {first, second}); };
  divide();
  EXPECT_THAT(first, ElementsAre(2, 2, 3, 3));
  EXPECT_THAT(second, ElementsAre(1, 2, 0, 1));
  divisor = 4;
  divide();
  EXPECT_THAT(second, ElementsAre(3, 0, 1, 2));
  divisor = 0;
  EXPECT_THAT(divide, fails(AUTOCHUNK_INVALID_ARGUMENT,
                            "'divisor' is 0, but must be from 1 to 5"));
}

TEST_F(Schedules, ALibraryCallTakesASizeAtRunTime) {
  Manifest manifest;
  manifest.inputs = {getSlot("numbers", {4}), getSlot("length", {})};
  manifest.outputs = {getSlot("sums", {4})};
  manifest.values = {{1, 1, 4}};
  Step scan{"", "scan",
            Call{ScanProblem{DType::I64, 1, 4, 1, Combiner::Sum},
                 {{"length", timesValue(1)}},
                 {Address{0, 0}},
                 {Address{2, 0}},
                 {}}};
  Model model = open(manifest, {scan});
  int64_t length = 3;
  run(model, {numbers, &length}, {first});
  EXPECT_THAT(first, ElementsAre(7, 15, 24, 0));

  manifest.values = {{1, 1, 5}};
  EXPECT_THAT([&] { open(manifest, {scan}); },
              fails(AUTOCHUNK_INVALID_FILE, "cannot bind 'length'"));
}

TEST_F(Schedules, AResultIsTiedToAnArgument) {
  Manifest manifest;
  manifest.inputs = {getSlot("cache", {4}), getSlot("entry", {1}),
                     getSlot("position", {})};
  manifest.outputs = {getSlot("updated", {4})};
  manifest.values = {{2, 0, 3}};
  Step append{"", "copy", Copy{{1, 0}, {0, timesValue(1)}, sizeof(int64_t)}};
  EXPECT_THAT([&] { open(manifest, {append}); },
              fails(AUTOCHUNK_INVALID_FILE,
                    "writes buffer 'cache', which may only be read"));

  manifest.outputs[0].tiedTo = 0;
  Model model = open(manifest, {append});
  for (int64_t position : {1, 3})
    run(model, {first, numbers, &position}, {first});
  EXPECT_THAT(first, ElementsAre(0, 7, 0, 7));
  EXPECT_THAT(([&] { run(model, {first, numbers, second}, {second}); }),
              fails(AUTOCHUNK_INVALID_ARGUMENT, "must be one buffer"));
}

TEST_F(Schedules, PrintingKeepsEveryField) {
  std::string text = read(getInput("schedule.json"));
  EXPECT_EQ(Json::parse(Schedule::parse(text).print()), Json::parse(text));
}

TEST_F(Schedules, DamageIsNamed) {
  const std::tuple<const char *, const char *, const char *> cases[] = {
      {"\"k\": 3,", "",
       "forward[0].action.loop.body[0].action.call.problem.matmul has no 'k'"},
      {"\"k\": 3", "\"k\": 3.5", "matmul.k must be an integer"},
      {"\"batchRank\": 0", "\"batchRank\": 4294967296",
       "batchRank must be an integer"},
      {"[0, 0, 0, 0]", "[0]", "batch must be a list of 4"},
      {"\"kernel\": 0", "\"kernel\": 1",
       "gather step of picker names kernel 1, but there are 1"},
      {"\"buffer\": 5", "\"buffer\": -1", "names buffer -1"},
      {"\"number\": 1", "\"number\": 2", "buffer 'row' names input 2"},
      {"\"offset\": 256", "\"offset\": 504", "buffer 'product' does not fit"},
      {"\"end\": 2", "\"end\": 3", "reaches outside buffer 'x'"},
      {"[0, 2]", "[0, 2, 1]", "a variable that does not exist"},
      {"null, null", "null", "wrong number of operands"},
      {"\"grid\": [2", "\"grid\": [0", "has no threads"},
      {"\"buffer\": 4", "\"buffer\": 2", "writes buffer 'w'"}};
  const std::string text = read(getInput("schedule.json"));
  for (const auto &[from, to, message] : cases) {
    std::string damaged = replace(text, from, to);
    EXPECT_THAT([&] { Schedule::parse(damaged).verify(getManifest()); },
                fails(AUTOCHUNK_INVALID_FILE, message));
  }
}

TEST_F(Schedules, WhatANewerCompilerAddsIsRefused) {
  const std::string text = read(getInput("schedule.json"));
  for (auto [from, to] :
       {std::pair("\"launch\"", "\"novel\""),
        std::pair("{\"matmul\"", "{\"novel\""),
        std::pair("\"Arena\"", "\"novel\""), std::pair("\"f32\"", "\"novel\""),
        std::pair("\"k\": 3", "\"k\": 3, \"novel\": 1")}) {
    std::string newer = replace(text, from, to);
    EXPECT_THAT([&] { Schedule::parse(newer); },
                fails(AUTOCHUNK_INCOMPATIBLE, "has 'novel'"));
  }
}

TEST(Reciprocal, DividesEveryIndexExactly) {
  std::mt19937_64 random(1); // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 20000; ++trial) {
    uint64_t most = trial % 2 ? INT64_MAX : INT32_MAX;
    uint64_t divisor = std::max<uint64_t>(
        (trial % 3 ? random() & most : most / 2 + trial % 4) >>
            random() % (trial % 2 ? 63 : 31),
        2);
    auto by = kernels::Reciprocal::of(static_cast<int64_t>(divisor));
    for (uint64_t n : {most, most / divisor * divisor,
                       most / divisor * divisor - 1, random() & most}) {
      ASSERT_EQ(uint64_t(__uint128_t{n} * by.multiplier64 >> 64) >> by.shift,
                n / divisor);
      if (most == INT32_MAX) {
        ASSERT_EQ(n * by.multiplier32 >> 32 >> by.shift, n / divisor);
      }
    }
  }
}

} // namespace
} // namespace autochunk::test
