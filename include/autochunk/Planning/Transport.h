//===- Transport.h - Moving tensors, on the device and over the link ------===//

#ifndef AUTOCHUNK_PLANNING_TRANSPORT_H
#define AUTOCHUNK_PLANNING_TRANSPORT_H

#include "autochunk/Planning/Dataflow.h"

#include <map>

namespace autochunk {

/// What crosses the link, and how long each direction alone takes over it.
struct LinkUse {
  int64_t uploadBytes = 0, downloadBytes = 0;
  double uploadSeconds = 0, downloadSeconds = 0;

  void add(const LinkUse &other, double times = 1);
};

/// Between the host and the device. Rates are in bytes per second.
struct Link {
  double uploadRate, downloadRate, duplexRate, transferSeconds;

  /// One transfer of `bytes`, which lie on the host in this many `runs`.
  LinkUse upload(int64_t bytes, int64_t runs = 1) const;
  LinkUse download(int64_t bytes, int64_t runs = 1) const;
  /// The time of `use`, with both directions at work together.
  double getSeconds(const LinkUse &use) const;

private:
  double getSeconds(int64_t bytes, int64_t runs, double rate) const;
};

class Transport {
public:
  enum class Goal : uint8_t { Device, Spill, Output, Gradient };

  Transport(std::function<double(int64_t bytes)> getCopySeconds, Link link,
            int64_t cacheBytes = 0)
      : getCopySeconds(std::move(getCopySeconds)), link(link),
        cacheBytes(cacheBytes) {}
  Transport(const Transport &) = delete;

  /// The producer that moves a tensor like `source` to `goal`.
  const Producer *getMove(const Producer &source, Goal goal);

  /// The time of a copy on the device.
  const std::function<double(int64_t bytes)> getCopySeconds;
  const Link link;
  /// The size of the device's last cache.
  const int64_t cacheBytes;

private:
  std::map<std::tuple<Shape, unsigned, Goal>, Producer> moves;
};

} // namespace autochunk

#endif // AUTOCHUNK_PLANNING_TRANSPORT_H
