#include <remat/nn/modules/init.h>

#include <remat/ops/common.h>

#include <cmath>
#include <numbers>
#include <numeric>

namespace remat::nn::init {
namespace {

using internal::require;

struct Fans {
  double in;
  double out;
};

// Neither is 0 for a tensor that has elements.
Fans fans_of(const char* op, const Tensor& tensor) {
  require(tensor.dim() >= 2, op, ": needs at least two dimensions, got shape ", tensor.sizes());
  const auto elements = static_cast<double>(tensor.numel());
  if (elements == 0) return {1, 1};
  return {elements / static_cast<double>(tensor.size(0)), elements / static_cast<double>(tensor.size(1))};
}

double xavier_deviation(const char* op, const Tensor& tensor, double gain) {
  const Fans fans = fans_of(op, tensor);
  return gain * std::sqrt(2 / (fans.in + fans.out));
}

double kaiming_deviation(const char* op, const Tensor& tensor, double gain, FanModeType mode) {
  const Fans fans = fans_of(op, tensor);
  return gain / std::sqrt(mode == kFanIn ? fans.in : fans.out);
}

Tensor uniform_with_deviation(const Tensor& tensor, double deviation) {
  return uniform_(tensor, -std::numbers::sqrt3 * deviation, std::numbers::sqrt3 * deviation);
}

Tensor overwrite_with(const Tensor& target, const Tensor& values) {
  const NoGradGuard no_grad;
  return target.copy_(values.reshape(target.sizes()));
}

// The standard normal's quantile within [low, high], by bisection. Far out, only the upper tail's erfc is precise.
double quantile_between(double low, double high, double share) {
  if (high < 0) return -quantile_between(-high, -low, share);
  const auto tail = [](double x) { return std::erfc(x / std::numbers::sqrt2); };
  const double wanted = std::lerp(tail(low), tail(high), share);
  constexpr double kBeyondAllDraws = 40;
  low = std::max(low, -kBeyondAllDraws);
  high = std::min(high, std::max(low, kBeyondAllDraws));
  for (int halving = 0; halving < 32; ++halving) {
    const double middle = (low + high) / 2;
    (tail(middle) > wanted ? low : high) = middle;
  }
  return low;
}

// Gram-Schmidt by halves, so that nearly all of the work is in matrix products.
void orthonormalize(const Tensor& rows) {
  const int64_t count = rows.size(0);
  if (count == 1) {
    rows.mul_(rows.square().sum().rsqrt());
    return;
  }
  const Tensor done = rows.slice(0, 0, count / 2);
  const Tensor rest = rows.slice(0, count / 2);
  orthonormalize(done);
  rest.sub_(rest.matmul(done.t()).matmul(done));
  orthonormalize(rest);
}

}  // namespace

double calculate_gain(NonlinearityType nonlinearity, double param) {
  if (nonlinearity == kTanh) return 5.0 / 3;
  if (nonlinearity == kReLU) return std::numbers::sqrt2;
  return nonlinearity == kLeakyReLU ? std::sqrt(2 / (1 + param * param)) : 1;
}

Tensor constant_(const Tensor& tensor, const Scalar& value) {
  const NoGradGuard no_grad;
  return tensor.fill_(value);
}

Tensor eye_(const Tensor& matrix) {
  require(matrix.dim() == 2, "eye_: needs a matrix, got shape ", matrix.sizes());
  const TensorOptions beside{.device = matrix.device()};
  return overwrite_with(matrix, arange(matrix.size(0), beside).unsqueeze(1) == arange(matrix.size(1), beside));
}

Tensor dirac_(const Tensor& tensor) {
  require(tensor.dim() >= 3 && tensor.dim() <= 5, "dirac_: needs 3 to 5 dimensions, got shape ", tensor.sizes());
  if (tensor.numel() == 0) return tensor;
  const NoGradGuard no_grad;
  Tensor centre = tensor.zero_();
  while (centre.dim() > 2) centre = centre.select(2, centre.size(2) / 2);
  eye_(centre);
  return tensor;
}

Tensor uniform_(const Tensor& tensor, double low, double high) {
  const NoGradGuard no_grad;
  return tensor.uniform_(low, high);
}

Tensor normal_(const Tensor& tensor, double mean, double std) {
  const NoGradGuard no_grad;
  return tensor.normal_(mean, std);
}

Tensor xavier_uniform_(const Tensor& tensor, double gain) {
  return uniform_with_deviation(tensor, xavier_deviation("xavier_uniform_", tensor, gain));
}

Tensor xavier_normal_(const Tensor& tensor, double gain) {
  return normal_(tensor, 0, xavier_deviation("xavier_normal_", tensor, gain));
}

Tensor kaiming_uniform_(const Tensor& tensor, double a, FanModeType mode, NonlinearityType nonlinearity) {
  return uniform_with_deviation(tensor,
                                kaiming_deviation("kaiming_uniform_", tensor, calculate_gain(nonlinearity, a), mode));
}

Tensor kaiming_normal_(const Tensor& tensor, double a, FanModeType mode, NonlinearityType nonlinearity) {
  return normal_(tensor, 0, kaiming_deviation("kaiming_normal_", tensor, calculate_gain(nonlinearity, a), mode));
}

Tensor trunc_normal_(const Tensor& tensor, double mean, double std, double a, double b) {
  internal::require_floating("trunc_normal_", tensor);
  require(std > 0 && a <= b, "trunc_normal_: needs a positive std and a <= b, got ", std, ", ", a, " and ", b);
  // Most draws are inside already. Replacing the others by draws of the truncated distribution leaves it exact.
  std::vector<float> values = (randn(tensor.numel()) * std + mean).to_vector<float>();
  const auto is_outside = [&](float value) { return value < a || value > b; };
  const std::vector<float> shares = rand(std::ranges::count_if(values, is_outside)).to_vector<float>();
  auto share = shares.begin();
  for (float& value : values) {
    if (!is_outside(value)) continue;
    const double inside = mean + std * quantile_between((a - mean) / std, (b - mean) / std, *share++);
    value = static_cast<float>(std::clamp(inside, a, b));
  }
  return overwrite_with(tensor, remat::tensor(values));
}

Tensor orthogonal_(const Tensor& tensor, double gain) {
  require(tensor.dim() >= 2, "orthogonal_: needs at least two dimensions, got shape ", tensor.sizes());
  internal::require_floating("orthogonal_", tensor);
  if (tensor.numel() == 0) return tensor;
  const AutocastGuard no_autocast(false);
  const int64_t rows = tensor.size(0);
  const int64_t columns = tensor.numel() / rows;
  const Tensor wide = randn({std::min(rows, columns), std::max(rows, columns)});
  // Each pass mends the rounding of the one before, which is large for a square matrix.
  for (int pass = 0; pass < 3; ++pass) orthonormalize(wide);
  return overwrite_with(tensor, (rows <= columns ? wide : wide.t()) * gain);
}

Tensor sparse_(const Tensor& matrix, double sparsity, double std) {
  require(matrix.dim() == 2, "sparse_: needs a matrix, got shape ", matrix.sizes());
  internal::require_floating("sparse_", matrix);
  require(sparsity >= 0 && sparsity <= 1, "sparse_: the sparsity must be from 0 to 1, got ", sparsity);
  const auto rows = static_cast<size_t>(matrix.size(0));
  const auto zeros_in_column = static_cast<size_t>(std::ceil(sparsity * static_cast<double>(rows)));
  const Dims by_columns{matrix.size(1), matrix.size(0)};
  std::vector<float> values = zeros(by_columns).normal_(0, std).to_vector<float>();
  const std::vector<float> lots = rand(by_columns).to_vector<float>();
  std::vector<size_t> order(rows);
  for (size_t first = 0; first < values.size(); first += rows) {
    std::iota(order.begin(), order.end(), first);
    std::ranges::sort(order, {}, [&](size_t i) { return std::pair(lots[i], i); });
    for (size_t i = 0; i < zeros_in_column; ++i) values[order[i]] = 0;
  }
  return overwrite_with(matrix, tensor(values).view(by_columns).t());
}

}  // namespace remat::nn::init
