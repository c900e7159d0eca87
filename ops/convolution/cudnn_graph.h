// The one place that includes cudnn-frontend, which is slow to compile.
#pragma once

#include <remat/ops/convolution/convolution.h>

#include <cudnn.h>

#include <memory>
#include <optional>

namespace cudnn_frontend::graph {
class Graph;
}

namespace remat::internal {

// One convolution problem, with cuDNN's suggested engines for it, best first.
class CudnnConvolution {
 public:
  CudnnConvolution(cudnnHandle_t handle, const Convolution& conv, DType dtype);

  int64_t engine_count() const;
  // The engine's workspace; nothing if it is nondeterministic, has too little precision, or cannot be built.
  std::optional<size_t> build(int64_t engine);
  // The engine has been built. Any handle of the same card will do.
  void execute(cudnnHandle_t handle, int64_t engine, const ConvPointers& pointers, std::byte* workspace) const;

 private:
  std::shared_ptr<cudnn_frontend::graph::Graph> graph_;
};

}  // namespace remat::internal
