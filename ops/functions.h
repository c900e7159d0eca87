// Making and combining tensors. Names, argument order and defaults are libtorch's.
#pragma once

#include <remat/runtime/tensor/tensor.h>

#include <optional>
#include <string_view>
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
inline Tensor multinomial(const Tensor& input, int64_t num_samples, bool replacement = false) {
  return input.multinomial(num_samples, replacement);
}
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
template <class Other>
Tensor eq(const Tensor& a, const Other& b) {
  return a == b;
}
template <class Other>
Tensor ne(const Tensor& a, const Other& b) {
  return a != b;
}
template <class Other>
Tensor lt(const Tensor& a, const Other& b) {
  return a < b;
}
template <class Other>
Tensor le(const Tensor& a, const Other& b) {
  return a <= b;
}
template <class Other>
Tensor gt(const Tensor& a, const Other& b) {
  return a > b;
}
template <class Other>
Tensor ge(const Tensor& a, const Other& b) {
  return a >= b;
}
inline Tensor logical_not(const Tensor& input) { return input == 0; }
inline Tensor logical_and(const Tensor& a, const Tensor& b) { return minimum(a != 0, b != 0); }
inline Tensor logical_or(const Tensor& a, const Tensor& b) { return maximum(a != 0, b != 0); }
Tensor where(const Tensor& condition, const Tensor& a, const Tensor& b);
Tensor where(const Tensor& condition, const Tensor& a, const Scalar& b);
Tensor where(const Tensor& condition, const Scalar& a, const Tensor& b);
Tensor where(const Tensor& condition, const Scalar& a, const Scalar& b);
inline Tensor masked_fill(const Tensor& input, const Tensor& mask, const Scalar& value) {
  return input.masked_fill(mask, value);
}
Tensor tril(const Tensor& input, int64_t diagonal = 0);
Tensor triu(const Tensor& input, int64_t diagonal = 0);
// The same shape and elements. Waits for the device.
bool equal(const Tensor& a, const Tensor& b);

inline Tensor neg(const Tensor& input) { return input.neg(); }
inline Tensor abs(const Tensor& input) { return input.abs(); }
inline Tensor sign(const Tensor& input) { return input.sign(); }
inline Tensor sin(const Tensor& input) { return input.sin(); }
inline Tensor cos(const Tensor& input) { return input.cos(); }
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
Tensor log_sigmoid(const Tensor& input);
inline Tensor tanh(const Tensor& input) { return input.tanh(); }
Tensor leaky_relu(const Tensor& input, const Scalar& negative_slope = 0.01);
Tensor gelu(const Tensor& input);
// "none" or "tanh".
Tensor gelu(const Tensor& input, std::string_view approximate);
Tensor silu(const Tensor& input);
// silu(gate) * up, with the same bits. For tensors of one shape and dtype it is one pass that keeps nothing in between.
Tensor swiglu(const Tensor& gate, const Tensor& up);
inline Tensor softmax(const Tensor& input, int64_t dim) { return input.softmax(dim); }
inline Tensor log_softmax(const Tensor& input, int64_t dim) { return input.log_softmax(dim); }

inline Tensor sum(const Tensor& input, const Dims& dims = {}, bool keepdim = false) { return input.sum(dims, keepdim); }
inline Tensor mean(const Tensor& input, const Dims& dims = {}, bool keepdim = false) {
  return input.mean(dims, keepdim);
}
inline Tensor logsumexp(const Tensor& input, const Dims& dims, bool keepdim = false) {
  return input.logsumexp(dims, keepdim);
}
inline Tensor cumsum(const Tensor& input, int64_t dim, std::optional<DType> dtype = {}) {
  return input.cumsum(dim, dtype);
}
inline std::tuple<Tensor, Tensor> sort(const Tensor& input, int64_t dim = -1, bool descending = false) {
  return input.sort(dim, descending);
}
inline std::tuple<Tensor, Tensor> topk(const Tensor& input, int64_t k, int64_t dim = -1, bool largest = true,
                                       bool sorted = true) {
  return input.topk(k, dim, largest, sorted);
}
inline Tensor argsort(const Tensor& input, int64_t dim = -1, bool descending = false) {
  return input.argsort(dim, descending);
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

inline std::vector<Tensor> split(const Tensor& input, int64_t split_size, int64_t dim = 0) {
  return input.split(split_size, dim);
}
inline std::vector<Tensor> split_with_sizes(const Tensor& input, const std::vector<int64_t>& sizes, int64_t dim = 0) {
  return input.split_with_sizes(sizes, dim);
}
inline std::vector<Tensor> chunk(const Tensor& input, int64_t chunks, int64_t dim = 0) {
  return input.chunk(chunks, dim);
}
inline Tensor index_select(const Tensor& input, int64_t dim, const Tensor& index) {
  return input.index_select(dim, index);
}
inline Tensor gather(const Tensor& input, int64_t dim, const Tensor& index) { return input.gather(dim, index); }
inline Tensor scatter(const Tensor& input, int64_t dim, const Tensor& index, const Tensor& src) {
  return input.scatter(dim, index, src);
}
inline Tensor scatter(const Tensor& input, int64_t dim, const Tensor& index, const Scalar& value) {
  return input.scatter(dim, index, value);
}
inline Tensor scatter_add(const Tensor& input, int64_t dim, const Tensor& index, const Tensor& src) {
  return input.scatter_add(dim, index, src);
}
// A pair of amounts for each of the last dimensions, the last first; negative ones cut. The modes are "constant",
// "reflect", "replicate" and "circular".
Tensor pad(const Tensor& input, const Dims& pad, std::string_view mode = "constant", const Scalar& value = 0);

inline Tensor matmul(const Tensor& a, const Tensor& b) { return a.matmul(b); }
Tensor bmm(const Tensor& a, const Tensor& b);
// beta * input + alpha * mat1 x mat2. With both 1 and an input of the result's shape, a GPU adds as it multiplies.
Tensor addmm(const Tensor& input, const Tensor& mat1, const Tensor& mat2, const Scalar& beta = 1,
             const Scalar& alpha = 1);

}  // namespace remat
