// cuBLASLt is column-major, so it is asked for the transpose: c' = b' x a'.
#include <remat/device/check.h>
#include <remat/device/cuda/cuda_backend.h>
#include <remat/ops/matmul/gemm.h>
#include <remat/ops/plan_cache.h>
#include <remat/runtime/context.h>

#include <bit>

namespace remat::internal {
namespace {

constexpr size_t kLargestWorkspace = size_t{32} << 20U;

class Descriptors {
 public:
  Descriptors(const GemmShape& shape, DType dtype, bool has_bias, bool tf32)
      : type_(dtype == kFloat32 ? CUDA_R_32F : CUDA_R_16BF), batch_(static_cast<int32_t>(shape.batch)) {
    const cublasComputeType_t compute = tf32 && dtype == kFloat32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
    check(cublasLtMatmulDescInit(&operation, compute, CUDA_R_32F), "cublasLtMatmulDescInit");
    set(CUBLASLT_MATMUL_DESC_TRANSA, shape.b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_TRANSB, shape.a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    if (has_bias) set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    describe(a, shape.m, shape.k, shape.a);
    describe(b, shape.k, shape.n, shape.b);
    describe(c, shape.m, shape.n, {false, shape.n, shape.m * shape.n});
  }

  template <class T>
  void set(cublasLtMatmulDescAttributes_t attribute, const T& value) {
    check(cublasLtMatmulDescSetAttribute(&operation, attribute, &value, sizeof(T)), "cublasLtMatmulDescSetAttribute");
  }

  cublasLtMatmulDescOpaque_t operation{};
  cublasLtMatrixLayoutOpaque_t a{}, b{}, c{};

 private:
  void describe(cublasLtMatrixLayoutOpaque_t& layout, int64_t rows, int64_t columns, MatrixLayout stored) const {
    if (stored.transposed) std::swap(rows, columns);
    check(cublasLtMatrixLayoutInit(&layout, type_, static_cast<uint64_t>(columns), static_cast<uint64_t>(rows),
                                   stored.leading),
          "cublasLtMatrixLayoutInit");
    if (batch_ == 1) return;
    check(cublasLtMatrixLayoutSetAttribute(&layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &batch_, sizeof batch_),
          "setting a batch count");
    check(cublasLtMatrixLayoutSetAttribute(&layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &stored.batch_stride,
                                           sizeof stored.batch_stride),
          "setting a batch stride");
  }

  cudaDataType_t type_;
  int32_t batch_;
};

// Blocks are aligned alike wherever they lie, so a view's offset alone decides this.
uint32_t alignment_of(const Spec& spec) {
  const size_t offset = static_cast<size_t>(spec.offset) * element_size(spec.dtype);
  return uint32_t{1} << static_cast<unsigned>(std::countr_zero(offset | kAlignment));
}

cublasLtMatmulHeuristicResult_t suggest(const Problem& problem, Descriptors descriptors, size_t workspace_limit) {
  cublasLtMatmulPreferenceOpaque_t preference{};
  check(cublasLtMatmulPreferenceInit(&preference), "cublasLtMatmulPreferenceInit");
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check(cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof value),
          "cublasLtMatmulPreferenceSetAttribute");
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{workspace_limit});
  // Partial sums stay in float32 and are added in a fixed order.
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(problem.inputs[1]));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(problem.inputs[0]));

  cublasLtMatmulHeuristicResult_t result{};
  int found = 0;
  check(cublasLtMatmulAlgoGetHeuristic(as_cuda(problem.context.backend()).cublas(), &descriptors.operation,
                                       &descriptors.b, &descriptors.a, &descriptors.c, &descriptors.c, &preference, 1,
                                       &result, &found),
        "cublasLtMatmulAlgoGetHeuristic");
  require(found > 0, "matmul: cuBLASLt has no algorithm for ", problem.inputs[0].sizes, " x ", problem.inputs[1].sizes);
  return result;
}

}  // namespace

Preparation prepare_cuda_matmul(const Problem& problem, const GemmShape& shape, bool has_bias, bool tf32) {
  using Plan = cublasLtMatmulHeuristicResult_t;
  static auto* const cache = new PlanCache<Plan>;
  const DType dtype = problem.outputs[0].dtype;
  const PlanCache<Plan>::Key key{problem.context.device().index(),
                                 shape.batch,
                                 shape.m,
                                 shape.n,
                                 shape.k,
                                 shape.a.transposed ? 1 : 0,
                                 shape.a.leading,
                                 shape.a.batch_stride,
                                 shape.b.transposed ? 1 : 0,
                                 shape.b.leading,
                                 shape.b.batch_stride,
                                 alignment_of(problem.inputs[0]),
                                 alignment_of(problem.inputs[1]),
                                 static_cast<int64_t>(dtype),
                                 has_bias ? 1 : 0,
                                 tf32 ? 1 : 0};
  const std::shared_ptr<Plan> plan = cache->get(key, [&](std::shared_ptr<Plan> cached) {
    if (cached) return cached;
    // The limit follows from the problem, never from the budget, which must not change the bits.
    const size_t operand_bytes = problem.inputs[0].bytes() + problem.inputs[1].bytes() + problem.outputs[0].bytes();
    const size_t limit = align_down(std::min(kLargestWorkspace, operand_bytes));
    return std::make_shared<Plan>(suggest(problem, Descriptors(shape, dtype, has_bias, tf32), limit));
  });
  return {plan->workspaceSize, plan};
}

void run_cuda_matmul(const Launch& launch, const GemmShape& shape, bool tf32) {
  const auto& plan = *static_cast<const cublasLtMatmulHeuristicResult_t*>(launch.preparation.plan.get());
  const void* bias = launch.inputs[2].data;
  Descriptors descriptors(shape, launch.outputs[0]->dtype, bias != nullptr, tf32);
  if (bias != nullptr) descriptors.set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
  const float one = 1;
  const float zero = 0;
  CudaBackend& backend = as_cuda(launch.backend);
  std::byte* c = launch.outputs[0].data;
  check(cublasLtMatmul(backend.cublas(), &descriptors.operation, &one, launch.inputs[1].data, &descriptors.b,
                       launch.inputs[0].data, &descriptors.a, &zero, c, &descriptors.c, c, &descriptors.c, &plan.algo,
                       plan.workspaceSize > 0 ? launch.workspace : nullptr, plan.workspaceSize, backend.stream()),
        "cublasLtMatmul");
}

}  // namespace remat::internal
