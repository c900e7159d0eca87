// Losses whose targets are probabilities. Each is made of other ops, and computes in float32.
#include <remat/ops/softmax/cross_entropy.h>

namespace remat {
namespace internal {
namespace {

void require_pair(const char* op, const Tensor& input, const Tensor& target) {
  require_same_device(op, {input, target});
  require_floating(op, input);
  require_floating(op, target);
  require(input.sizes() == target.sizes(), op, ": the input has shape ", input.sizes(), ", the target ",
          target.sizes());
}

Tensor checked_weight(const char* op, const char* name, const Tensor& weight, const Tensor& input) {
  require_same_device(op, {input, weight});
  require(broadcast_sizes(weight.sizes(), input.sizes()) == input.sizes(), op, ": a ", name, " of shape ",
          weight.sizes(), " does not broadcast to the input's ", input.sizes());
  return weight.to(kFloat32);
}

Tensor reduced(const Tensor& losses, Reduction reduction, const Tensor& input) {
  const Tensor loss = reduce_losses(losses, reduction);
  return is_autocast_enabled() ? loss : loss.to(input.dtype());
}

// PyTorch's bounds: each logarithm is at least -100, and the gradient's divisor at least 1e-12.
Tensor bounded_log(const Tensor& probability) { return probability.log().clamp(-100); }

Tensor binary_losses(const Tensor& input, const Tensor& target) {
  const Tensor p = input.detach();
  const Tensor y = target.detach();
  Tensor losses = (y - 1) * bounded_log(1 - p) - y * bounded_log(p);
  if (wants_gradient({input, target})) {
    attach_gradient(losses, "binary_cross_entropy", {input, target}, {p, y}, [](const Backward& b) {
      const Tensor& predicted = b.saved[0];
      Tensors grads(2);
      if (b.needs(0)) grads[0] = b.grad * (predicted - b.saved[1]) / (predicted * (1 - predicted)).clamp(1e-12);
      if (b.needs(1)) grads[1] = b.grad * ((1 - predicted).log() - predicted.log());
      return grads;
    });
  }
  return losses;
}

}  // namespace

Tensor soft_cross_entropy(const Tensor& input, const Tensor& target, const CrossEntropyOptions& options) {
  require_pair("cross_entropy", input, target);
  require(options.ignore_index < 0, "cross_entropy: ignore_index needs class indices, not probabilities");
  require_smoothing("cross_entropy", options);
  const int64_t axis = input.dim() > 1 ? 1 : 0;
  Tensor shares = target.to(kFloat32);
  if (const double smoothing = options.label_smoothing; smoothing > 0) {
    shares = shares * (1 - smoothing) + smoothing / static_cast<double>(input.size(axis));
  }
  return reduced(-(shares * input.to(kFloat32).log_softmax(axis)).sum(axis), options.reduction, input);
}

}  // namespace internal

using namespace internal;

Tensor binary_cross_entropy(const Tensor& input, const Tensor& target, const Tensor& weight, Reduction reduction) {
  constexpr const char* kName = "binary_cross_entropy";
  require_pair(kName, input, target);
  Tensor losses = binary_losses(input.to(kFloat32), target.to(kFloat32));
  if (weight.defined()) losses = losses * checked_weight(kName, "weight", weight, input);
  return reduced(losses, reduction, input);
}

Tensor binary_cross_entropy_with_logits(const Tensor& input, const Tensor& target, const Tensor& weight,
                                        const Tensor& pos_weight, Reduction reduction) {
  constexpr const char* kName = "binary_cross_entropy_with_logits";
  require_pair(kName, input, target);
  const Tensor logits = input.to(kFloat32);
  const Tensor shares = target.to(kFloat32);
  const Tensor positive =
      pos_weight.defined() ? shares * checked_weight(kName, "pos_weight", pos_weight, input) : shares;
  Tensor losses = (shares - 1) * log_sigmoid(-logits) - positive * log_sigmoid(logits);
  if (weight.defined()) losses = losses * checked_weight(kName, "weight", weight, input);
  return reduced(losses, reduction, input);
}

Tensor kl_div(const Tensor& input, const Tensor& target, const KLDivOptions& options) {
  require_same_device("kl_div", {input, target});
  require_floating("kl_div", input);
  require_floating("kl_div", target);
  require(broadcast_sizes(input.sizes(), target.sizes()).has_value(), "kl_div: shapes ", input.sizes(), " and ",
          target.sizes(), " do not broadcast");
  const Tensor given = target.to(kFloat32);
  const Tensor shares = options.log_target ? given.exp() : given;
  const Tensor logs = options.log_target ? given : given.masked_fill(given == 0, 1).log();
  const Tensor losses = shares * (logs - input.to(kFloat32));
  switch (options.reduction) {
    case KLDivReduction::None:
      return reduced(losses, Reduction::None, input);
    case KLDivReduction::Mean:
      return reduced(losses, Reduction::Mean, input);
    case KLDivReduction::Sum:
      return reduced(losses, Reduction::Sum, input);
    case KLDivReduction::BatchMean:
      break;
  }
  return reduced(losses.sum() / (input.dim() == 0 ? 1 : input.size(0)), Reduction::None, input);
}

}  // namespace remat
