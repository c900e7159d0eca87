#include <remat/nn/optim/clip.h>

#include <remat/nn/optim/gradients.h>
#include <remat/ops/common.h>
#include <remat/ops/reduction/squares.h>

#include <cmath>

namespace remat::nn::utils {
namespace {

using namespace internal;

Tensor total_norm(const Tensors& grads, double norm_type) {
  Tensors parts;
  for (const Tensor& grad : grads) {
    parts.push_back(norm_type == 2          ? sum_of_squares(grad)
                    : std::isinf(norm_type) ? grad.abs().max().to(kFloat32)
                                            : grad.to(kFloat32).abs().pow(norm_type).sum());
  }
  return std::isinf(norm_type) ? stack(parts).max() : stack(parts).sum().pow(1 / norm_type);
}

}  // namespace

TotalNorm clip_grad_norm_(const std::vector<Tensor>& parameters, double max_norm, double norm_type) {
  require(max_norm >= 0 && norm_type > 0,
          "clip_grad_norm_: max_norm cannot be negative and norm_type must be positive, got ", max_norm, " and ",
          norm_type);
  const NoGradGuard no_grad;
  const Tensors grads = present_gradients(parameters);
  if (grads.empty()) return {zeros({})};
  require_same_device("clip_grad_norm_", grads);
  const Tensor norm = total_norm(grads, norm_type);
  const Tensor scale = (max_norm / (norm + 1e-6)).clamp({}, 1);
  for (const Tensor& grad : grads) grad.mul_(scale);
  return {norm};
}

void clip_grad_value_(const std::vector<Tensor>& parameters, double clip_value) {
  require(clip_value >= 0, "clip_grad_value_: clip_value cannot be negative, got ", clip_value);
  const NoGradGuard no_grad;
  for (const Tensor& grad : present_gradients(parameters)) grad.clamp_(-clip_value, clip_value);
}

}  // namespace remat::nn::utils
