// Keeps cudnn-frontend, which is slow to compile, out of other files.
#pragma once

#include <remat/ops/convolution/convolution.h>
#include <remat/ops/matmul/gemm_cuda.h>

#include <memory>
#include <optional>

namespace cudnn_frontend::graph {
class Graph;
}

namespace remat::internal {

// cuDNN's suggested algorithms for one convolution, best first. In a gradient, operand A is the output's gradient.
class CudnnAlgorithms {
 public:
  CudnnAlgorithms(CudaBackend& backend, const Convolution& conv, DType dtype);

  int64_t count() const;
  // Nothing if it is nondeterministic, has too little precision, or cannot be built. It runs on any backend of the
  // card.
  std::optional<Algorithm> build(int64_t index);

 private:
  ConvPass pass_;
  std::shared_ptr<cudnn_frontend::graph::Graph> description_;
};

}  // namespace remat::internal
