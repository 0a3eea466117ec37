//===- OverlapTest.cpp - Early uploads and kept weights -------------------===//

#include "autochunk/Planning/Overlap.h"
#include "autochunk/Planning/Packing.h"

#include <gmock/gmock.h>

#include <random>

using namespace autochunk;

constexpr int64_t kWeight = 1000;
constexpr size_t kLayers = 40;

/// Each layer uploads its weight, waits for it and works for a second.
static Itinerary makeLayers(double uploadSeconds) {
  Itinerary itinerary;
  for (size_t layer = 0; layer < kLayers; ++layer) {
    itinerary.crossings.push_back({/*isUpload=*/true,
                                   kWeight,
                                   uploadSeconds,
                                   3 * layer,
                                   3 * layer + 1,
                                   0,
                                   {},
                                   layer});
    for (double seconds : {0, 0, 1})
      itinerary.legs.push_back({seconds, false, kWeight});
  }
  return itinerary;
}

TEST(Overlap, RoomForOneMoreWeightHidesTheShorterOfLinkAndWork) {
  for (double upload : {0.5, 3.0}) {
    Itinerary itinerary = makeLayers(upload);
    itinerary.overlapWithin(2 * kWeight - 1);
    EXPECT_EQ(itinerary.play().seconds, kLayers * (upload + 1));
    itinerary.overlapWithin(2 * kWeight);
    EXPECT_EQ(itinerary.play().seconds,
              kLayers * std::max(upload, 1.0) + std::min(upload, 1.0));
  }
}

TEST(Overlap, TrimmingFreesMemoryAndCostsNoTime) {
  Itinerary late = makeLayers(0.5), early = late;
  early.overlapWithin(kLayers * kWeight);
  double seconds = early.play().seconds;
  early.trim(late);
  EXPECT_EQ(early.play().seconds, seconds);
  for (const Crossing &crossing : early.crossings)
    EXPECT_LE(crossing.wait - crossing.start, 3U);
}

TEST(Overlap, KeptWeightsAreSpreadSoThatTheLinkNeverIdles) {
  Keeping keeping = chooseKept(makeLayers(3), Shape(kLayers, kWeight), kWeight,
                               22 * kWeight, INT64_MAX);
  EXPECT_GE(keeping.weights.size(), 19U);
  EXPECT_LE(keeping.seconds,
            3 * static_cast<double>(kLayers - keeping.weights.size()) + 3);
}

TEST(Overlap, AnUploadNeverPassesTheDownloadThatItReads) {
  Itinerary itinerary{std::vector<Leg>(20, {1, false, 1}),
                      {{/*isUpload=*/false, 1, 100, 0, 1, 15},
                       {/*isUpload=*/true, 1, 1, 15, 16, 0, /*source=*/0}}};
  // The download is first held only briefly, and then for as long as it likes.
  itinerary.overlap(
      [](size_t crossing, size_t wanted) { return crossing ? wanted : 3; });
  itinerary.overlap([](size_t, size_t wanted) { return wanted; });
  EXPECT_EQ(itinerary.crossings[0].wait, 3U);
  EXPECT_EQ(itinerary.crossings[1].start, 3U);
}

TEST(Prolong, KeepsBlocksApartAndWithinCapacity) {
  std::mt19937 random(5); // NOLINT(bugprone-random-generator-seed)
  size_t gained = 0;
  for (int trial = 0; trial < 30; ++trial) {
    std::vector<Lifetime> blocks;
    for (int step = 10; step < 70; ++step)
      blocks.push_back({static_cast<int64_t>(1 + random() % 9000), step,
                        step + static_cast<int>(random() % 4)});
    Packing packing = pack(blocks, {}, 64);
    int64_t capacity = packing.arenaBytes + int64_t{500} * trial;
    for (size_t block = 0; block < blocks.size(); block += 2)
      gained += prolong(
          blocks, packing, block, 10,
          [own = blocks[block]](size_t early) {
            return Lifetime{own.bytes, own.first - static_cast<int>(early),
                            own.last};
          },
          capacity, 64);
    ASSERT_LE(packing.arenaBytes, capacity);
    for (auto [i, a, here] : llvm::enumerate(blocks, packing.places)) {
      ASSERT_LE(here.offset + a.bytes, packing.arenaBytes);
      for (auto [j, b, there] : llvm::enumerate(blocks, packing.places))
        ASSERT_TRUE(i == j || a.last < b.first || b.last < a.first ||
                    here.offset + a.bytes <= there.offset ||
                    there.offset + b.bytes <= here.offset);
    }
  }
  EXPECT_GT(gained, 1000U);
}
