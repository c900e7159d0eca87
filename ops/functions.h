// The ops that are not Tensor's methods. Names, argument order and defaults are libtorch's.
#pragma once

#include <remat/runtime/tensor.h>

#include <optional>
#include <tuple>
#include <vector>

namespace remat {

// Copies `data`, which holds the elements in row-major order, as options.dtype.
Tensor from_data(const void* data, const Dims& sizes, const TensorOptions& options = {});

// One dimension. Floating values make float32, bool and uint8_t make their own, and other integers make int64.
template <class T>
Tensor tensor(const std::vector<T>& values, const TensorOptions& options = {}) {
  static_assert(std::is_arithmetic_v<T>, "a tensor holds numbers");
  constexpr DType kGiven = std::is_floating_point_v<T>  ? kFloat32
                           : std::is_same_v<T, bool>    ? kBool
                           : std::is_same_v<T, uint8_t> ? kUInt8
                                                        : kInt64;
  using Stored = std::conditional_t<kGiven == kFloat32, float, std::conditional_t<kGiven == kInt64, int64_t, uint8_t>>;
  const std::vector<Stored> stored(values.begin(), values.end());
  return from_data(stored.data(), static_cast<int64_t>(stored.size()), {.dtype = kGiven})
      .to(options.device.value_or(kCPU), options.dtype.value_or(kGiven))
      .requires_grad_(options.requires_grad);
}
template <class T>
Tensor tensor(std::initializer_list<T> values, const TensorOptions& options = {}) {
  return tensor(std::vector<T>(values), options);
}

Tensor full(const Dims& sizes, const Scalar& value, const TensorOptions& options = {});
Tensor zeros(const Dims& sizes, const TensorOptions& options = {});
Tensor ones(const Dims& sizes, const TensorOptions& options = {});
// Holds zeros, since the same bits every time are promised.
inline Tensor empty(const Dims& sizes, const TensorOptions& options = {}) { return zeros(sizes, options); }
Tensor full_like(const Tensor& model, const Scalar& value, const TensorOptions& options = {});
inline Tensor zeros_like(const Tensor& model, const TensorOptions& options = {}) {
  return full_like(model, 0, options);
}
inline Tensor ones_like(const Tensor& model, const TensorOptions& options = {}) { return full_like(model, 1, options); }
Tensor arange(const Scalar& start, const Scalar& end, const Scalar& step, const TensorOptions& options = {});
inline Tensor arange(const Scalar& start, const Scalar& end, const TensorOptions& options = {}) {
  return arange(start, end, 1, options);
}
inline Tensor arange(const Scalar& end, const TensorOptions& options = {}) { return arange(0, end, 1, options); }

Tensor rand(const Dims& sizes, const TensorOptions& options = {});
Tensor randn(const Dims& sizes, const TensorOptions& options = {});
Tensor randint(int64_t low, int64_t high, const Dims& sizes, const TensorOptions& options = {});
inline Tensor randint(int64_t high, const Dims& sizes, const TensorOptions& options = {}) {
  return randint(0, high, sizes, options);
}
Tensor rand_like(const Tensor& model, const TensorOptions& options = {});
Tensor randn_like(const Tensor& model, const TensorOptions& options = {});
Tensor dropout(const Tensor& input, double p = 0.5, bool train = true);

inline Tensor add(const Tensor& a, const Tensor& b, const Scalar& alpha = 1) { return a.add(b, alpha); }
inline Tensor sub(const Tensor& a, const Tensor& b, const Scalar& alpha = 1) { return a.sub(b, alpha); }
inline Tensor mul(const Tensor& a, const Tensor& b) { return a.mul(b); }
inline Tensor div(const Tensor& a, const Tensor& b) { return a.div(b); }
Tensor maximum(const Tensor& a, const Tensor& b);
Tensor minimum(const Tensor& a, const Tensor& b);

inline Tensor operator+(const Tensor& a, const Tensor& b) { return a.add(b); }
inline Tensor operator+(const Tensor& a, const Scalar& b) { return a.add(b); }
inline Tensor operator+(const Scalar& a, const Tensor& b) { return b.add(a); }
inline Tensor operator-(const Tensor& a, const Tensor& b) { return a.sub(b); }
inline Tensor operator-(const Tensor& a, const Scalar& b) { return a.sub(b); }
Tensor operator-(const Scalar& a, const Tensor& b);
inline Tensor operator-(const Tensor& a) { return a.neg(); }
inline Tensor operator*(const Tensor& a, const Tensor& b) { return a.mul(b); }
inline Tensor operator*(const Tensor& a, const Scalar& b) { return a.mul(b); }
inline Tensor operator*(const Scalar& a, const Tensor& b) { return b.mul(a); }
inline Tensor operator/(const Tensor& a, const Tensor& b) { return a.div(b); }
inline Tensor operator/(const Tensor& a, const Scalar& b) { return a.div(b); }
Tensor operator/(const Scalar& a, const Tensor& b);
inline Tensor operator+=(const Tensor& a, const Tensor& b) { return a.add_(b); }
inline Tensor operator+=(const Tensor& a, const Scalar& b) { return a.add_(b); }
inline Tensor operator-=(const Tensor& a, const Tensor& b) { return a.sub_(b); }
inline Tensor operator-=(const Tensor& a, const Scalar& b) { return a.sub_(b); }
inline Tensor operator*=(const Tensor& a, const Tensor& b) { return a.mul_(b); }
inline Tensor operator*=(const Tensor& a, const Scalar& b) { return a.mul_(b); }
inline Tensor operator/=(const Tensor& a, const Tensor& b) { return a.div_(b); }
inline Tensor operator/=(const Tensor& a, const Scalar& b) { return a.div_(b); }

// Elementwise; the results are bool.
Tensor operator==(const Tensor& a, const Tensor& b);
Tensor operator==(const Tensor& a, const Scalar& b);
Tensor operator!=(const Tensor& a, const Tensor& b);
Tensor operator!=(const Tensor& a, const Scalar& b);
Tensor operator<(const Tensor& a, const Tensor& b);
Tensor operator<(const Tensor& a, const Scalar& b);
Tensor operator<=(const Tensor& a, const Tensor& b);
Tensor operator<=(const Tensor& a, const Scalar& b);
Tensor operator>(const Tensor& a, const Tensor& b);
Tensor operator>(const Tensor& a, const Scalar& b);
Tensor operator>=(const Tensor& a, const Tensor& b);
Tensor operator>=(const Tensor& a, const Scalar& b);
// The same shape and elements. Waits for the device.
bool equal(const Tensor& a, const Tensor& b);

inline Tensor neg(const Tensor& input) { return input.neg(); }
inline Tensor abs(const Tensor& input) { return input.abs(); }
inline Tensor exp(const Tensor& input) { return input.exp(); }
inline Tensor log(const Tensor& input) { return input.log(); }
inline Tensor sqrt(const Tensor& input) { return input.sqrt(); }
inline Tensor rsqrt(const Tensor& input) { return input.rsqrt(); }
inline Tensor pow(const Tensor& input, const Scalar& exponent) { return input.pow(exponent); }
inline Tensor clamp(const Tensor& input, const std::optional<Scalar>& min, const std::optional<Scalar>& max = {}) {
  return input.clamp(min, max);
}
inline Tensor relu(const Tensor& input) { return input.relu(); }
inline Tensor relu_(const Tensor& input) { return input.relu_(); }
inline Tensor sigmoid(const Tensor& input) { return input.sigmoid(); }
inline Tensor tanh(const Tensor& input) { return input.tanh(); }
Tensor leaky_relu(const Tensor& input, const Scalar& negative_slope = 0.01);
Tensor gelu(const Tensor& input);
Tensor silu(const Tensor& input);
inline Tensor softmax(const Tensor& input, int64_t dim) { return input.softmax(dim); }
inline Tensor log_softmax(const Tensor& input, int64_t dim) { return input.log_softmax(dim); }

inline Tensor sum(const Tensor& input, const Dims& dims = {}, bool keepdim = false) { return input.sum(dims, keepdim); }
inline Tensor mean(const Tensor& input, const Dims& dims = {}, bool keepdim = false) {
  return input.mean(dims, keepdim);
}
inline Tensor argmax(const Tensor& input, std::optional<int64_t> dim = {}, bool keepdim = false) {
  return input.argmax(dim, keepdim);
}

inline Tensor reshape(const Tensor& input, const Dims& sizes) { return input.reshape(sizes); }
inline Tensor permute(const Tensor& input, const Dims& dims) { return input.permute(dims); }
inline Tensor flatten(const Tensor& input, int64_t start_dim = 0, int64_t end_dim = -1) {
  return input.flatten(start_dim, end_dim);
}
Tensor cat(const std::vector<Tensor>& tensors, int64_t dim = 0);
Tensor stack(const std::vector<Tensor>& tensors, int64_t dim = 0);

inline Tensor matmul(const Tensor& a, const Tensor& b) { return a.matmul(b); }
Tensor linear(const Tensor& input, const Tensor& weight, const Tensor& bias = {});

// Sizes along height and width are one number for both, or two. Results are stored channels-last.
Tensor conv2d(const Tensor& input, const Tensor& weight, const Tensor& bias = {}, const Dims& stride = 1,
              const Dims& padding = 0, const Dims& dilation = 1, int64_t groups = 1);
// No stride means the kernel's size.
Tensor max_pool2d(const Tensor& input, const Dims& kernel_size, const Dims& stride = {}, const Dims& padding = 0,
                  const Dims& dilation = 1, bool ceil_mode = false);
Tensor avg_pool2d(const Tensor& input, const Dims& kernel_size, const Dims& stride = {}, const Dims& padding = 0,
                  bool ceil_mode = false, bool count_include_pad = true);
Tensor adaptive_avg_pool2d(const Tensor& input, const Dims& output_size);

// These choose the engine of a convolution on a GPU. The choice is made once for each problem and setting, and all
// devices of a card share it. With tuning, the default, it is the fastest by timing, and the plan cache keeps it for
// later runs. Without, it is the libraries' first suggestion. The default limit on the workspace is twice the bytes of
// the operands, and a quarter of what the budget can spare.
void set_conv_tuning(bool enabled);
void set_conv_workspace_limit(std::optional<size_t> bytes);
// An empty path for none. The default is $REMAT_PLAN_CACHE, or else ~/.cache/remat/plans.jsonl.
void set_plan_cache(const std::string& path);

// The weight, the bias and, in training, the running statistics may be undefined.
Tensor batch_norm(const Tensor& input, const Tensor& weight, const Tensor& bias, const Tensor& running_mean,
                  const Tensor& running_var, bool training, double momentum = 0.1, double eps = 1e-5);
// relu(batch_norm(input) + residual), fused. The residual may be undefined.
Tensor batch_norm_add_relu(const Tensor& input, const Tensor& residual, const Tensor& weight, const Tensor& bias,
                           const Tensor& running_mean, const Tensor& running_var, bool training, double momentum = 0.1,
                           double eps = 1e-5);

enum class Reduction : uint8_t { None, Mean, Sum };

struct CrossEntropyOptions {
  int64_t ignore_index = -100;
  Reduction reduction = Reduction::Mean;
  double label_smoothing = 0;
};
// Logits of [C], [N, C] or [N, C, ...], and int64 class indices. On a GPU, a label out of range makes the loss NaN and
// is reported by the next call that waits for the device.
Tensor cross_entropy(const Tensor& input, const Tensor& target, const CrossEntropyOptions& options = {});
Tensor mse_loss(const Tensor& input, const Tensor& target, Reduction reduction = Reduction::Mean);

}  // namespace remat
