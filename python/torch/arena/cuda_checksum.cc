#include <remat/python/torch/arena/checksum.h>

#include <remat/device/cuda/driver.h>
#include <remat/device/cuda/status.h>
#include <remat/python/torch/arena/device_arena.h>

#include <c10/cuda/CUDAGuard.h>

#include <map>

namespace remat::internal {
namespace {

// It is PTX, which the driver compiles, so that installing needs no nvcc. With mix(h) = (h * K) ^ (h * K >> 32), it
// adds
//
//     mix(mix(low ^ i * K) ^ high)     for each pair i of 64-bit words
//     mix(byte ^ j * K)                for each byte j that is left over
//
// to *sum. The order of the additions does not matter, and the place of each word does.
constexpr const char* kChecksumSource = R"(
.version 6.0
.target sm_50
.address_size 64
.visible .entry checksum(.param .u64 bytes_at, .param .u64 byte_count, .param .u64 sum_at) {
  .reg .pred done, is_first_lane;
  .reg .b32 block, blocks, threads, thread, lane, distance, lower, upper;
  .reg .b64 base, count, pairs, first, i, stride, at, low, high, h, t, k, sum;
  ld.param.u64 base, [bytes_at];
  ld.param.u64 count, [byte_count];
  cvta.to.global.u64 base, base;
  shr.u64 pairs, count, 4;
  mov.u32 block, %ctaid.x;
  mov.u32 blocks, %nctaid.x;
  mov.u32 threads, %ntid.x;
  mov.u32 thread, %tid.x;
  mul.wide.u32 stride, blocks, threads;
  cvt.u64.u32 first, thread;
  mad.wide.u32 first, block, threads, first;
  mov.u64 k, 0x9E3779B97F4A7C15;
  mov.u64 sum, 0;
  mov.u64 i, first;
next_pair:
  setp.ge.u64 done, i, pairs;
  @done bra left_over;
  mad.lo.u64 at, i, 16, base;
  ld.global.v2.u64 {low, high}, [at];
  mul.lo.u64 h, i, k;
  xor.b64 h, h, low;
  mul.lo.u64 h, h, k;
  shr.u64 t, h, 32;
  xor.b64 h, h, t;
  xor.b64 h, h, high;
  mul.lo.u64 h, h, k;
  shr.u64 t, h, 32;
  xor.b64 h, h, t;
  add.u64 sum, sum, h;
  add.u64 i, i, stride;
  bra next_pair;
left_over:
  mad.lo.u64 i, pairs, 16, first;
  setp.ge.u64 done, i, count;
  @done bra add_up;
  add.u64 at, base, i;
  ld.global.u8 low, [at];
  mul.lo.u64 h, i, k;
  xor.b64 h, h, low;
  mul.lo.u64 h, h, k;
  shr.u64 t, h, 32;
  xor.b64 h, h, t;
  add.u64 sum, sum, h;
add_up:
  mov.u32 distance, 16;
next_distance:
  mov.b64 {lower, upper}, sum;
  shfl.sync.bfly.b32 lower, lower, distance, 31, 0xFFFFFFFF;
  shfl.sync.bfly.b32 upper, upper, distance, 31, 0xFFFFFFFF;
  mov.b64 t, {lower, upper};
  add.u64 sum, sum, t;
  shr.u32 distance, distance, 1;
  setp.eq.u32 done, distance, 0;
  @!done bra next_distance;
  mov.u32 lane, %laneid;
  setp.eq.u32 is_first_lane, lane, 0;
  ld.param.u64 at, [sum_at];
  cvta.to.global.u64 at, at;
  @is_first_lane red.global.add.u64 [at], sum;
  ret;
}
)";

struct ChecksumKernel {
  CUfunction function = nullptr;
  std::vector<uint64_t*> idle_words;
};

ChecksumKernel& checksum_kernel(const DeviceArena& arena) {
  static auto* const by_gpu = new std::map<c10::DeviceIndex, ChecksumKernel>;
  return (*by_gpu)[arena.device().index()];
}

}  // namespace

uint64_t* start_cuda_checksum(DeviceArena& arena, const void* address, size_t bytes) {
  constexpr size_t kWordsAtOnce = 8192;
  constexpr unsigned kThreads = 256;
  constexpr size_t kMostBlocks = 1024;
  constexpr size_t kBytesForABlock = size_t{kThreads} * 64;
  const c10::cuda::CUDAGuard on_card(arena.device());
  auto* const stream = static_cast<cudaStream_t>(arena.backend().native_stream());
  ChecksumKernel& kernel = checksum_kernel(arena);
  if (kernel.idle_words.empty()) {
    void* words = nullptr;
    check(cudaMalloc(&words, kWordsAtOnce * sizeof(uint64_t)), "cudaMalloc");
    for (size_t i = 0; i < kWordsAtOnce; ++i) kernel.idle_words.push_back(static_cast<uint64_t*>(words) + i);
  }
  uint64_t* word = kernel.idle_words.back();
  // This also gives the thread the context that the driver's calls need.
  check(cudaMemsetAsync(word, 0, sizeof(uint64_t), stream), "cudaMemsetAsync");
  if (kernel.function == nullptr) {
    CUmodule module = nullptr;
    check_driver(driver_function<decltype(cuModuleLoadData)>("cuModuleLoadData")(&module, kChecksumSource),
                 "cuModuleLoadData");
    check_driver(
        driver_function<decltype(cuModuleGetFunction)>("cuModuleGetFunction")(&kernel.function, module, "checksum"),
        "cuModuleGetFunction");
  }
  static const auto launch = driver_function<decltype(cuLaunchKernel)>("cuLaunchKernel");
  const auto blocks = static_cast<unsigned>(std::min(bytes / kBytesForABlock + 1, kMostBlocks));
  std::array<void*, 3> arguments{static_cast<void*>(&address), &bytes, static_cast<void*>(&word)};
  check_driver(launch(kernel.function, blocks, 1, 1, kThreads, 1, 1, 0, stream, arguments.data(), nullptr),
               "cuLaunchKernel");
  kernel.idle_words.pop_back();
  return word;
}

void give_back_cuda_checksum(DeviceArena& arena, uint64_t* word) { checksum_kernel(arena).idle_words.push_back(word); }

}  // namespace remat::internal
