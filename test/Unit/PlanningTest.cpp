#include "autochunk/Planning/Limit.h"
#include "autochunk/Planning/Packing.h"
#include "autochunk/Planning/Rule.h"

#include <gmock/gmock.h>

#include <random>

using namespace autochunk;

TEST(Limit, ReadsEveryForm) {
  auto parse = [](const char *text) {
    return llvm::cantFail(Limit::parse(text));
  };
  EXPECT_EQ(parse("512MiB").bytes, 512 << 20);
  EXPECT_EQ(parse(" 512 mib ").bytes, 512 << 20);
  EXPECT_EQ(parse("1.5GB").bytes, 1'500'000'000);
  EXPECT_EQ(parse("4.35kB").bytes, 4350);
  EXPECT_EQ(parse("2g").bytes, int64_t{2} << 30);
  EXPECT_EQ(parse("1048576").bytes, 1 << 20);
  EXPECT_DOUBLE_EQ(parse("40%").share, 0.4);
  EXPECT_EQ(parse("MIN").kind, Limit::Kind::Min);
  EXPECT_EQ(parse("auto").kind, Limit::Kind::Auto);
}

TEST(Limit, RefusesWhatIsNotOne) {
  for (const char *text : {"-1", "0", "0%", "0.4", "1.2.3M", "1,5G",
                           "12 parsecs", "GiB", "nan", " ", "99999999999TB"})
    EXPECT_THAT(toString(Limit::parse(text).takeError()),
                testing::StartsWith("invalid memory limit"))
        << text;
}

TEST(IndexMap, ReflectionNeedsEachElementThatItMirrors) {
  constexpr int64_t kExtent = 7, kPadding = 6;
  IndexMap map{.extent = kExtent,
               .first = -kPadding,
               .last = -kPadding,
               .border = IndexMap::Border::Reflect};
  for (int64_t begin = 0; begin < kExtent + 2 * kPadding; ++begin)
    for (int64_t end = begin + 1; end <= kExtent + 2 * kPadding; ++end) {
      Interval needed = map.apply({begin, end});
      for (int64_t i = begin; i < end; ++i) {
        int64_t source =
            kExtent - 1 - std::abs(kExtent - 1 - std::abs(i - kPadding));
        ASSERT_TRUE(needed.begin <= source && source < needed.end)
            << begin << ":" << end;
      }
    }
}

TEST(Packing, BlocksThatLiveTogetherLieApart) {
  std::mt19937 random(2); // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 50; ++trial) {
    std::vector<Lifetime> blocks, outputs = {{20000, 40, 100}};
    for (int step = 0; step < 60; ++step)
      blocks.push_back({static_cast<int64_t>(1 + random() % 9000), step,
                        step + static_cast<int>(random() % 9)});
    // In some trials, tiny blocks that live long stack up above a huge one.
    blocks.push_back({trial % 2 ? 1 << 20 : 1, 0, 1});
    for (int step = 0; step < 3000; step += 100)
      blocks.push_back({static_cast<int64_t>(1 + random() % 200), step,
                        step + static_cast<int>(random() % 900)});
    Packing packing = pack(blocks, outputs, 64);
    ASSERT_GE(packing.arenaBytes, getLeastArenaBytes(blocks, outputs, {}));
    for (auto [i, a, here] : llvm::enumerate(blocks, packing.places)) {
      bool isInOutput = here.space == 0;
      ASSERT_EQ(here.offset % 64, 0);
      ASSERT_LE(here.offset + a.bytes,
                isInOutput ? outputs[0].bytes : packing.arenaBytes);
      ASSERT_TRUE(!isInOutput || a.last < outputs[0].first);
      for (auto [j, b, there] : llvm::enumerate(blocks, packing.places))
        ASSERT_TRUE(i == j || a.last < b.first || b.last < a.first ||
                    here.space != there.space ||
                    here.offset + a.bytes <= there.offset ||
                    there.offset + b.bytes <= here.offset);
    }
  }
}

TEST(Packing, AResultOverlapsOnlyItsInputAndKeepsItsLead) {
  std::mt19937 random(0); // NOLINT(bugprone-random-generator-seed)
  auto below = [&](int bound) { return static_cast<int>(random() % bound); };
  for (int trial = 0; trial < 200; ++trial) {
    // A chain of slides, some of which happen at once, among other blocks.
    std::vector<Lifetime> blocks;
    std::vector<Slide> slides;
    for (size_t i = 0; i < 5; ++i) {
      int first = 4 * static_cast<int>(i);
      blocks.push_back({500 + below(3000), first, first + 4 + below(6)});
      if (i > 0)
        slides.push_back({i, i - 1, below(500)});
    }
    for (int first = 0; first < 24; first += 2)
      blocks.push_back({1 + below(2000), first, first + below(9)});
    std::vector<Place> places = pack(blocks, {}, 64, slides).places;
    for (size_t i = 0; i < blocks.size(); ++i)
      for (size_t j = 0; j < i; ++j) {
        int64_t clearance =
            i < 5 && j == i - 1 ? slides[j].lead : blocks[i].bytes;
        ASSERT_TRUE(blocks[i].last < blocks[j].first ||
                    blocks[j].last < blocks[i].first ||
                    places[i].offset + clearance <= places[j].offset ||
                    places[j].offset + blocks[j].bytes <= places[i].offset);
      }
  }
}

TEST(Packing, AHundredThousandBlocksAreAliveAtOnce) {
  std::vector<Lifetime> blocks(100'000);
  for (int i = 0; i < 100'000; ++i)
    blocks[i] = {int64_t{64} << i % 7, i, 200'000 - i};
  EXPECT_EQ(pack(blocks, {}, 64).arenaBytes,
            getLeastArenaBytes(blocks, {}, {}));
}

TEST(Packing, AnOutputHoldsBlocksUntilItIsWritten) {
  Lifetime output{1024, 2, 3};
  EXPECT_EQ(pack({{1024, 0, 1}}, output, 64).arenaBytes, 0);
  EXPECT_EQ(pack({{1024, 0, 2}}, output, 64).arenaBytes, 1024);
}

TEST(Packing, ASlideStaysWithinTheOutputThatHoldsIt) {
  std::vector<Lifetime> blocks = {{1552, 0, 1}, {1552, 1, 2}};
  Lifetime output{1568, 3, 4};
  Packing packing = pack(blocks, output, 256, Slide{1, 0, 100});
  for (auto [block, place] : llvm::zip(blocks, packing.places))
    EXPECT_LE(place.offset + block.bytes,
              place.space == Place::kArena ? packing.arenaBytes : output.bytes);
}

TEST(Packing, TinyBlocksThatLiveInTurnShareAPlace) {
  EXPECT_EQ(pack({{1 << 20, 0, 1999}, {64, 0, 999}, {64, 1000, 1999}}, {}, 64)
                .arenaBytes,
            (1 << 20) + 64);
}
