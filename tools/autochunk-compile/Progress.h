//===- Progress.h - Signs of life from a long compile ---------------------===//

#ifndef AUTOCHUNK_TOOLS_AUTOCHUNK_COMPILE_PROGRESS_H
#define AUTOCHUNK_TOOLS_AUTOCHUNK_COMPILE_PROGRESS_H

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <thread>

namespace autochunk {

/// Says every few seconds what is going on, so a short compile prints nothing.
class Progress {
public:
  Progress(bool quiet, bool asJson) : asJson(asJson) {
    if (!quiet)
      reporter =
          std::jthread([this](const std::stop_token &stop) { report(stop); });
  }

  void begin(const char *nextPhase) { phase = nextPhase; }

private:
  void report(const std::stop_token &stop) {
    constexpr std::chrono::seconds kInterval(5);
    std::mutex mutex;
    std::unique_lock lock(mutex);
    std::condition_variable_any timer;
    auto isDone = [&] { return stop.stop_requested(); };
    for (auto elapsed = kInterval;
         !timer.wait_for(lock, stop, kInterval, isDone); elapsed += kInterval)
      std::fprintf(stderr,
                   asJson ? "{\"phase\": \"%s\", \"seconds\": %d}\n"
                          : "autochunk-compile: %s (%d s)\n",
                   phase.load(), static_cast<int>(elapsed.count()));
  }

  bool asJson;
  std::atomic<const char *> phase = "starting";
  std::jthread reporter;
};

} // namespace autochunk

#endif // AUTOCHUNK_TOOLS_AUTOCHUNK_COMPILE_PROGRESS_H
