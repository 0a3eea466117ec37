//===- Link.h - Runs a call's transfers beside its steps ------------------===//
//
// Each direction has a stream, which events tie to that of the steps. All of it
// can be captured.
//
// Pinned memory is copied directly. Pageable memory goes in pieces through a
// pinned ring, which host functions on a second stream fill or drain. So it too
// is touched in stream order, and the calling thread never waits for it.
//
//===----------------------------------------------------------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CUDA_LINK_H
#define AUTOCHUNK_LIB_RUNTIME_CUDA_LINK_H

#include "Copies.h"
#include "HostMemory.h"

#include <deque>
#include <list>
#include <unordered_map>

namespace autochunk::rt::cuda {

/// The streams and events that one program's calls reuse. Not thread-safe.
class LinkResources {
public:
  LinkResources();

private:
  friend class Link;

  /// A stream stays in a capture until that ends, so another must serve the
  /// calls that are made meanwhile.
  cudaStream_t findStream(cudaStream_t beside, size_t role);

  /// By role.
  std::vector<OwnedStream> streams[4];
  std::vector<Event> idleEvents;
  /// How long each transfer is put off, so that tests can expose a race.
  int delayMicroseconds;
};

/// The transfers of one call. See Context for their meaning.
class Link {
public:
  Link(LinkResources &resources, cudaStream_t steps, Staging staging);
  Link(const Link &) = delete;
  /// The steps' stream waits for whatever is still in flight.
  ~Link();

  /// Says that something was put on the steps' stream.
  void noteStep() { ++progress; }

  void upload(int64_t channel, const Sides &sides, Start start);
  void download(int64_t channel, const Sides &sides);
  void wait(int64_t channel);
  void release(int64_t channel);

private:
  struct Recycle {
    void operator()(cudaEvent_t event) const { idle->emplace_back(event); }
    std::vector<Event> *idle;
  };
  /// A point in a stream.
  using Mark = std::unique_ptr<CUevent_st, Recycle>;

  struct Queue {
    size_t role;
    /// Null until it is used.
    cudaStream_t stream = nullptr;
    /// The `progress` that it has waited for.
    int64_t seen = 0;
  };

  /// Staging memory, handed out in a circle.
  struct Ring {
    /// Where the next piece goes, and the mark after which that is free, if
    /// any.
    std::pair<char *, Mark> take(int64_t bytes);
    /// A third, so that one piece is filled while another crosses the link.
    int64_t getPieceBytes() const { return std::ssize(memory) / 3 / 256 * 256; }

    std::span<char> memory;
    /// Positions keep counting from lap to lap.
    int64_t next = 0;
    struct Piece {
      int64_t position;
      Mark endOfUse;
    };
    std::deque<Piece> pieces = {};
  };

  struct Channel {
    Mark done, released;
    /// What a download in flight writes.
    std::span<const char> target;
  };

  Mark mark(cudaStream_t stream);
  void await(Queue &queue, const Mark &mark);
  void catchUp(Queue &queue);
  void delay(Queue &queue);
  void stage(const Sides &sides, Ring &ring, Queue &first, Queue &second);
  void enqueueOnHost(Queue &queue, std::function<void()> job);

  LinkResources &resources;
  cudaStream_t steps;
  int64_t progress = 1;
  Queue uploads{0}, downloads{1}, fills{2}, drains{3};
  Ring upRing, downRing;
  std::unordered_map<int64_t, Channel> channels;
  /// What the steps have waited for downloads to write, and uploads have not.
  std::vector<std::span<const char>> fresh;
  /// Those of a graph, which runs them many times.
  std::shared_ptr<std::list<std::function<void()>>> capturedJobs;
};

} // namespace autochunk::rt::cuda

#endif // AUTOCHUNK_LIB_RUNTIME_CUDA_LINK_H
