#include <remat/ops/indexing/sort.h>

#include <remat/device/cuda/status.h>
#include <remat/device/cuda/stream.h>

#include <cub/device/device_radix_sort.cuh>

namespace remat::internal {
namespace {

void radix_sort(const PairSort& sort, void* workspace, size_t& workspace_bytes, cudaStream_t stream) {
  check(cub::DeviceRadixSort::SortPairs(workspace, workspace_bytes, reinterpret_cast<const uint64_t*>(sort.keys),
                                        reinterpret_cast<uint64_t*>(sort.sorted_keys), sort.values, sort.sorted_values,
                                        sort.count, 0, sort.bits, stream),
        "sorting indices");
}

}  // namespace

size_t cuda_sort_workspace_bytes(int64_t count, int bits) {
  size_t bytes = 0;
  radix_sort({nullptr, nullptr, nullptr, nullptr, count, bits}, nullptr, bytes, nullptr);
  return bytes;
}

void sort_on_cuda(const PairSort& sort, Backend& backend, std::byte* workspace, size_t workspace_bytes) {
  radix_sort(sort, workspace, workspace_bytes, stream_of(backend));
}

}  // namespace remat::internal
