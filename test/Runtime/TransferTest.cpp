//===- TransferTest.cpp - Tests of the rules for transfers ----------------===//

#include "Runtime/Backend/Machines.h"
#include "Runtime/Schedule/Claims.h"
#include "Runtime/System/Cache.h"
#include "Runtime/System/Json.h"
#include "Streamed.h"

#include <numeric>
#include <random>

namespace autochunk::test {
namespace {

bool givesTheResult(const Streamed &streamed) {
  std::vector<int64_t> x(streamed.manifest.inputs[0].type.getNumElements()),
      y(x.size());
  std::iota(x.begin(), x.end(), 1);
  Model model = streamed.open();
  DeviceBuffers arena(model.getBackend(), {&streamed.manifest.arenaBytes, 1});
  const void *input = x.data();
  void *output = y.data();
  model.run({&input, 1, &output, 1, nullptr, 0, arena.getPointers()[0],
             static_cast<size_t>(arena.getBytes()), nullptr});
  return streamed.isRight(x.data(), y.data());
}

auto verifying(const Streamed &streamed) {
  return [&] { streamed.schedule.verify(streamed.manifest); };
}

TEST(Transfers, SurviveBeingStored) {
  Streamed streamed;
  streamed.schedule = Schedule::parse(streamed.schedule.print());
  streamed.manifest = Manifest::parse(streamed.manifest.print());
  verifying(streamed)();
  EXPECT_TRUE(givesTheResult(streamed));
  EXPECT_EQ(streamed.manifest.stagingBytes, 64 * kMiB);
}

TEST(Transfers, AMissingWaitIsRejectedAndGivesAWrongResult) {
  const std::tuple<bool, int, const char *> cases[] = {
      {true, 1,
       "copy step uses buffer 'landing' before the wait for channel 0"},
      {true, 5, "uses buffer 'outbound' before the wait for channel 1"},
      {false, 2, "upload step uses buffer 'spill' before the wait"},
      {false, 4, "download step uses buffer 'whole' before the wait"},
      {false, 6, "the transfer on channel 1 is never waited for"}};
  for (auto [isInLoop, wait, message] : cases) {
    Streamed streamed;
    auto &steps = isInLoop ? streamed.getBody() : streamed.schedule.forward;
    steps.erase(steps.begin() + wait);
    EXPECT_THAT(verifying(streamed), fails(AUTOCHUNK_INVALID_FILE, message));
    EXPECT_FALSE(givesTheResult(streamed)) << message;
  }
}

TEST(Transfers, AReleaseThatComesTooSoonIsRejectedAndGivesAWrongResult) {
  Streamed streamed;
  std::swap(streamed.getBody()[2], streamed.getBody()[3]);
  EXPECT_THAT(verifying(streamed), fails(AUTOCHUNK_INVALID_FILE, "is early"));
  EXPECT_FALSE(givesTheResult(streamed));
}

TEST(Transfers, DamageIsNamed) {
  const std::tuple<const char *, const char *, const char *> cases[] = {
      {"[3,10]", "[3,11]", "reaches outside buffer 'x'"},
      {"[3,10]", "[0,10]", "moves no elements"},
      {"[40,1]", "[40]", "a stride for each size"},
      {"[40,1]", "[9,1]", "rows that overlap"},
      {"\"channel\":0", "\"channel\":-1", "channel out of range"},
      {"\"channel\":0", "\"channel\":7", "is early"},
      {"\"HostArena\"", "\"Arena\"", "not between the host and the device"},
      {"\"from\":{\"buffer\":3", "\"from\":{\"buffer\":0",
       "copy step uses buffer 'x', which is on the host"},
      {"\"to\":{\"buffer\":1", "\"to\":{\"buffer\":0",
       "writes buffer 'x', which may only be read"}};
  for (auto [from, to, message] : cases) {
    Streamed streamed;
    streamed.schedule =
        Schedule::parse(replace(streamed.schedule.print(), from, to));
    EXPECT_THAT(verifying(streamed), fails(AUTOCHUNK_INVALID_FILE, message));
  }
}

TEST(Transfers, AHostArenaThatDoesNotFitIsAnError) {
  Streamed streamed;
  streamed.manifest.hostArenaBytes = int64_t{1} << 50;
  EXPECT_THAT([&] { givesTheResult(streamed); },
              fails(AUTOCHUNK_OUT_OF_MEMORY, "bytes for the host arena"));
}

TEST(Claims, FindEveryOverlap) {
  std::mt19937 random(1); // NOLINT(bugprone-random-generator-seed)
  auto below = [&](int64_t end) -> int64_t { return int(random() % end); };
  auto draw = [&] {
    int64_t begin = below(30);
    return Span{below(2), begin, begin + below(8)};
  };
  Claims claims;
  for (int trial = 0; trial < 5000; ++trial) {
    claims.set(below(8), draw());
    claims.remove(below(8));
    Span span = draw();
    ASSERT_EQ(claims.findOverlap(span).has_value(),
              std::ranges::any_of(claims.getAll(), [&](const auto &claim) {
                return claim.second.overlaps(span);
              }));
  }
}

TEST(Machines, KeepTheDefaultsOfWhatIsLeftOut) {
  Machine expected = Machine::getDefault(Device::Cpu);
  expected.uploadBytesPerSecond = 1e9;
  EXPECT_EQ(Machine::parse(R"({"uploadBytesPerSecond": 1e9})", Device::Cpu),
            expected);
  EXPECT_EQ(Machine::parse(expected.print(), Device::Cuda), expected);
  for (auto [json, message] :
       {std::pair(R"({"speed": 1})", "has no 'speed'"),
        std::pair(R"({"halfFlops": 0})", "'halfFlops' must be a positive"),
        std::pair(R"({"halfFlops": "1"})", "'halfFlops' must be a positive"),
        std::pair("[]", "must be a JSON object")})
    EXPECT_THAT([&] { Machine::parse(json, Device::Cuda); },
                fails(AUTOCHUNK_INVALID_FILE, message));
}

using MachineCache = FolderTest;

TEST_F(MachineCache, IsStableAndForgetsABadMeasurement) {
  auto recall = [](double upload, bool isClean) {
    Machine measured;
    measured.uploadBytesPerSecond = upload;
    return recallOrMeasure("card",
                           [&] { return Measurement{measured, isClean}; })
        .uploadBytesPerSecond;
  };
  // Ends the entry's life, and returns the hours that it had left.
  auto expire = [] {
    Path path = listFolder(getCacheFolder() / "machines").at(0);
    Json entry = Json::parse(read(path));
    int64_t seconds = entry["expiry"].get<int64_t>() - std::time(nullptr);
    entry["expiry"] = 0;
    writeFile(path, entry.dump());
    return ceilDiv(seconds, 3600);
  };
  EXPECT_EQ(recall(3.14e9, /*isClean=*/false), 3.1e9);
  EXPECT_EQ(recall(20e9, true), 3.1e9);
  EXPECT_EQ(expire(), 1);
  EXPECT_EQ(recall(24.2e9, true), 24e9);
  EXPECT_EQ(expire(), 7 * 24);
  EXPECT_EQ(recall(25.3e9, true), 24e9);
  expire();
  EXPECT_EQ(recall(2e9, false), 24e9);
  writeFile(listFolder(getCacheFolder() / "machines").at(0), "{");
  EXPECT_EQ(recall(44e9, true), Machine().uploadBytesPerSecond);
}

} // namespace
} // namespace autochunk::test
