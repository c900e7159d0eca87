#pragma once

#include <remat/runtime/tensor/op.h>

namespace remat::internal {

// A row-major matrix, or the transpose of one.
struct MatrixLayout {
  bool transposed = false;
  int64_t leading = 0;       // elements from one stored row to the next
  int64_t batch_stride = 0;  // 0 shares one matrix among the batch
};

// c[batch, m, n] = a[batch, m, k] x b[batch, k, n] (+ bias[n]), with c contiguous and no size 0.
struct GemmShape {
  int64_t batch, m, n, k;
  MatrixLayout a, b;
};

struct GemmOptions {
  DType result;
  bool tf32;
  bool has_bias = false;
  bool has_addend = false;  // a matrix like the result, aligned to 16 bytes; on a GPU only
};

// c = a x b + beta * c on one thread, whatever the process's BLAS settings, so that the bits do not depend on them.
void cpu_gemm(int64_t m, int64_t n, int64_t k, const float* a, MatrixLayout a_layout, const float* b,
              MatrixLayout b_layout, float beta, float* c, int64_t c_leading);

// The inputs are a, b, and the optional bias and addend. The CPU's are float32.
void run_cpu_matmul(const Launch& launch, const GemmShape& shape);
Preparation prepare_cuda_matmul(const Problem& problem, const GemmShape& shape, const GemmOptions& options);
void run_cuda_matmul(const Launch& launch);

}  // namespace remat::internal
