// The functions behind layers and losses. Names, argument order and defaults are libtorch's.
#pragma once

#include <remat/runtime/tensor/tensor.h>

#include <optional>
#include <string>

namespace remat {

Tensor linear(const Tensor& input, const Tensor& weight, const Tensor& bias = {});
// The row `padding_idx` gets no gradient. An index out of range is reported as for Tensor::index_select.
Tensor embedding(const Tensor& weight, const Tensor& indices, int64_t padding_idx = -1);

// On [..., positions, width]; memory is linear in the positions. A bool mask says what may be seen, and a floating one
// is added to the scores. In 16 bits on a GPU, with no mask and no dropout, it runs cuDNN's fused kernels.
Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const Tensor& attn_mask = {}, double dropout_p = 0, bool is_causal = false,
                                    std::optional<double> scale = {}, bool enable_gqa = false);
// The same on [batch, positions, 3, heads, width], as one projection makes it, to [batch, positions, heads, width]. The
// gradient is written in that layout too, which saves gathering its three parts.
Tensor packed_attention(const Tensor& qkv, double dropout_p = 0, bool is_causal = false,
                        std::optional<double> scale = {});

// A query sees a key only if all of these allow it.
struct AttentionOptions {
  Tensor attn_mask{};
  double dropout_p = 0;
  bool is_causal = false;
  std::optional<double> scale{};
  // The keys and the values may have fewer heads, in dimension -3. Each serves a run of the query's heads.
  bool enable_gqa = false;
  // Query i sees key j if |i - j| is less than this.
  std::optional<int64_t> window{};
  // int64 [batch, positions], for inputs of four dimensions. A query sees the keys that have its own number.
  Tensor documents{};
};
// scaled_dot_product_attention, with the masks that need no [queries, keys] tensor.
Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value, const AttentionOptions& options);

// Turns pairs of features by the angles whose cosines and sines are given, as [..., pairs]. All but their last
// dimension broadcast to the input's. Feature i goes with i + pairs, as in Hugging Face's Llama; or if `interleaved`,
// 2i with 2i + 1. Features past the pairs stay as they are. It computes in float32, and gives the input's dtype.
Tensor rotary_embedding(const Tensor& input, const Tensor& cos, const Tensor& sin, bool interleaved = false);

// A size along the spatial dimensions is one number for all, or one for each. Results are stored channels-last.
Tensor conv2d(const Tensor& input, const Tensor& weight, const Tensor& bias = {}, const Dims& stride = 1,
              const Dims& padding = 0, const Dims& dilation = 1, int64_t groups = 1);
Tensor conv1d(const Tensor& input, const Tensor& weight, const Tensor& bias = {}, const Dims& stride = 1,
              const Dims& padding = 0, const Dims& dilation = 1, int64_t groups = 1);
Tensor conv3d(const Tensor& input, const Tensor& weight, const Tensor& bias = {}, const Dims& stride = 1,
              const Dims& padding = 0, const Dims& dilation = 1, int64_t groups = 1);
// The output padding must be below the stride.
Tensor conv_transpose2d(const Tensor& input, const Tensor& weight, const Tensor& bias = {}, const Dims& stride = 1,
                        const Dims& padding = 0, const Dims& output_padding = 0, int64_t groups = 1,
                        const Dims& dilation = 1);
Tensor conv_transpose3d(const Tensor& input, const Tensor& weight, const Tensor& bias = {}, const Dims& stride = 1,
                        const Dims& padding = 0, const Dims& output_padding = 0, int64_t groups = 1,
                        const Dims& dilation = 1);
Tensor upsample_nearest2d(const Tensor& input, const Dims& output_size, std::optional<double> scales_h = {},
                          std::optional<double> scales_w = {});
Tensor upsample_bilinear2d(const Tensor& input, const Dims& output_size, bool align_corners = false,
                           std::optional<double> scales_h = {}, std::optional<double> scales_w = {});
// No stride means the kernel's size.
Tensor max_pool2d(const Tensor& input, const Dims& kernel_size, const Dims& stride = {}, const Dims& padding = 0,
                  const Dims& dilation = 1, bool ceil_mode = false);
