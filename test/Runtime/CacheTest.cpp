//===- CacheTest.cpp - Tests of the disk cache ----------------------------===//

#include "Runtime/System/Cache.h"
#include "Fixture.h"

#include <thread>

namespace autochunk::test {
namespace {

class Cache : public FolderTest {
protected:
  Cache() {
    setenv("AUTOCHUNK_CACHE_DIR", cache.c_str(), /*replace=*/1);
    setenv("AUTOCHUNK_CACHE_SIZE", "1MB", /*replace=*/1);
  }
  ~Cache() override {
    unsetenv("AUTOCHUNK_CACHE_DIR");
    unsetenv("AUTOCHUNK_CACHE_SIZE");
  }

  static std::string getName(int number) {
    return "0123456789abcdef" + std::to_string(number);
  }

  const Path cache = folder / "cache";
  const std::string kernel = std::string(300'000, 'k');
};

TEST_F(Cache, TheLeastRecentlyUsedEntryGoesFirst) {
  Path choices = getCacheFolder() / "engines" / "gpu.tsv";
  fs::create_directory(choices.parent_path());
  writeFile(choices, "problem\twinner\n");
  auto time = fs::last_write_time(choices) - std::chrono::hours(1);
  fs::last_write_time(choices, time);
  for (int number : {0, 1, 2}) {
    addKernel(getName(number), kernel);
    fs::last_write_time(cache / "kernels" / getName(number),
                        time += std::chrono::minutes(1));
  }
  EXPECT_TRUE(fs::exists(choices));
  EXPECT_TRUE(findKernel(getName(0)) == kernel);

  addKernel(getName(3), kernel);
  EXPECT_FALSE(fs::exists(choices));
  EXPECT_FALSE(findKernel(getName(1)));
  EXPECT_TRUE(findKernel(getName(0)) && findKernel(getName(3)));
}

TEST_F(Cache, ADamagedKernelIsAMiss) {
  for (int size : {0, 5, 1000}) {
    addKernel(getName(0), kernel);
    fs::resize_file(cache / "kernels" / getName(0), size);
    EXPECT_FALSE(findKernel(getName(0)));
  }
}

TEST_F(Cache, StaysBoundedWhileItIsFilledAndEmptiedAtOnce) {
  {
    std::vector<std::jthread> users;
    for (int first : {0, 5, 10})
      users.emplace_back([&, first] {
        for (int number = first; number < first + 20; ++number) {
          addKernel(getName(number), kernel);
          EXPECT_TRUE(findKernel(getName(number)).value_or(kernel) == kernel);
          if (std::error_code ignored; number == 12)
            fs::remove_all(cache, ignored);
        }
      });
  }
  EXPECT_LE(listFolder(cache / "kernels").size(), 3);
}

} // namespace
} // namespace autochunk::test
