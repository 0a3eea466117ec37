//===- Graphs.h - Replays calls as CUDA graphs ----------------------------===//

#ifndef AUTOCHUNK_LIB_RUNTIME_CUDA_GRAPHS_H
#define AUTOCHUNK_LIB_RUNTIME_CUDA_GRAPHS_H

#include "Driver.h"
#include "Runtime/Backend/CaptureGate.h"

#include <list>
#include <set>
#include <vector>

namespace autochunk::rt::cuda {

using Graph = Owned<cudaGraph_t, cudaGraphDestroy>;
using ExecutableGraph = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

/// Puts one call on the stream that it is given.
using Enqueue = std::function<void(cudaStream_t)>;

ExecutableGraph instantiate(const Graph &graph);

/// Has the graph that `stream` is capturing, and those that are made from it,
/// keep a copy of `token` for as long as they can run.
void retainInCapture(cudaStream_t stream, std::shared_ptr<void> token);

/// The graphs of one program's latest calls. A graph has a call's addresses
/// built in, and callers' allocators tend to cycle through a few sets of them.
///
/// An executable graph takes device memory. So a stream's first call makes all
/// that the stream adds, and later calls only update the least recently used.
class GraphCache {
public:
  using Addresses = std::vector<const void *>;

  explicit GraphCache(CaptureGate &gate) : gate(gate) {}

  /// Records what `enqueue` does, and runs none of it. Null if another thread
  /// waits for the device.
  Graph capture(const Enqueue &enqueue);

  /// Returns the graph of the call with these addresses, to run on `stream`.
  /// Null if it cannot be recorded now, or the device has no room for it.
  cudaGraphExec_t get(const Addresses &addresses, cudaStream_t stream,
                      const Enqueue &enqueue);

private:
  void grow(const Graph &graph, cudaStream_t stream);

  struct Entry {
    /// Empty until the entry is used.
    Addresses addresses;
    ExecutableGraph graph;
  };
  CaptureGate &gate;
  /// The most recently used is first.
  std::list<Entry> entries;
  std::set<cudaStream_t> streams;
  /// The caller's stream might be the legacy default, which cannot capture.
  OwnedStream recorder = createStream();
};

} // namespace autochunk::rt::cuda

#endif // AUTOCHUNK_LIB_RUNTIME_CUDA_GRAPHS_H
