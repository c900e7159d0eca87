#include <remat/ops/convolution/convolution.h>

#include <remat/ops/convolution/fold.h>
#include <remat/ops/convolution/plan_file.h>
#include <remat/runtime/hash.h>

#include <mutex>

namespace remat {
namespace internal {
namespace {

std::mutex settings_mutex;

ConvSettings& settings() {
  static auto* const instance = new ConvSettings{.workspace_limit = {}, .cache = PlanFile::default_path()};
  return *instance;
}

class Conv final : public Op {
 public:
  // A GPU's engine is chosen beforehand.
  Conv(const Convolution& conv, Preparation engine) : conv_(conv), engine_(std::move(engine)) {}
  const char* name() const override { return conv_.name(); }
  Specs outputs(std::span<const Spec> inputs) const override { return {conv_.result_spec(inputs[0].dtype)}; }

  double flops(const Problem& /*problem*/) const override {
    const int64_t taps = conv_.in_channels / conv_.groups * conv_.kernel.h * conv_.kernel.w;
    return 2 * static_cast<double>(conv_.batch * conv_.output.h * conv_.output.w * conv_.out_channels) *
           static_cast<double>(taps);
  }

  uint64_t variant() const override {
    uint64_t hash = 0;
    for (const int64_t part : conv_.key()) hash = mix(hash, part);
    return hash;
  }

  Preparation prepare(const Problem& problem) const override {
    return problem.on_cuda ? engine_ : prepare_cpu_convolution(problem, conv_);
  }

  void run(const Launch& launch) const override {
    if constexpr (kWithCuda) {
      if (launch.on_cuda) return run_cuda_convolution(launch, conv_);
    }
    run_cpu_convolution(launch, conv_);
  }

