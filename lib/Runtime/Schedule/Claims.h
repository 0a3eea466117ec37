//===- Claims.h - The memory that channels have to themselves -------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_SCHEDULE_CLAIMS_H
#define AUTOCHUNK_LIB_RUNTIME_SCHEDULE_CLAIMS_H

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>

namespace autochunk::rt {

/// Some bytes of one of a call's memories, which are numbered from 0.
struct Span {
  bool overlaps(const Span &other) const {
    return memory == other.memory &&
           std::max(begin, other.begin) < std::min(end, other.end);
  }
  bool contains(const Span &other) const {
    return memory == other.memory && begin <= other.begin && other.end <= end;
  }

  int64_t memory, begin, end;
};

/// At most one span for each channel. They may overlap. Finding that a span
/// meets none of them takes logarithmic time.
class Claims {
public:
  void set(int64_t channel, const Span &span) {
    remove(channel);
    spans[channel] = span;
    count(span, 1);
  }

  void remove(int64_t channel) {
    if (auto removed = spans.extract(channel))
      count(removed.mapped(), -1);
  }

  const std::map<int64_t, Span> &getAll() const { return spans; }

  /// A channel whose span overlaps this one.
  std::optional<int64_t> findOverlap(const Span &span) const {
    auto next = depths.upper_bound({span.memory, span.begin});
    if (std::prev(next)->second > 0 ||
        (next != depths.end() && next->first < Place(span.memory, span.end)))
      for (const auto &[channel, claimed] : spans)
        if (claimed.overlaps(span))
          return channel;
    return std::nullopt;
  }

private:
  /// A memory, and an offset in it.
  using Place = std::pair<int64_t, int64_t>;

  void count(const Span &span, int64_t change) {
    if (span.begin >= span.end)
      return;
    auto split = [&](Place place) {
      return depths.emplace(place, std::prev(depths.upper_bound(place))->second)
          .first;
    };
    auto first = split({span.memory, span.begin}),
         last = split({span.memory, span.end});
    for (auto depth = first; depth != last; ++depth)
      depth->second += change;
    for (auto edge : {last, first})
      if (std::prev(edge)->second == edge->second)
        depths.erase(edge);
  }

  std::map<int64_t, Span> spans;
  /// How many spans cover the memory from each place on. Neighbours differ.
  std::map<Place, int64_t> depths{{{-1, 0}, 0}};
};

} // namespace autochunk::rt

#endif // AUTOCHUNK_LIB_RUNTIME_SCHEDULE_CLAIMS_H
