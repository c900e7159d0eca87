// Whose fused kernels attention may use, and on which slices of the batch and the heads cuDNN's run.
// Nothing here needs a GPU.
#pragma once

#include <remat/ops/attention/attention.h>

namespace remat::internal {

struct FusionPlatform {
  int capability_major;  // 8 for Ampere and Ada, 9 for Hopper, 10 and up for Blackwell
  int64_t cudnn;         // as in 91800 for 9.18.0
  int64_t frontend;      // cudnn-frontend's, likewise
  bool has_tiled_kernels = true;
};

inline constexpr FusionPlatform kH100Platform{9, 91900, 11800};

// No size is 0.
struct FusionRequest {
  int64_t batch, heads, queries, keys, key_width, value_width;
  DType dtype = kBFloat16;
  bool has_mask = false;
  bool has_dropout = false;
  bool backward = false;
  bool has_window = false;
  bool has_documents = false;
};

FusionRequest request_for(const AttentionInputs& inputs, const AttentionSettings& settings, bool backward);

// Whether both directions go by the library's own kernels.
bool goes_by_tiles(const FusionRequest& request, const FusionPlatform& platform);
// For the other problems: a clause that can follow "because", or nothing if cuDNN may be asked. It can still refuse.
std::optional<std::string> why_not_fused(const FusionRequest& request, const FusionPlatform& platform);

// Slices of one length, so that one compiled kernel serves them all. The last one ends with the dimension, and may so
// overlap the one before it. That does no harm: both write the same values there.
struct Slicing {
  int64_t length;
  int64_t step;

  std::vector<int64_t> starts(int64_t size) const;
};

struct AttentionSlices {
  Slicing batch, heads;
};
AttentionSlices slice_attention(const FusionRequest& request);

// What a deterministic backward pass needs for each head of a slice.
int64_t head_workspace_bytes(int64_t queries, int64_t keys);

}  // namespace remat::internal
