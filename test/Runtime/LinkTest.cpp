//===- LinkTest.cpp - Tests of transfers on a GPU -------------------------===//

#include "Runtime/Backend/Slices.h"
#include "Streamed.h"

#include <cuda_runtime_api.h>

#include <deque>
#include <future>
#include <random>

namespace autochunk::test {
namespace {

#define EXPECT_CUDA(call) EXPECT_EQ(call, cudaSuccess)

using Numbers = std::vector<int64_t>;

/// Whether the copy streams are delayed.
class Link : public testing::TestWithParam<bool> {
protected:
  void SetUp() override {
    if (int count = 0; cudaGetDeviceCount(&count) != cudaSuccess || count == 0)
      GTEST_SKIP() << "needs an NVIDIA GPU";
    setenv("AUTOCHUNK_CUDA_DELAY_COPIES", GetParam() ? "300" : "0", 1);
    setenv("AUTOCHUNK_CACHE_DIR", temporary.getPath().c_str(), 1);
    unsetenv("AUTOCHUNK_PINNING");
    streamed.manifest.target = {Device::Cuda, 80, {}};
    // The ring goes round many times, and its pieces end inside rows.
    streamed.manifest.stagingBytes = 1000 * kKiB;
  }

  static Backend &getGpu() { return getBackend(Device::Cuda, 0); }

  static Pin pin(const Numbers &numbers, int64_t begin = 0, int64_t end = -1) {
    return getGpu().pin(&numbers[begin],
                        ((end < 0 ? numbers.size() : end) - begin) * 8);
  }

  /// A stream, and the memory of its calls.
  struct Lane {
    explicit Lane(Model &model)
        : model(model), x(model.getManifest().inputs[0].type.getNumElements()),
          y(x.size()), arena(getGpu(), {&model.getManifest().arenaBytes, 1}) {}
    ~Lane() { cudaStreamDestroy(stream); }

    void enqueue(const void *input = nullptr, Profile *profile = nullptr) {
      input = input ? input : x.data();
      void *output = y.data();
      model.run({&input, 1, &output, 1, nullptr, 0, arena.getPointers()[0],
                 static_cast<size_t>(arena.getBytes()), stream},
                profile);
    }

    void shuffle() {
      for (int64_t &number : x)
        number = int(random() % 1000);
    }

    Model &model;
    Numbers x, y;
    DeviceBuffers arena;
    cudaStream_t stream = static_cast<cudaStream_t>(getGpu().createStream());
    std::minstd_rand random{reinterpret_cast<uintptr_t>(stream)};
  };

  void expectRight(Lane &lane) {
    EXPECT_CUDA(cudaStreamSynchronize(lane.stream));
    EXPECT_TRUE(streamed.isRight(lane.x.data(), lane.y.data()));
  }

  /// Several calls, each on other numbers.
  void expectWorks(Lane &lane) {
    for (int call = 0; call < 3; ++call) {
      lane.shuffle();
      lane.enqueue();
      expectRight(lane);
    }
  }

