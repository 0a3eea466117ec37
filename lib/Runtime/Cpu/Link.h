//===- Link.h - Transfers, simulated at their worst -----------------------===//
//
// A transfer spoils its target as early as it may, and copies as late as it
// may, at the wait. So a schedule that would race on a GPU gives a wrong result
// here, every time.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CPU_LINK_H
#define AUTOCHUNK_LIB_RUNTIME_CPU_LINK_H

#include "Parallel.h"
#include "Runtime/Backend/Slices.h"

#include <cstring>
#include <map>

namespace autochunk::rt::cpu {

class Link {
public:
  void upload(int64_t channel, void *to, const void *host, const Slice &slice) {
    start(channel, {static_cast<char *>(to), static_cast<const char *>(host),
                    Rows(slice), /*isUpload=*/true});
  }

  void download(int64_t channel, void *host, const void *from,
                const Slice &slice) {
    start(channel, {static_cast<char *>(host), static_cast<const char *>(from),
                    Rows(slice), /*isUpload=*/false});
  }

  void wait(int64_t channel) {
    if (auto done = inFlight.extract(channel))
      done.mapped().forEachRun(std::memcpy);
  }

  /// Every floating-point type reads this as a NaN.
  static void poison(void *memory, int64_t bytes) {
    std::fill_n(static_cast<uint8_t *>(memory), bytes, 0xff);
  }

private:
  struct Pending {
    /// Calls `visit(to, from, bytes)`, on several threads.
    void forEachRun(auto &&visit) const {
      parallelFor(rows.getBytes(), kMiB, [&](int64_t begin, int64_t end) {
        rows.forEachRun(begin, end,
                        [&](int64_t host, int64_t packed, int64_t bytes) {
                          visit(to + (isUpload ? packed : host),
                                from + (isUpload ? host : packed), bytes);
                        });
      });
    }

    char *to;
    const char *from;
    Rows rows;
    bool isUpload;
  };

  void start(int64_t channel, Pending transfer) {
    transfer.forEachRun(
        [](char *to, const char *, int64_t bytes) { poison(to, bytes); });
    inFlight.insert_or_assign(channel, std::move(transfer));
  }

  std::map<int64_t, Pending> inFlight;
};

} // namespace autochunk::rt::cpu

#endif // AUTOCHUNK_LIB_RUNTIME_CPU_LINK_H
