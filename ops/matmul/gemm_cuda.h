#pragma once

#include <remat/device/cuda/launch_batch.h>
#include <remat/ops/matmul/gemm.h>

#include <string>

namespace remat::internal {

// One way to compute result = a x b, be it a matrix product or a convolution.
struct Algorithm {
  // Where each pointer goes in LibraryCall::Pointers.
  enum Slot { kA, kB, kResult, kWorkspace, kAddend, kBias };

  std::string name;
  size_t workspace_bytes = 0;
  std::shared_ptr<const LibraryCall> call;
};

struct GemmProblem {
  GemmShape shape;
  DType dtype;
  GemmOptions options;
  uint32_t a_alignment = 16;
  uint32_t b_alignment = 16;
};

// Up to `count` of cuBLASLt's deterministic algorithms, best first.
std::vector<Algorithm> suggest_gemms(CudaBackend& backend, const GemmProblem& problem, size_t workspace_limit,
                                     int count);

}  // namespace remat::internal
