#include <remat/device/cuda/memory_kernels.h>

#include <remat/device/cuda/status.h>
#include <remat/device/cuda/stream.h>

#include <cooperative_groups.h>

#include <algorithm>

namespace remat::internal {
namespace {

constexpr int kMoveThreads = 1024;
constexpr int kWordsPerThread = 8;

// The whole grid reads a chunk into registers before any of it is written, and chunks go in the order that never
// overwrites one still to be read. The speed is so the same however short the distance.
__global__ void __launch_bounds__(kMoveThreads) move_kernel(uint4* to, const uint4* from, int64_t words) {
  const cooperative_groups::grid_group grid = cooperative_groups::this_grid();
  const int64_t threads = static_cast<int64_t>(grid.size());
  const int64_t chunk_words = threads * kWordsPerThread;
  const int64_t chunks = (words + chunk_words - 1) / chunk_words;
  for (int64_t turn = 0; turn < chunks; ++turn) {
    const int64_t chunk = to < from ? turn : chunks - 1 - turn;
    const int64_t first = chunk * chunk_words + static_cast<int64_t>(grid.thread_rank());
    uint4 held[kWordsPerThread];
#pragma unroll
    for (int i = 0; i < kWordsPerThread; ++i) {
      if (first + i * threads < words) held[i] = from[first + i * threads];
    }
    grid.sync();
#pragma unroll
    for (int i = 0; i < kWordsPerThread; ++i) {
      if (first + i * threads < words) to[first + i * threads] = held[i];
    }
  }
}

struct Copy {
  uint4* to;
  const uint4* from;
  int64_t words;
};

__global__ void copy_kernel(Copy copy) {
  const int64_t word = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (word < copy.words) copy.to[word] = copy.from[word];
}

__global__ void guard_kernel(const uint8_t* at, uint8_t value, size_t bytes, FaultReport* report) {
  for (size_t i = threadIdx.x; i < bytes; i += blockDim.x) {
    if (at[i] != value) *report = {Fault::kGuardOverwritten, static_cast<int64_t>(i), 0};
  }
}

}  // namespace

void move_overlapping(std::byte* to, const std::byte* from, size_t bytes, int multiprocessors, cudaStream_t stream) {
  auto words = static_cast<int64_t>(bytes / sizeof(uint4));
  const auto blocks = std::min<int64_t>(multiprocessors, words / (kMoveThreads * kWordsPerThread) + 1);
  void* arguments[] = {&to, &from, &words};
  check(cudaLaunchCooperativeKernel(reinterpret_cast<void*>(move_kernel), dim3(static_cast<unsigned>(blocks)),
                                    dim3(kMoveThreads), arguments, 0, stream),
        "moving a block");
}

void enqueue_copy(Backend& backend, std::byte* to, const std::byte* from, size_t bytes) {
  constexpr unsigned kThreads = 512;
  const Copy copy{reinterpret_cast<uint4*>(to), reinterpret_cast<const uint4*>(from),
                  static_cast<int64_t>(bytes / sizeof(uint4))};
  enqueue_kernel(
      backend, {reinterpret_cast<const void*>(copy_kernel), static_cast<unsigned>(copy.words / kThreads + 1), kThreads},
      std::as_bytes(std::span(&copy, 1)));
}

void check_guard_bytes(const std::byte* at, uint8_t value, size_t bytes, FaultReport* report, cudaStream_t stream) {
  guard_kernel<<<1, 256, 0, stream>>>(reinterpret_cast<const uint8_t*>(at), value, bytes, report);
  check(cudaGetLastError(), "checking guard bytes");
}

}  // namespace remat::internal
