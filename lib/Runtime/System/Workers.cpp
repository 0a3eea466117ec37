//===- Workers.cpp - Threads that share a short job -----------------------===//

#include "Workers.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <sched.h>
#include <system_error>
#include <thread>

namespace autochunk::rt {
namespace {

struct Batch {
  void help() {
    for (int64_t begin = 0; (begin = next.fetch_add(grain)) < count;) {
      job(begin, std::min(begin + grain, count));
      done += grain;
    }
  }

  int64_t count, grain;
  const std::function<void(int64_t, int64_t)> &job;
  std::atomic<int64_t> next = 0, done = 0;
};

class Workers {
public:
  Workers() {
    // One core is the caller's, and one is for whoever waits for the device.
    constexpr int kMostHelpers = 15;
    cpu_set_t cores = {};
    sched_getaffinity(0, sizeof cores, &cores);
    try {
      for (int i = std::min(CPU_COUNT(&cores) - 2, kMostHelpers); i > 0; --i)
        std::thread([this] { serve(); }).detach();
    } catch (const std::system_error &) {
      return; // Fewer will do.
    }
  }

  void offer(std::shared_ptr<Batch> batch) {
    std::unique_lock lock(mutex);
    latest = std::move(batch);
    ++offers;
    lock.unlock();
    offers.notify_all();
  }

private:
  [[noreturn]] void serve() {
    using Clock = std::chrono::steady_clock;
    // Jobs come in quick succession, and waking takes as long as one of them.
    constexpr std::chrono::microseconds kAlertness(300);
    for (uint32_t seen = 0;;) {
      for (auto end = Clock::now() + kAlertness;
           offers == seen && Clock::now() < end;)
        std::this_thread::yield();
      offers.wait(seen);
      std::unique_lock lock(mutex);
      seen = offers;
      std::shared_ptr<Batch> batch = latest;
      lock.unlock();
      batch->help();
    }
  }

  std::mutex mutex;
  std::shared_ptr<Batch> latest;
  std::atomic<uint32_t> offers = 0;
};

} // namespace

void shareWork(int64_t count, int64_t grain,
               const std::function<void(int64_t, int64_t)> &job) {
  if (count <= grain)
    return job(0, count);
  static auto &workers = *new Workers;
  std::shared_ptr<Batch> batch(new Batch{count, grain, job});
  workers.offer(batch);
  batch->help();
  while (batch->done < count)
    std::this_thread::yield();
}

} // namespace autochunk::rt
