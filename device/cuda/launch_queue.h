// Makes a repeating step cheap for the host, by sending its launches as CUDA graphs.
//
// A launch costs the host several microseconds, which is longer than a small kernel runs. A graph sends many for the
// price of one, but it replays fixed kernels on fixed addresses, and an eager program never says where it repeats. So
// the queue finds out for itself:
//
//     ops --> held batch --(1 ms of work, 128 launches, or a flush)--> has this batch been sent before?
//                                                                        not yet twice    launch one by one
//                                                                        twice            capture it as a graph
//                                                                        it has a graph   patch the graph and launch it
//
// A batch is known by its *outline*: its kernels with their grids, and its library calls with their addresses. The
// arguments of our own kernels are no part of that. They are compared each time, and those that changed, such as a
// learning rate, are patched in. So a graph does exactly what its batch would have done, and a wrong guess about what
// repeats can only cost time. A library's arguments are hidden from us, which is why its addresses must match.
//
// Batches are short because the GPU may sit idle while work is held. Whatever must see the results flushes first.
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
  struct CudaGraph {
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
  CudaGraph* graph_for_sending();
  bool make_room_for_graph();
  void capture(CudaGraph& graph);
  void replay(CudaGraph& graph);

  CudaBackend& backend_;
  LaunchBatch held_;
  double held_ns_ = 0;
  LaunchBatch sending_;
  absl::flat_hash_map<std::vector<uint64_t>, CudaGraph> graphs_;  // by outline
  absl::flat_hash_map<size_t, Sighting> sightings_;               // by the outline's hash
  uint64_t batches_ = 0;
  uint64_t graphed_launches_ = 0;
};

}  // namespace remat::internal