 private:
  Convolution conv_;
  Preparation engine_;
};

Tensor convolve(Convolution conv, ConvPass pass, const Tensor& first, const Tensor& second, const Tensor& addend = {}) {
  const NoGradGuard no_grad;
  conv.pass = pass;
  if (conv.batch == 0) return full_with_spec(conv.result_spec(first.dtype()), first.device(), 0);
  const bool on_cuda = first.device().is_cuda();
  conv.has_addend = addend.defined() && on_cuda && conv.is_pointwise();
  // OpenBLAS has no bfloat16, so the CPU widens the operands and rounds the result.
  const DType dtype = on_cuda ? first.dtype() : kFloat32;
  const Tensors inputs{as_channels_last(first, dtype), as_channels_last(second, dtype),
                       conv.has_addend ? as_channels_last(addend, dtype) : Tensor()};
  Preparation engine;
  if constexpr (kWithCuda) {
    if (on_cuda) engine = choose_cuda_convolution(conv, inputs);
  }
  Tensor result = execute(std::make_shared<Conv>(conv, std::move(engine)), inputs)[0].to(first.dtype());
  return addend.defined() && !conv.has_addend ? result.add_(addend) : result;
}

Convolution describe(const Tensor& input, const Tensor& weight, const Dims& stride, const Dims& padding,
                     const Dims& dilation, int64_t groups) {
  require(input.dim() == 4 && weight.dim() == 4 && weight.numel() > 0, "conv2d: needs an input [N, C, H, W] and a ",
          "weight [K, C / groups, R, S], got ", input.sizes(), " and ", weight.sizes());
  require(groups > 0 && weight.size(0) % groups == 0 && weight.size(1) * groups == input.size(1),
          "conv2d: an input of shape ", input.sizes(), " does not go with a weight of shape ", weight.sizes(), " in ",
          groups, groups == 1 ? " group" : " groups");
  Convolution conv{.pass = ConvPass::kForward,
                   .batch = input.size(0),
                   .in_channels = input.size(1),
                   .out_channels = weight.size(0),
                   .groups = groups,
                   .input = {input.size(2), input.size(3)},
                   .kernel = {weight.size(2), weight.size(3)},
                   .output = {},
                   .stride = extent_2d("conv2d", "stride", stride, 1),
                   .padding = extent_2d("conv2d", "padding", padding, 0),
                   .dilation = extent_2d("conv2d", "dilation", dilation, 1),
                   .tf32 = allow_tf32()};
  const int64_t spare_h = conv.input.h + 2 * conv.padding.h - conv.dilation.h * (conv.kernel.h - 1) - 1;
  const int64_t spare_w = conv.input.w + 2 * conv.padding.w - conv.dilation.w * (conv.kernel.w - 1) - 1;
  require(spare_h >= 0 && spare_w >= 0 && conv.input.h > 0 && conv.input.w > 0, "conv2d: an input of shape ",
          input.sizes(), " with padding ", padding, " is smaller than the kernel of a weight of shape ",
          weight.sizes());
  conv.output = {spare_h / conv.stride.h + 1, spare_w / conv.stride.w + 1};
  return conv;
}

}  // namespace

const char* Convolution::name() const {
  return pass == ConvPass::kForward         ? "conv2d"
         : pass == ConvPass::kInputGradient ? "conv2d_input_grad"
                                            : "conv2d_weight_grad";
}

Spec Convolution::result_spec(DType dtype) const {
  return channels_last_spec(pass == ConvPass::kForward         ? output_sizes()
                            : pass == ConvPass::kInputGradient ? input_sizes()
                                                               : weight_sizes(),
                            dtype);
}

bool Convolution::is_pointwise() const {
  return groups == 1 && kernel.h * kernel.w * stride.h * stride.w == 1 && padding.h + padding.w == 0 &&
         batch * input.h * input.w <= INT32_MAX;
}

std::string Convolution::describe() const {
  std::string text = concat(name(), " of ", input_sizes(), " by ", weight_sizes());
  const auto add = [&](const char* attribute, Extent2d value, int64_t usual) {
    if (value.h != usual || value.w != usual) text += concat(", ", attribute, " ", Dims{value.h, value.w});
  };
  add("stride", stride, 1);
  add("padding", padding, 0);
  add("dilation", dilation, 1);
  return has_addend ? text + ", accumulating" : text;
}

std::vector<int64_t> Convolution::key() const {
  return {static_cast<int64_t>(pass),
          batch,
          in_channels,
          out_channels,
          groups,
          input.h,
          input.w,
          kernel.h,
          kernel.w,
          stride.h,
          stride.w,
          padding.h,
          padding.w,
          dilation.h,
          dilation.w,
          tf32 ? 1 : 0,
          has_addend ? 1 : 0};
}

ConvPointers conv_pointers(const Launch& launch, ConvPass pass) {
  std::byte* first = launch.inputs[0].data;
  std::byte* second = launch.inputs[1].data;
  std::byte* result = launch.outputs[0].data;
  if (pass == ConvPass::kForward) return {first, second, result};
  return pass == ConvPass::kInputGradient ? ConvPointers{result, first, second} : ConvPointers{first, result, second};
}

ConvSettings conv_settings() {
  const std::lock_guard lock(settings_mutex);
  return settings();
}

}  // namespace internal

using namespace internal;

void set_conv_tuning(bool enabled) {
  const std::lock_guard lock(settings_mutex);
  settings().tuning = enabled;
}

void set_conv_workspace_limit(std::optional<size_t> bytes) {
  const std::lock_guard lock(settings_mutex);
  settings().workspace_limit = bytes;
}

void set_plan_cache(const std::string& path) {
  const std::lock_guard lock(settings_mutex);
  settings().cache = path;
}

Tensor conv2d(const Tensor& input, const Tensor& weight, const Tensor& bias, const Dims& stride, const Dims& padding,
              const Dims& dilation, int64_t groups) {
  if (input.dim() == 3) return conv2d(input.unsqueeze(0), weight, bias, stride, padding, dilation, groups).squeeze(0);
  require_same_device("conv2d", {input, weight, bias});
  require_floating("conv2d", input);
  require_floating("conv2d", weight);
  if (!is_autocast_enabled()) require_same_dtype("conv2d", input, {weight, bias});
  const Convolution conv = describe(input, weight, stride, padding, dilation, groups);
  if (bias.defined()) {
    require(bias.sizes() == conv.out_channels, "conv2d: a bias of shape ", bias.sizes(),
            " does not go with a weight of shape ", weight.sizes());
  }

  const DType dtype = is_autocast_enabled() ? kBFloat16 : input.dtype();
  const Tensor x = as_channels_last(input, dtype);
  const Tensor w = as_channels_last(weight, dtype);
  const bool uses_tensor_cores = dtype == kBFloat16 || conv.tf32;
  if (uses_tensor_cores && gains_from_folding(conv))
    return conv2d(fold_input(conv, x), fold_weight(conv, w), cast_if_defined(bias, dtype));
  Tensor result = convolve(conv, ConvPass::kForward, x, w);
  if (wants_gradient({x, w})) {
    attach_gradient(result, "conv2d", {x, w}, {w.requires_grad() ? x : Tensor(), x.requires_grad() ? w : Tensor()},
                    [conv](const Backward& b) {
                      const Tensor grad = as_channels_last(b.grad, b.grad.dtype());
                      Tensors grads(2);
                      if (b.needs(1)) grads[1] = convolve(conv, ConvPass::kWeightGradient, b.saved[0], grad);
                      if (b.needs(0)) {
                        const Tensor gathered = conv.is_pointwise() ? b.take_gathered(0) : Tensor();
                        grads[0] = convolve(conv, ConvPass::kInputGradient, b.saved[1], grad, gathered);
                      }
                      return grads;
                    });
  }
  return bias.defined() ? result.add_(bias.to(dtype).view({-1, 1, 1})) : result;
}

}  // namespace remat
