#pragma once

#include <remat/runtime/tensor/op.h>

namespace remat::internal {

// A stable sort of keys that lie in [0, 2^bits), each with a value.
struct PairSort {
  const int64_t* keys;
  const int64_t* values;
  int64_t* sorted_keys;
  int64_t* sorted_values;
  int64_t count;
  int bits;
};

size_t cuda_sort_workspace_bytes(int64_t count, int bits);
void sort_on_cuda(const PairSort& sort, Backend& backend, std::byte* workspace, size_t workspace_bytes);

}  // namespace remat::internal
