//===- Graphs.cpp - Replays calls as CUDA graphs --------------------------===//

#include "Graphs.h"

#include <algorithm>

namespace autochunk::rt::cuda {

constexpr size_t kGraphsPerStream = 3, kMaxGraphs = 8 * kGraphsPerStream;

Graph GraphCache::capture(const Enqueue &enqueue) {
  check(cudaStreamBeginCapture(recorder.get(), cudaStreamCaptureModeRelaxed),
        "capture a call");
  cudaGraph_t graph = nullptr;
  try {
    enqueue(recorder.get());
  } catch (...) {
    if (cudaStreamEndCapture(recorder.get(), &graph) == cudaSuccess)
      cudaGraphDestroy(graph);
    cudaGetLastError();
    throw;
  }
  check(cudaStreamEndCapture(recorder.get(), &graph), "capture a call");
  return Graph(graph);
}

ExecutableGraph instantiate(const Graph &graph) {
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, graph.get()), "build a CUDA graph");
  return ExecutableGraph(executable);
}

cudaGraphExec_t GraphCache::get(const Addresses &addresses, cudaStream_t stream,
                                const Enqueue &enqueue) {
  auto entry = std::ranges::find(entries, addresses, &Entry::addresses);
  bool grows = entries.size() < kMaxGraphs && !streams.contains(stream);
  bool isNew = entry == entries.end();
  Graph graph = grows || isNew ? capture(enqueue) : nullptr;

  if (grows) {
    for (size_t i = 0; i < kGraphsPerStream; ++i) {
      entries.push_back({{}, instantiate(graph)});
      check(cudaGraphUpload(entries.back().graph.get(), stream),
            "upload a CUDA graph");
    }
    streams.insert(stream);
  }
  if (isNew) {
    // An update leaves alone the launches that are already in a stream.
    entry = std::prev(entries.end());
    entry->addresses.clear();
    cudaGraphExecUpdateResultInfo reason;
    if (!grows && cudaGraphExecUpdate(entry->graph.get(), graph.get(),
                                      &reason) != cudaSuccess) {
      cudaGetLastError();
      log("cannot update a CUDA graph (", reason.result, "); building another");
      entry->graph = instantiate(graph);
    }
    entry->addresses = addresses;
  }
  entries.splice(entries.begin(), entries, entry);
  return entry->graph.get();
}

} // namespace autochunk::rt::cuda
