#include <remat/device/cuda/launch_queue.h>

#include <remat/device/cuda/cuda_backend.h>
#include <remat/device/error.h>

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <cstring>

namespace remat::internal {
namespace {

// The GPU may be idle while work is held, so a batch is short.
const double kLongestHoldNs = getenv("HOLD") ? atof(getenv("HOLD")) : 1e6;  // EXPERIMENT
constexpr size_t kLargestBatch = 128;
constexpr size_t kSmallestGraph = 6;
// A capture costs several direct launches, so it waits for evidence.
constexpr int kSightingsBeforeCapture = 3;
constexpr size_t kMostSightings = 4096;
// Graphs take memory outside the budget.
constexpr size_t kMostGraphs = 256;
constexpr uint64_t kBatchesUntilStale = 8 * kMostGraphs;

cudaGraphNode_t last_captured_node(cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  const cudaGraphNode_t* nodes = nullptr;
  const cudaGraphEdgeData* edges = nullptr;
  size_t count = 0;
#if CUDART_VERSION >= 13000
  check(cudaStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &nodes, &edges, &count), "capturing a graph");
#else
  check(cudaStreamGetCaptureInfo_v3(stream, &status, nullptr, nullptr, &nodes, &edges, &count), "capturing a graph");
#endif
  if (count != 1) throw Error("a captured kernel has no node of its own");
  return nodes[0];
}

}  // namespace

void LaunchQueue::end_op(double expected_ns) {
  held_ns_ += expected_ns;
  if (held_ns_ >= kLongestHoldNs || held_.size() >= kLargestBatch) flush();
}

void LaunchQueue::flush() {
  held_ns_ = 0;
  if (held_.size() == 0) return;
  std::swap(held_, sending_);
  const absl::Cleanup clear = [&] { sending_.clear(); };
  if (Graph* graph = graph_for_sending(); graph != nullptr && graph->executable) return replay(*graph);
  for (size_t index = 0; index < sending_.size(); ++index) sending_.launch(index, backend_);
}

LaunchQueue::Graph* LaunchQueue::graph_for_sending() {
  static const bool no_graphs = getenv("NO_GRAPHS") != nullptr;  // EXPERIMENT
  if (sending_.size() < kSmallestGraph || no_graphs) return nullptr;
  ++batches_;
  auto found = graphs_.find(sending_.outline());
  if (found == graphs_.end()) {
    if (sightings_.size() == kMostSightings) sightings_.clear();
    int& sightings = sightings_[graphs_.hash_function()(sending_.outline())];
    if (++sightings < kSightingsBeforeCapture) return nullptr;
    sightings = 0;
    if (!make_room_for_graph()) return nullptr;
    found = graphs_.try_emplace(sending_.outline()).first;
    capture(found->second);
  }
  found->second.last_use = batches_;
  return &found->second;
}

// Only stale graphs go. Dropping the oldest would capture over and over in a step that has more batches than fit.
bool LaunchQueue::make_room_for_graph() {
  if (graphs_.size() < kMostGraphs) return true;
  absl::erase_if(graphs_, [&](const auto& entry) { return entry.second.last_use + kBatchesUntilStale < batches_; });
  return graphs_.size() < kMostGraphs;
}

// If a library's call cannot be captured, the batch goes on being launched directly, which reports any real error.
void LaunchQueue::capture(Graph& graph) {
  graph.batch = sending_;
  cudaStream_t stream = backend_.stream();
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "cudaStreamBeginCapture");
  try {
    const absl::Cleanup end = [&] {
      cudaGraph_t source = nullptr;
      if (cudaStreamEndCapture(stream, &source) == cudaSuccess) graph.source.reset(source);
    };
    for (size_t index = 0; index < sending_.size(); ++index) {
      sending_.launch(index, backend_);
      graph.nodes.push_back(sending_.is_kernel(index) ? last_captured_node(stream) : nullptr);
    }
  } catch (const Error&) {
    graph.source = nullptr;
  }
  cudaGraphExec_t executable = nullptr;
  if (graph.source && cudaGraphInstantiate(&executable, graph.source.get(), 0) == cudaSuccess) {
    graph.executable.reset(executable);
  }
  cudaGetLastError();
}

void LaunchQueue::replay(Graph& graph) {
  for (size_t index = 0; index < sending_.size(); ++index) {
    const std::span<std::byte> wanted = sending_.argument(index);
    const std::span<std::byte> current = graph.batch.argument(index);
    if (std::memcmp(wanted.data(), current.data(), wanted.size()) == 0) continue;
    const KernelShape& shape = sending_.shape(index);
    void* argument = wanted.data();
    const cudaKernelNodeParams parameters{.func = const_cast<void*>(shape.function),
                                          .gridDim = shape.blocks,
                                          .blockDim = shape.threads,
                                          .sharedMemBytes = shape.shared_bytes,
                                          .kernelParams = &argument,
                                          .extra = nullptr};
    check(cudaGraphExecKernelNodeSetParams(graph.executable.get(), graph.nodes[index], &parameters),
          "cudaGraphExecKernelNodeSetParams");
    std::copy(wanted.begin(), wanted.end(), current.begin());
  }
  check(cudaGraphLaunch(graph.executable.get(), backend_.stream()), "cudaGraphLaunch");
  graphed_launches_ += sending_.size();
}

}  // namespace remat::internal
