#include <remat/ops/attention/fusion_rules.h>

#include <remat/ops/attention/tiled/problem.h>

#include <numeric>

namespace remat::internal {
namespace {

// cuDNN puts the batch and the heads along the grid's y and z, which CUDA limits to this.
constexpr int64_t kLongestGridSide = 65'535;
constexpr int64_t kUsualWorkspaceBytes = int64_t{256} << 20U;
// Beyond this for the smallest slice, the blockwise way keeps the memory linear.
constexpr int64_t kLargestWorkspaceBytes = int64_t{512} << 20U;
// There is a float for each query, and a slice of them must start on a multiple of 16 bytes.
constexpr int64_t kAlignedStatistics = 4;

int64_t units_in(int64_t number, int64_t unit) { return (number + unit - 1) / unit; }

// One head's, in 16 bits. cuDNN pads them to whole tiles.
int64_t score_bytes(int64_t queries, int64_t keys) {
  constexpr int64_t kTileQueries = 64;
  constexpr int64_t kTileKeys = 128;
  return 2 * units_in(queries, kTileQueries) * kTileQueries * units_in(keys, kTileKeys) * kTileKeys;
}

// Slices that start on multiples of `unit`, and are no longer than `limit` if that allows.
Slicing cut(int64_t size, int64_t limit, int64_t unit) {
  const int64_t units = size / unit;
  const int64_t rest = size % unit;
  const int64_t most = std::max<int64_t>((limit - rest) / unit, 1);
  if (size <= limit || units <= most) return {size, size};
  // A divisor leaves no overlap, but a small one would take too many launches.
  int64_t each = most;
  while (units % each != 0) --each;
  if (2 * each < most) each = units_in(units, units_in(units, most));
  return {each * unit + rest, each * unit};
}

std::string dotted(int64_t version) { return concat(version / 10000, '.', version / 100 % 100); }

// These are the conditions in cudnn-frontend's scaled_dot_product_flash_attention.h.
std::optional<std::string> why_not_backward(const FusionRequest& request, const FusionPlatform& platform) {
  constexpr int64_t kCudnnForBlackwell = 91800;
  constexpr int64_t kFrontendForBlackwell = 11700;
  constexpr int64_t kWidestOnHopper = 256;
  if (platform.capability_major == 10 && platform.cudnn < kCudnnForBlackwell) {
    return concat("on Blackwell a deterministic kernel needs cuDNN ", dotted(kCudnnForBlackwell), ", and this is ",
                  dotted(platform.cudnn));
  }
  if (platform.capability_major == 10 && platform.frontend < kFrontendForBlackwell) {
    return concat("on Blackwell a deterministic kernel needs cudnn-frontend ", dotted(kFrontendForBlackwell),
                  ", and remat was built with ", dotted(platform.frontend));
  }
  if (platform.capability_major == 9 && std::max(request.key_width, request.value_width) > kWidestOnHopper)
    return concat("a head is wider than ", kWidestOnHopper);
  if (request.queries == 1 && request.keys == 1) return "there is one query and one key";
  return std::nullopt;
}

// These hold for all fused kernels.
std::optional<std::string> why_not_on_tensor_cores(const FusionRequest& request, const FusionPlatform& platform) {
  if (platform.capability_major < 8) return "the GPU is older than Ampere";
  if (request.dtype == kFloat32) return "it is in float32, not bfloat16 or float16";
  if (request.key_width % 8 != 0 || request.value_width % 8 != 0) return "a head's width is not a multiple of 8";
  return std::nullopt;
}

std::optional<std::string> why_not_tiled(const FusionRequest& request, const FusionPlatform& platform) {
  if (std::max(request.key_width, request.value_width) > tiled::kWidestHead)
    return concat("a head is wider than ", tiled::kWidestHead);
  if (!platform.has_tiled_kernels) return "remat was built for GPUs older than Ampere";
  const int64_t longest = std::max(request.queries, request.keys);
  if (longest >= tiled::kMostPositions || request.batch * request.heads > INT32_MAX / units_in(longest, tiled::kTile))
    return "it has too many positions";
  return std::nullopt;
}

}  // namespace

FusionRequest request_for(const AttentionInputs& inputs, const AttentionSettings& settings, bool backward) {
  const Tensor& query = inputs.query;
  return {.batch = query.size(0),
          .heads = query.size(1),
          .queries = query.size(2),
          .keys = inputs.key.size(2),
          .key_width = query.size(3),
          .value_width = inputs.value.size(3),
          .dtype = query.dtype(),
          .has_mask = inputs.mask.defined(),
          .has_dropout = settings.dropout.drops(),
          .backward = backward,
          .has_window = settings.window > 0,
          .has_documents = inputs.documents.defined()};
}

bool goes_by_tiles(const FusionRequest& request, const FusionPlatform& platform) {
  if (why_not_on_tensor_cores(request, platform) || why_not_tiled(request, platform)) return false;
  // A Blackwell of this kind has far faster instructions than Ampere's, which only cuDNN uses.
  FusionRequest backward = request;
  backward.backward = true;
  return platform.capability_major != 10 || why_not_fused(backward, platform);
}

std::optional<std::string> why_not_fused(const FusionRequest& request, const FusionPlatform& platform) {
  if (auto reason = why_not_on_tensor_cores(request, platform)) return reason;
  const char* extra = request.has_mask        ? "a mask or a bias"
                      : request.has_window    ? "a sliding window"
                      : request.has_documents ? "packed documents"
                      : request.has_dropout   ? "dropout"
                                              : nullptr;
  if (extra != nullptr) {
    const std::optional<std::string> reason = why_not_tiled(request, platform);
    return concat("it has ", extra, reason ? ", and " + *reason : "");
  }
  const AttentionSlices slices = slice_attention(request);
  if (slices.heads.length > kLongestGridSide)
    return "it has over 65,535 heads, and its queries are not a multiple of 4";
  if (!request.backward) return std::nullopt;
  const int64_t heads = slices.batch.length * slices.heads.length;
  if (score_bytes(request.queries, request.keys) > kLargestWorkspaceBytes / heads)
    return "its scores would need a workspace of over 512 MiB";
  return why_not_backward(request, platform);
}

std::vector<int64_t> Slicing::starts(int64_t size) const {
  std::vector<int64_t> found;
  for (int64_t start = 0; start + length < size; start += step) found.push_back(start);
  found.push_back(size - length);
  return found;
}

AttentionSlices slice_attention(const FusionRequest& request) {
  const int64_t heads_that_fit =
      request.backward ? kUsualWorkspaceBytes / score_bytes(request.queries, request.keys) : INT64_MAX;
  const Slicing heads = request.queries % kAlignedStatistics == 0
                            ? cut(request.heads, std::min(heads_that_fit, kLongestGridSide), 1)
                            : Slicing{request.heads, request.heads};
  if (heads.length < request.heads) return {{1, 1}, heads};
  const int64_t unit = kAlignedStatistics / std::gcd(kAlignedStatistics, request.heads * request.queries);
  return {cut(request.batch, std::min(heads_that_fit / request.heads, kLongestGridSide), unit), heads};
}

// The scores' gradient, and a float for each query.
int64_t head_workspace_bytes(int64_t queries, int64_t keys) { return score_bytes(queries, keys) + 4 * queries; }

}  // namespace remat::internal
