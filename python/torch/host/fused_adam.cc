// aten::_fused_adamw_ on the host's cores, with the bits of PyTorch's CUDA kernel, as its machine code for Hopper
// computes them. With no weight decay, those are the bits of aten::_fused_adam_ too.
#include <remat/base/vectors.h>
#include <remat/python/torch/host/float_formats.h>
#include <remat/python/torch/host/host_op.h>

#include <ATen/ops/pow.h>
#include <ATen/ops/stack.h>

namespace remat::internal {
namespace {

// The op's arguments. The first four lists are the operands of the formula.
enum Slot : uint8_t {
  kMaxSquares = 4,
  kSteps,
  kRate,
  kBeta1,
  kBeta2,
  kDecay,
  kEps,
  kAmsgrad,
  kMaximize,
  kGradScale,
  kFoundInf,
  kSlots
};
constexpr size_t kLists = 4;

struct AdamSettings {
  c10::ScalarType dtype;  // of all four operands
  float lr, beta1, beta2, weight_decay, eps;
  bool maximizes;
};

struct AdamItem {
  std::byte* parameter;
  const std::byte* grad;
  std::byte* mean;
  std::byte* square;
  float beta1_power, beta2_power;
};

bool is_left_out(const c10::IValue& tensor) { return !tensor.isTensor() || !tensor.toTensor().defined(); }

std::optional<AdamSettings> settings_of(const c10::FunctionSchema& schema, std::span<const c10::IValue> arguments) {
  const bool is_decoupled = schema.name() == "aten::_fused_adamw_";
  if ((!is_decoupled && schema.name() != "aten::_fused_adam_") || arguments.size() != kSlots) return std::nullopt;
  if (!arguments[kRate].isDouble() || arguments[kAmsgrad].toBool() || !is_left_out(arguments[kGradScale]) ||
      !is_left_out(arguments[kFoundInf]) || !arguments[kMaxSquares].toListRef().empty())
    return std::nullopt;
  // There the GPU rounds an element one way or another by its index.
  if (!is_decoupled && arguments[kDecay].toDouble() != 0) return std::nullopt;
  const std::optional<c10::ScalarType> dtype = common_format(arguments.first(kLists));
  const auto is_step = [](const c10::IValue& item) {
    return item.toTensor().scalar_type() == c10::kFloat && item.toTensor().dim() == 0 && item.toTensor().is_cuda();
  };
  if (!dtype || !std::ranges::all_of(arguments[kSteps].toListRef(), is_step)) return std::nullopt;
  const auto number = [&](Slot slot) { return static_cast<float>(arguments[slot].toDouble()); };
  return AdamSettings{*dtype,
                      number(kRate),
                      number(kBeta1),
                      number(kBeta2),
                      number(kDecay),
                      number(kEps),
                      arguments[kMaximize].toBool()};
}

// Both betas to the power of each step, side by side. The device finds them, since the host's pow rounds another way.
at::Tensor powers_of(std::span<const c10::IValue> arguments) {
  const at::Tensor steps = at::stack(arguments[kSteps].toTensorVector());
  return at::stack({at::pow(arguments[kBeta1].toDouble(), steps), at::pow(arguments[kBeta2].toDouble(), steps)}, 1);
}

// Every rounding here is one of the kernel's, so this needs -ffp-contract=off.
template <class Format>
void update_chunk(Format /*format*/, const AdamSettings settings, const AdamItem item, int64_t begin, int count) {
  const auto load = [begin](const std::byte* data, int index) { return load_as<Format>(data, begin + index); };
  const auto store = [begin](std::byte* data, int index, float value) { store_as<Format>(data, begin + index, value); };
  const float beta1 = settings.beta1, beta2 = settings.beta2, decay = settings.weight_decay;
  const float step_size = settings.lr / (1 - item.beta1_power), correction = std::sqrt(1 - item.beta2_power);
  const float shrinkage = settings.lr * decay;
  const bool shrinks = decay != 0;
  const uint32_t sign = settings.maximizes ? 0x80000000 : 0;
#pragma omp simd
  for (int i = 0; i < count; ++i) {
    const float parameter = load(item.parameter, i);
    const float grad = from_bits(to_bits(load(item.grad, i)) ^ sign), grad_squared = grad * grad;
    const float mean = std::fma(beta1, load(item.mean, i), std::fma(-beta1, grad, grad));
    const float square = std::fma(beta2, load(item.square, i), std::fma(-beta2, grad_squared, grad_squared));
    const float change = step_size * mean / (std::sqrt(square) / correction + settings.eps);
    store(item.parameter, i, blend(shrinks, std::fma(-shrinkage, parameter, parameter), parameter) - change);
    store(item.mean, i, mean);
    store(item.square, i, square);
  }
}

class AdamPart final : public HostKernel {
 public:
  AdamPart(const AdamSettings& settings, at::Tensor powers, size_t first, size_t count)
      : settings_(settings), first_(first), count_(count) {
    extra_input = std::move(powers);
  }

  void run(std::span<const Bytes> operands, const std::byte* extra) const override {
    for_each_chunk(operands.first(count_), threads, [&](size_t i, int64_t begin, int count) {
      const auto* powers = reinterpret_cast<const float*>(extra) + 2 * (first_ + i);
      const auto bytes = [&](size_t list) { return operands[list * count_ + i].first; };
      const AdamItem item{bytes(0), bytes(1), bytes(2), bytes(3), powers[0], powers[1]};
      with_format(settings_.dtype, [&](auto format) {
        with_widest_vectors([&] { update_chunk(format, settings_, item, begin, count); });
      });
    });
  }

 private:
  AdamSettings settings_;
  size_t first_;
  size_t count_;
};

}  // namespace

std::optional<HostOp> fused_adam_on_host(const ListCall& call) {
  const std::optional<AdamSettings> settings = settings_of(call.schema, call.arguments);
  if (!settings) return std::nullopt;
  const bool decays = settings->weight_decay != 0;
  // Large rates bring each rounding into view.
  const auto set_up = [&](std::span<c10::IValue> trial) {
    trial[kSteps] = std::vector{call.arguments[kSteps].toListRef()[0].toTensor().clone().fill_(7)};
    trial[kRate] = 0.7;
    trial[kBeta1] = 0.9;
    trial[kBeta2] = 0.99;
    if (decays) trial[kDecay] = 0.3;
    return std::make_unique<AdamPart>(settings_of(call.schema, trial).value(), powers_of(trial), 0, 1);
  };
  if (!gives_the_same_bits(call, kLists, (decays ? 2 : 0) + (settings->maximizes ? 1 : 0), set_up)) return std::nullopt;
  return HostOp{[settings = *settings, powers = powers_of(call.arguments)](size_t first, size_t end) {
    return std::make_unique<AdamPart>(settings, powers, first, end - first);
  }};
}

}  // namespace remat::internal