  TemporaryFolder temporary;
  Streamed streamed{{5, 48, 999}, /*columns=*/8};
};

INSTANTIATE_TEST_SUITE_P(, Link, testing::Bool());

TEST_P(Link, FollowsMemoryAsItIsPinnedAndUnpinned) {
  Model model = streamed.open();
  Lane lane(model);
  for (int round = 0; round < 2; ++round) {
    expectWorks(lane);
    std::vector<Pin> pins = {pin(lane.x), pin(lane.y)};
    expectWorks(lane);
    pins.clear();
    pins = {pin(lane.x, 0, 100001), pin(lane.y, 100001)};
    expectWorks(lane);
    // These overlap the others, and each tensor is now several mappings.
    pins.insert(pins.end(), {pin(lane.x, 777), pin(lane.y)});
    expectWorks(lane);
    model.releaseHostMemory();
  }
  EXPECT_EQ(model.getPinningRefusal(), "");
}

TEST_P(Link, MemoryAndStreamsMayComeBackAtTheSameAddresses) {
  Model model = streamed.open();
  for (int round = 0; round < 4; ++round) {
    Lane lane(model);
    expectWorks(lane);
  }
}

TEST_P(Link, WorksWithoutPinning) {
  setenv("AUTOCHUNK_PINNING", "0", /*replace=*/1);
  for (int64_t stagingBytes : {kMiB, int64_t{0}}) {
    streamed.manifest.stagingBytes = stagingBytes;
    Model model = streamed.open();
    Lane lane(model);
    expectWorks(lane);
    EXPECT_THAT(model.getPinningRefusal(), HasSubstr("AUTOCHUNK_PINNING"));
  }
}

TEST_P(Link, ReadsAMappedFileAtAnyAlignment) {
  Model model = streamed.open();
  Lane lane(model);
  lane.shuffle();
  std::string_view bytes(reinterpret_cast<char *>(lane.x.data()),
                         lane.x.size() * 8);
  writeFile(temporary.getPath() / "x", "odd" + std::string(bytes));
  MappedFile file(temporary.getPath() / "x");
  const char *input = file.getBytes().data() + 3;
  EXPECT_THROW(getGpu().pin(input, std::ssize(bytes)), Error);
  lane.enqueue(input);
  expectRight(lane);
}

TEST_P(Link, TouchesHostMemoryInTheOrderOfTheStream) {
  Model model = streamed.open();
  Lane lane(model);
  expectWorks(lane);
  auto shuffleLate = [](void *lane) {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    static_cast<Lane *>(lane)->shuffle();
  };
  EXPECT_CUDA(cudaLaunchHostFunc(lane.stream, shuffleLate, &lane));
  lane.enqueue();
  expectRight(lane);
}

TEST_P(Link, ConcurrentCallsTakeTurnsWithTheHostArena) {
  Model model = streamed.open();
  std::deque<Lane> lanes;
  for (int i = 0; i < 4; ++i)
    lanes.emplace_back(model);
  std::vector<Pin> pins = {pin(lanes[0].x), pin(lanes[0].y)};
  std::deque<std::future<void>> threads;
  for (Lane &lane : lanes)
    threads.push_back(
        std::async(std::launch::async, [&] { expectWorks(lane); }));
  for (std::future<void> &thread : threads)
    thread.get();
}

TEST_P(Link, RunsInsideTheCallersGraph) {
  Model model = streamed.open();
  Lane lane(model), other(model);
  Pin held = pin(lane.x);
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  EXPECT_CUDA(
      cudaStreamBeginCapture(lane.stream, cudaStreamCaptureModeRelaxed));
  lane.enqueue();
  expectWorks(other);
  lane.enqueue();
  ASSERT_EQ(cudaStreamEndCapture(lane.stream, &graph), cudaSuccess);
  ASSERT_EQ(cudaGraphInstantiate(&executable, graph), cudaSuccess);
  EXPECT_CUDA(cudaGraphDestroy(graph));
  model.releaseHostMemory();
  for (int replay = 0; replay < 3; ++replay) {
    lane.shuffle();
    other.shuffle();
    EXPECT_CUDA(cudaGraphLaunch(executable, lane.stream));
    other.enqueue();
    expectRight(lane);
    expectRight(other);
  }
  EXPECT_CUDA(cudaGraphExecDestroy(executable));
}

TEST_P(Link, AProfileShowsTheWaits) {
  Model model = streamed.open();
  Lane lane(model);
  lane.shuffle();
  Profile profile;
  lane.enqueue(nullptr, &profile);
  expectRight(lane);
  for (const StepProfile &step : profile)
    EXPECT_EQ(step.isWait, step.operation == "wait");
  EXPECT_GT(profile.back().seconds, 0);
}

TEST_P(Link, AVeryLongCallTakesLittleDeviceMemory) {
  if (GetParam())
    GTEST_SKIP() << "it would take long";
  Manifest small = std::exchange(streamed, Streamed({2, 7000, 9}, 1)).manifest;
  streamed.manifest.target = small.target;
  Model model = streamed.open();
  Lane lane(model);
  std::vector<Pin> pins = {pin(lane.x), pin(lane.y)};
  int64_t free = getGpu().getFreeBytes();
  expectWorks(lane);
  EXPECT_LT(free - getGpu().getFreeBytes(), 32 * kMiB);
}

TEST_P(Link, MovesSlicesOfAnyShape) {
  const Slice slices[] = {{1, {}, {}},
                          {2, {3000}, {7}},
                          {4, {5, 6, 7}, {1000, 10, 1}},
                          {4, {5, 6, 7}, {1001, 10, 1}},
                          {2, {3, 4, 5, 600}, {90000, 9000, 900, 1}},
                          {8, {3, 40, 50}, {10000, 200, 3}},
                          {1, {2, 2, 100}, {int64_t{1} << 31, 200, 1}}};
  for (const Slice &slice : slices) {
    Rows rows(slice);
    int64_t reach = rows.getReach();
    if (reach > kMiB && GetParam())
      continue;
    HostPages from(reach, "a test"), to(reach, "a test");
    int64_t bytes = rows.getBytes();
    std::string expected(bytes, 0), actual = expected;
    std::ranges::generate(expected, std::minstd_rand(bytes));
    rows.forEachRun(0, bytes, [&](int64_t host, int64_t packed, int64_t size) {
      expected.copy(from.get() + host, size, packed);
    });
    DeviceBuffers device(getGpu(), {&bytes, 1});
    void *packed = device.getPointers()[0], *output = to.get();
    const void *input = from.get();
    auto executor = getGpu().createExecutor(
        [&](Context &context, const Arguments &) {
          context.upload(0, packed, input, slice, Start::InTurn);
          context.wait(0);
          context.download(0, output, packed, slice);
          context.wait(0);
        },
        {0, 64 * kKiB, {{0, reach}}, {}, {{0, reach}}});

    std::vector<Pin> pins;
    for (bool isPinned : {false, true}) {
      if (isPinned)
        pins = {getGpu().pin(input, reach), getGpu().pin(output, reach)};
      getGpu().fill(packed, 0, bytes);
      executor->run({{&input, 1}, {}, {&output, 1}}, nullptr, nullptr, {});
      getGpu().download(actual.data(), packed, bytes);
      EXPECT_TRUE(actual == expected) << &slice - slices << isPinned;
      EXPECT_EQ(std::memcmp(input, output, reach), 0) << &slice - slices;
      rows.forEachRun(0, bytes, [&](int64_t host, int64_t, int64_t size) {
        std::memset(to.get() + host, 0, size);
      });
    }
  }
}

TEST_P(Link, PinsSharePagesAndRespectOthers) {
  auto isPinned = [](const void *address) {
    cudaPointerAttributes attributes;
    EXPECT_CUDA(cudaPointerGetAttributes(&attributes, address));
    return attributes.type == cudaMemoryTypeHost;
  };
  Numbers numbers(10000);
  Pin first = pin(numbers, 10, 20), second = pin(numbers, 20, 30),
      both = pin(numbers, 15, 25);
  first.reset();
  second.reset();
  EXPECT_TRUE(isPinned(&numbers[15]) && isPinned(&numbers[24]));
  // Memory that only shares their page is still fit for a copy.
  int64_t bytes = 8000;
  DeviceBuffers device(getGpu(), {&bytes, 1});
  getGpu().upload(device.getPointers()[0], &numbers[30], bytes);
  both.reset();
  EXPECT_FALSE(isPinned(&numbers[15]));

  EXPECT_CUDA(cudaHostRegister(numbers.data(), 40000, 0));
  Pin all = pin(numbers);
  EXPECT_TRUE(isPinned(&numbers.back()));
  all.reset();
  EXPECT_FALSE(isPinned(&numbers.back()));
  EXPECT_CUDA(cudaHostUnregister(numbers.data()));
}

} // namespace
} // namespace autochunk::test
