// Runs one kernel body on either device. A file that includes this is listed as portable in CMake: nvcc compiles it
// where there is CUDA, and the C++ compiler where there is none.
#pragma once

#include <remat/ops/kernel/numeric.h>
#include <remat/runtime/op.h>

#ifdef __CUDACC__
#include <remat/device/cuda/stream.h>
#endif

#include <algorithm>

namespace remat::internal {

// Less work than this, in elements, is not worth waking the CPU's other threads for.
inline constexpr int64_t kParallelWork = 1 << 15;

// The threads that share a row. Each takes the columns lane(), lane() + size(), ...; all get each reduction's result.
struct Team {
  static constexpr int kWarp = 32;

#ifdef __CUDA_ARCH__
  __device__ static int lane() { return static_cast<int>(threadIdx.x) % kWarp; }
  __device__ static int size() { return kWarp; }
  template <class T>
  __device__ static T sum(T value) {
    for (int step = kWarp / 2; step > 0; step /= 2) value += __shfl_xor_sync(~0U, value, step);
    return value;
  }
  __device__ static float max(float value) {
    for (int step = kWarp / 2; step > 0; step /= 2) value = fmaxf(value, __shfl_xor_sync(~0U, value, step));
    return value;
  }
#else
  static int lane() { return 0; }
  static int size() { return 1; }
  template <class T>
  static T sum(T value) {
    return value;
  }
  static float max(float value) { return value; }
#endif
};

#ifdef __CUDACC__
inline constexpr int kBlockThreads = 256;

// The body is called with each index by `kThreadsPerIndex` threads.
template <int kThreadsPerIndex, class Body>
__global__ void __launch_bounds__(kBlockThreads) indexed_kernel(int64_t count, const __grid_constant__ Body body) {
  const int64_t index = (int64_t{blockIdx.x} * kBlockThreads + threadIdx.x) / kThreadsPerIndex;
  if (index < count) body(index);
}
#endif

template <int kThreadsPerIndex, class Body>
void launch_indexed([[maybe_unused]] const Launch& launch, int64_t count, [[maybe_unused]] int64_t work,
                    const Body& body) {
  if (count == 0) return;
#ifdef __CUDACC__
  if (launch.on_cuda) {
    const auto blocks = static_cast<unsigned>(ceil_div(count * kThreadsPerIndex, kBlockThreads));
    indexed_kernel<kThreadsPerIndex><<<blocks, kBlockThreads, 0, stream_of(launch.backend)>>>(count, body);
    check_launch();
    return;
  }
#endif
  if (work < kParallelWork) {
    for (int64_t index = 0; index < count; ++index) body(index);
    return;
  }
#pragma omp parallel for firstprivate(body)
  for (int64_t index = 0; index < count; ++index) body(index);
}

// Calls body(index) for each index below `count`, in any order. Each call handles about `elements_each`.
template <class Body>
void for_each_index(const Launch& launch, int64_t count, int64_t elements_each, const Body& body) {
  launch_indexed<1>(launch, count, count * elements_each, body);
}

// Calls body(row) on every thread of one Team for each row.
template <class Body>
void for_each_row(const Launch& launch, int64_t rows, int64_t columns, const Body& body) {
  launch_indexed<Team::kWarp>(launch, rows, rows * columns, body);
}

}  // namespace remat::internal
