#include <remat/device/cuda/launch_queue.h>

#include <remat/base/error.h>
#include <remat/device/cuda/cuda_backend.h>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/string_view.h>

#include <algorithm>
#include <cstring>

namespace remat::internal {
namespace {

// The GPU may be idle while work is held, so a batch is short.
constexpr double kLongestHoldNs = 1e6;
constexpr size_t kLargestBatch = 128;
constexpr size_t kSmallestGraph = 6;
// A capture costs several direct launches, so it waits for evidence.
constexpr int kRepeatsBeforeCapture = 2;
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

// A library may copy from a host buffer that is gone by the time that the graph runs, as cuDNN's attention does.
bool stays_on_device(cudaGraph_t graph) {
  size_t count = 0;
  check(cudaGraphGetNodes(graph, nullptr, &count), "cudaGraphGetNodes");
  std::vector<cudaGraphNode_t> nodes(count);
  check(cudaGraphGetNodes(graph, nodes.data(), &count), "cudaGraphGetNodes");
  return std::all_of(nodes.begin(), nodes.end(), [](cudaGraphNode_t node) {
    cudaGraphNodeType type{};
    check(cudaGraphNodeGetType(node, &type), "cudaGraphNodeGetType");
    return type == cudaGraphNodeTypeKernel || type == cudaGraphNodeTypeMemset || type == cudaGraphNodeTypeEmpty;
  });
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
  if (CudaGraph* graph = graph_for_sending(); graph != nullptr && graph->executable) return replay(*graph);
  for (size_t index = 0; index < sending_.size(); ++index) sending_.launch(index, backend_);
}

// Patching an argument costs as much as a launch, so a batch repeats only if most of its arguments do.
int LaunchQueue::count_sighting() {
  if (sightings_.size() == kMostSightings) sightings_.clear();
  Sighting& last = sightings_[graphs_.hash_function()(sending_.outline())];
  last.argument_hashes.resize(sending_.size());
  size_t unchanged = 0;
  for (size_t index = 0; index < sending_.size(); ++index) {
    const std::span<const std::byte> argument = sending_.argument(index);
    const size_t hash =
        absl::Hash<absl::string_view>()({reinterpret_cast<const char*>(argument.data()), argument.size()});
    unchanged += std::exchange(last.argument_hashes[index], hash) == hash ? 1 : 0;
  }
  return last.repeats = 2 * unchanged > sending_.size() ? std::min(last.repeats + 1, kRepeatsBeforeCapture) : 0;
}

LaunchQueue::CudaGraph* LaunchQueue::graph_for_sending() {
  if (sending_.size() < kSmallestGraph) return nullptr;
  ++batches_;
  if (count_sighting() < kRepeatsBeforeCapture) return nullptr;
  auto found = graphs_.find(sending_.outline());
  if (found == graphs_.end()) {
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
void LaunchQueue::capture(CudaGraph& graph) {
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
  if (graph.source && stays_on_device(graph.source.get()) &&
      cudaGraphInstantiate(&executable, graph.source.get(), 0) == cudaSuccess) {
    graph.executable.reset(executable);
  }
  cudaGetLastError();
}

void LaunchQueue::replay(CudaGraph& graph) {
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
