//===- Link.cpp - Runs a call's transfers beside its steps ----------------===//

#include "Link.h"

#include "Graphs.h"
#include "Kernels/Kernels.h"
#include "Pins.h"

#include <charconv>

namespace autochunk::rt::cuda {

static int readDelay() {
  std::string_view text = getSetting("AUTOCHUNK_CUDA_DELAY_COPIES");
  int microseconds = 0;
  if (std::from_chars(text.begin(), text.end(), microseconds).ptr !=
          text.end() ||
      microseconds < 0)
    throw Error(AUTOCHUNK_INVALID_ARGUMENT,
                "AUTOCHUNK_CUDA_DELAY_COPIES must be a number of microseconds, "
                "not '",
                text, "'");
  return microseconds;
}

LinkResources::LinkResources() : delayMicroseconds(readDelay()) {}

/// Which capture the stream is in, if any.
static std::optional<uint64_t> getCapture(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  check(cudaStreamGetCaptureInfo(stream, &status, &id), "use the stream");
  if (status == cudaStreamCaptureStatusNone)
    return std::nullopt;
  return id;
}

cudaStream_t LinkResources::findStream(cudaStream_t beside, size_t role) {
  for (const OwnedStream &stream : streams[role])
    if (auto capture = getCapture(stream.get());
        !capture || capture == getCapture(beside))
      return stream.get();
  return streams[role].emplace_back(createStream()).get();
}

//===----------------------------------------------------------------------===//
// Order
//===----------------------------------------------------------------------===//

Link::Link(LinkResources &resources, cudaStream_t steps, Staging staging)
    : resources(resources), steps(steps), upRing{staging.up},
      downRing{staging.down} {}

Link::~Link() {
  try {
    for (Queue *queue : {&uploads, &downloads, &fills, &drains})
      if (queue->stream)
        check(cudaStreamWaitEvent(steps, mark(queue->stream).get()), "join");
  } catch (const std::exception &error) {
    // The stream or its capture is broken, and its next use says so.
    log(error.what());
  }
}

Link::Mark Link::mark(cudaStream_t stream) {
  std::vector<Event> &idle = resources.idleEvents;
  if (idle.empty())
    idle.push_back(createMarker());
  Mark result(idle.back().release(), {&idle});
  idle.pop_back();
  check(cudaEventRecord(result.get(), stream), "record an event");
  return result;
}

void Link::await(Queue &queue, const Mark &mark) {
  if (!queue.stream)
    queue.stream = resources.findStream(steps, queue.role);
  check(cudaStreamWaitEvent(queue.stream, mark.get()), "order a transfer");
}

/// Has the queue wait for all the steps so far.
void Link::catchUp(Queue &queue) {
  if (std::exchange(queue.seen, progress) != progress)
    await(queue, mark(steps));
}

void Link::delay(Queue &queue) {
  if (resources.delayMicroseconds > 0)
    check(launchDelay(resources.delayMicroseconds, queue.stream),
          "delay a transfer");
}

//===----------------------------------------------------------------------===//
// Staging
//===----------------------------------------------------------------------===//

std::pair<char *, Link::Mark> Link::Ring::take(int64_t bytes) {
  int64_t size = std::ssize(memory);
  if (next % size + bytes > size)
    next += size - next % size;
  int64_t position = std::exchange(next, next + ceilDiv(bytes, 256) * 256);
  Mark free;
  for (; !pieces.empty() && pieces.front().position + size < position + bytes;
       pieces.pop_front())
    free = std::move(pieces.front().endOfUse);
  pieces.push_back({position, nullptr});
  return {&memory[position % size], std::move(free)};
}

void Link::enqueueOnHost(Queue &queue, std::function<void()> job) {
  using Job = std::function<void()>;
  constexpr std::string_view kAction = "stage pageable memory";
  if (!isCapturing(steps)) {
    auto owned = std::make_unique<Job>(std::move(job));
    auto runOnce = [](void *job) {
      (*std::unique_ptr<Job>(static_cast<Job *>(job)))();
    };
    check(cudaLaunchHostFunc(queue.stream, runOnce, owned.get()), kAction);
    std::ignore = owned.release();
    return;
  }
  if (!capturedJobs)
    retainInCapture(steps, capturedJobs = std::make_shared<std::list<Job>>());
  check(cudaLaunchHostFunc(
            queue.stream, [](void *job) { (*static_cast<Job *>(job))(); },
            &capturedJobs->emplace_back(std::move(job))),
        kAction);
}

/// The `first` queue brings each piece into the ring, and the `second` takes it
/// on.
void Link::stage(const Sides &sides, Ring &ring, Queue &first, Queue &second) {
  bool isUp = sides.direction == Direction::Up;
  int64_t total = sides.rows.getBytes();
  for (int64_t begin = 0, end = 0; begin < total; begin = end) {
    end = std::min(begin + ring.getPieceBytes(), total);
    auto [piece, free] = ring.take(end - begin);
    Sides onHost{sides.direction, sides.host, piece, sides.rows},
        overLink{sides.direction, piece, sides.packed + begin,
                 Rows({end - begin, {}, {}})};
    auto enqueue = [&](Queue &queue, bool isOnHost) {
      if (isOnHost)
        enqueueOnHost(queue, [=] { copyOnHost(onHost, begin, end); });
      else
        enqueueCopy(overLink, queue.stream);
    };
    if (free)
      await(first, free);
    enqueue(first, isUp);
    await(second, mark(first.stream));
    enqueue(second, !isUp);
    ring.pieces.back().endOfUse = mark(second.stream);
  }
}

static bool isStaged(const Sides &sides, std::span<char> ring) {
  return !ring.empty() && !isPinned(sides.host, sides.rows.getReach());
}

//===----------------------------------------------------------------------===//
// Transfers
//===----------------------------------------------------------------------===//

void Link::upload(int64_t channel, const Sides &sides, Start start) {
  // The source is as ready as it was when the call began, unless a download has
  // written it. Waiting for other downloads would idle the link.
  const char *end = sides.host + sides.rows.getReach();
  bool isFresh = std::ranges::any_of(fresh, [&](std::span<const char> written) {
    return written.data() < end && sides.host < std::to_address(written.end());
  });
  bool staged = isStaged(sides, upRing.memory);
  if (isFresh)
    fresh.clear();
  if (isFresh ? staged || fills.stream : staged && !fills.stream)
    catchUp(fills);

  Channel &state = channels[channel];
  if (start == Start::Early && state.released && !isFresh)
    await(uploads, state.released);
  else
    catchUp(uploads);
  state.released.reset();
  delay(uploads);
  if (staged)
    stage(sides, upRing, fills, uploads);
  else
    enqueueCopy(sides, uploads.stream);
  state.done = mark(uploads.stream);
}

void Link::download(int64_t channel, const Sides &sides) {
  catchUp(downloads);
  delay(downloads);
  bool staged = isStaged(sides, downRing.memory);
  if (staged)
    stage(sides, downRing, downloads, drains);
  else
    enqueueCopy(sides, downloads.stream);
  Channel &state = channels[channel];
  state.done = mark((staged ? drains : downloads).stream);
  state.target = {sides.host, static_cast<size_t>(sides.rows.getReach())};
}

void Link::wait(int64_t channel) {
  Channel &state = channels[channel];
  if (!state.done)
    return;
  check(cudaStreamWaitEvent(steps, std::exchange(state.done, nullptr).get()),
        "wait for a transfer");
  if (!state.target.empty())
    fresh.push_back(std::exchange(state.target, {}));
  noteStep();
}

void Link::release(int64_t channel) {
  channels[channel].released = mark(steps);
}

} // namespace autochunk::rt::cuda
