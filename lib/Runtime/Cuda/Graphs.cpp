//===- Graphs.cpp - Replays calls as CUDA graphs --------------------------===//

#include "Graphs.h"

#include <algorithm>

namespace autochunk::rt::cuda {

constexpr size_t kGraphsPerStream = 3, kMaxGraphs = 8 * kGraphsPerStream;

Graph GraphCache::capture(const Enqueue &enqueue) {
  std::unique_lock pass = gate.tryToPass();
  if (!pass)
    return nullptr;
  check(cudaStreamBeginCapture(recorder.get(), cudaStreamCaptureModeRelaxed),
        "capture a call");
  std::exception_ptr failure;
  try {
    enqueue(recorder.get());
  } catch (...) {
    failure = std::current_exception();
  }
  cudaGraph_t raw = nullptr;
  cudaError_t status = cudaStreamEndCapture(recorder.get(), &raw);
  Graph graph(status == cudaSuccess ? raw : nullptr);
  cudaGetLastError();
  pass.unlock();

  if (status == cudaErrorStreamCaptureInvalidated) {
    log("a thread waits for the device without a pause; recording no more");
    gate.close();
    return nullptr;
  }
  if (failure)
    std::rethrow_exception(failure);
  check(status, "capture a call");
  return graph;
}

void retainInCapture(cudaStream_t stream, std::shared_ptr<void> token) {
  constexpr std::string_view kAction = "join the caller's graph";
  using Token = std::shared_ptr<void>;
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  cudaGraph_t graph = nullptr;
  check(cudaStreamGetCaptureInfo(stream, &status, /*id=*/nullptr, &graph),
        kAction);
  cudaUserObject_t object = nullptr;
  check(cudaUserObjectCreate(
            &object, new Token(std::move(token)),
            [](void *copy) { delete static_cast<Token *>(copy); },
            /*initialRefcount=*/1, cudaUserObjectNoDestructorSync),
        kAction);
  cudaError_t retained = cudaGraphRetainUserObject(graph, object);
  cudaUserObjectRelease(object);
  check(retained, kAction);
}

ExecutableGraph instantiate(const Graph &graph) {
  Stopwatch stopwatch("building a graph");
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, graph.get()), "build a CUDA graph");
  return ExecutableGraph(executable);
}

void GraphCache::grow(const Graph &graph, cudaStream_t stream) {
  for (size_t i = 0; i < kGraphsPerStream; ++i) {
    ExecutableGraph executable = instantiate(graph);
    check(cudaGraphUpload(executable.get(), stream), "upload a CUDA graph");
    entries.push_back({{}, std::move(executable)});
  }
  streams.insert(stream);
}

cudaGraphExec_t GraphCache::get(const Addresses &addresses, cudaStream_t stream,
                                const Enqueue &enqueue) try {
  auto entry = std::ranges::find(entries, addresses, &Entry::addresses);
  bool grows = entries.size() < kMaxGraphs && !streams.contains(stream);
  bool isNew = entry == entries.end();
  Graph graph = grows || isNew ? capture(enqueue) : nullptr;
  if (isNew && !graph)
    return nullptr;

  if (grows && graph)
    grow(graph, stream);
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
} catch (const Error &error) {
  if (error.getStatus() != AUTOCHUNK_OUT_OF_MEMORY)
    throw;
  return nullptr;
}

} // namespace autochunk::rt::cuda