Tensor avg_pool2d(const Tensor& input, const Dims& kernel_size, const Dims& stride = {}, const Dims& padding = 0,
                  bool ceil_mode = false, bool count_include_pad = true);
Tensor adaptive_avg_pool2d(const Tensor& input, const Dims& output_size);

// These choose the algorithm of a convolution on a GPU. The choice is made once for each problem and setting, and all
// devices of a card share it. With tuning, the default, it is the fastest by timing, and the plan cache keeps it for
// later runs. Without, it is the libraries' first suggestion. The default limit on the workspace is twice the bytes of
// the operands, and a quarter of what the budget can spare.
void set_conv_tuning(bool enabled);
void set_conv_workspace_limit(std::optional<size_t> bytes);
// An empty path for none. The default is $REMAT_PLAN_CACHE, or else ~/.cache/remat/plans.jsonl.
void set_plan_cache(const std::string& path);
std::string get_plan_cache();

// The weight, the bias and, in training, the running statistics may be undefined.
Tensor batch_norm(const Tensor& input, const Tensor& weight, const Tensor& bias, const Tensor& running_mean,
                  const Tensor& running_var, bool training, double momentum = 0.1, double eps = 1e-5);
// relu(batch_norm(input) + residual), fused. The residual may be undefined.
Tensor batch_norm_add_relu(const Tensor& input, const Tensor& residual, const Tensor& weight, const Tensor& bias,
                           const Tensor& running_mean, const Tensor& running_var, bool training, double momentum = 0.1,
                           double eps = 1e-5);

// These three compute in float32 and give the input's dtype, under autocast too. `dtype` asks for another, which saves
// a cast before a 16-bit product.
Tensor layer_norm(const Tensor& input, const Dims& normalized_shape, const Tensor& weight = {}, const Tensor& bias = {},
                  double eps = 1e-5, std::optional<DType> dtype = {});
Tensor rms_norm(const Tensor& input, const Dims& normalized_shape, const Tensor& weight = {},
                std::optional<double> eps = {}, std::optional<DType> dtype = {});
Tensor group_norm(const Tensor& input, int64_t num_groups, const Tensor& weight = {}, const Tensor& bias = {},
                  double eps = 1e-5);

enum class Reduction : uint8_t { None, Mean, Sum };

struct CrossEntropyOptions {
  int64_t ignore_index = -100;
  Reduction reduction = Reduction::Mean;
  double label_smoothing = 0;
};
// Logits of [C], [N, C] or [N, C, ...], and either int64 class indices or probabilities of the logits' shape. On a GPU,
// a label out of range makes the loss NaN and is reported by the next call that waits for the device.
Tensor cross_entropy(const Tensor& input, const Tensor& target, const CrossEntropyOptions& options = {});
// cross_entropy(linear(input, weight, bias), target) for an input [..., D] and a target [...]. It holds the logits of
// at most 4,096 rows at a time.
Tensor linear_cross_entropy(const Tensor& input, const Tensor& weight, const Tensor& target, const Tensor& bias = {},
                            const CrossEntropyOptions& options = {});
Tensor mse_loss(const Tensor& input, const Tensor& target, Reduction reduction = Reduction::Mean);

// The input holds probabilities; one outside [0, 1] gives NaN.
Tensor binary_cross_entropy(const Tensor& input, const Tensor& target, const Tensor& weight = {},
                            Reduction reduction = Reduction::Mean);
Tensor binary_cross_entropy_with_logits(const Tensor& input, const Tensor& target, const Tensor& weight = {},
                                        const Tensor& pos_weight = {}, Reduction reduction = Reduction::Mean);

// BatchMean, the sum over the size of dimension 0, is the one that gives the divergence itself.
enum class KLDivReduction : uint8_t { None, Mean, Sum, BatchMean };
struct KLDivOptions {
  KLDivReduction reduction = KLDivReduction::Mean;
  bool log_target = false;
};
// The input holds log-probabilities.
Tensor kl_div(const Tensor& input, const Tensor& target, const KLDivOptions& options = {});

}  // namespace remat
