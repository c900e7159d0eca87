// Holds launches back until they make a batch. A batch that keeps coming is captured as a CUDA graph, and from then on
// costs the host one call. It is recognized by its kernels and addresses, so the program says nothing, and a graph is
// never run in place of other work: kernel arguments that have changed, such as a learning rate, are patched in.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <remat/device/cuda/launch_batch.h>
#include <remat/device/cuda/owned.h>

namespace remat::internal {

class LaunchQueue {
 public:
  explicit LaunchQueue(CudaBackend& backend) : backend_(backend) {}

  LaunchBatch& held() { return held_; }
  // An op has added its launches, which take about this long.
  void end_op(double expected_ns);
  void flush();

  void forget_graphs() { graphs_.clear(); }
  // The launches that have gone as part of a graph.
  uint64_t graphed_launches() const { return graphed_launches_; }

 private:
  struct Graph {
    LaunchBatch batch;  // with the arguments that the executable has now
    Owned<cudaGraph_t, cudaGraphDestroy> source;
    Owned<cudaGraphExec_t, cudaGraphExecDestroy> executable;  // null if the batch could not be captured
    std::vector<cudaGraphNode_t> nodes;                       // by launch; null for a library's
    uint64_t last_use = 0;
  };

  struct Sighting {
    std::vector<size_t> argument_hashes;
    int repeats = 0;
  };

  int count_sighting();
  Graph* graph_for_sending();
  bool make_room_for_graph();
  void capture(Graph& graph);
  void replay(Graph& graph);

  CudaBackend& backend_;
  LaunchBatch held_;
  double held_ns_ = 0;
  LaunchBatch sending_;
  absl::flat_hash_map<std::vector<uint64_t>, Graph> graphs_;  // by outline
  absl::flat_hash_map<size_t, Sighting> sightings_;           // by the outline's hash
  uint64_t batches_ = 0;
  uint64_t graphed_launches_ = 0;
};

}  // namespace remat::internal
