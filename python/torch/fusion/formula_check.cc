#include <remat/python/torch/fusion/formula_check.h>

#include <remat/base/check.h>
#include <remat/base/hash.h>
#include <remat/python/torch/fusion/chain_kernel.h>
#include <remat/python/torch/parts/rehearsal.h>

#include <ATen/ScalarOps.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include <cstring>

namespace remat::internal {
namespace {

constexpr uint32_t kSampleCount = 1U << 16U;
constexpr size_t kBytesToCheck = size_t{8} * kSampleCount * sizeof(float);
// No 16 bits hold the first. Its reciprocal differs between float and double. The second takes bfloat16's own
// arithmetic.
constexpr std::array kSampleNumbers{1.7, -3.0};

std::byte* first_byte(const at::Tensor& tensor) { return static_cast<std::byte*>(tensor.mutable_data_ptr()); }

// Every value of the upper 16 bits, in an order of its own for each argument. Four dimensions suit every format.
at::Tensor samples(DeviceArena& arena, DType dtype, uint32_t slot) {
  const size_t size = element_size(dtype);
  std::vector<std::byte> bytes(kSampleCount * size);
  for (uint32_t i = 0; i < kSampleCount; ++i) {
    const uint32_t upper = (i * (1 + 40502 * slot) + slot) % kSampleCount;
    const auto noise = static_cast<uint32_t>(mix(upper, slot) >> 48U);
    // Powers of two, zeros and infinities stay exact.
    const uint32_t bits = dtype == kFloat32 ? upper << 16U | (upper % 128 == 0 ? 0 : noise)
                          : dtype == kBool  ? noise % 2
                                            : upper;
    std::memcpy(&bytes[i * size], &bits, size);
  }
  const at::Tensor tensor = at::empty({16, 16, 16, 16}, at::dtype(scalar_type_of(dtype)).device(arena.device()));
  arena.backend().upload(first_byte(tensor), bytes.data(), bytes.size());
  return tensor;
}

at::Tensor run_alone(DeviceArena& arena, const ElementwiseCall& call) {
  Chain chain;
  Chain::Pass& pass = chain.passes.emplace_back();
  Chain::Step step{call.step, call.result, {}};
  std::vector<std::byte*> inputs;
  for (const at::Tensor* operand : call.operands) {
    const auto position = static_cast<int>(inputs.size());
    step.operands.push_back(operand != nullptr ? position : Chain::kLeftOut);
    if (operand == nullptr) continue;
    pass.steps.push_back({nullptr, spec_of(*operand).value(), {position}});
    inputs.push_back(first_byte(*operand));
  }
  pass.stores.push_back({static_cast<int>(pass.steps.size()), 0, call.result});
  pass.steps.push_back(std::move(step));
  const at::Tensor result = at::empty_strided(call.result.sizes.vec(), call.result.strides.vec(),
                                              at::dtype(scalar_type_of(call.result.dtype)).device(arena.device()));
  ChainKernel::of(arena, chain)->run(inputs, {{first_byte(result)}});
  return result;
}

bool have_the_same_bits(DeviceArena& arena, const at::Tensor& ours, const at::Tensor& theirs, DType dtype) {
  if (ours.dtype() != theirs.dtype() || ours.strides() != theirs.strides()) return false;
  const size_t count = ours.nbytes();
  std::vector<std::byte> bytes(2 * count);
  arena.backend().download(bytes.data(), first_byte(ours), count);
  arena.backend().download(&bytes[count], first_byte(theirs), count);
  for (size_t at = 0; at < count; at += element_size(dtype)) {
    const uint32_t a = bits_at(&bytes[at], dtype);
    const uint32_t b = bits_at(&bytes[count + at], dtype);
    // On a CPU, the bits of a NaN depend on the instructions that the compiler chose.
    const bool are_nans =
        arena.device().is_cpu() && std::isnan(value_of_bits(a, dtype)) && std::isnan(value_of_bits(b, dtype));
    if (a != b && !are_nans) return false;
  }
  return true;
}

bool agrees_on_samples(DeviceArena& arena, const FusionRule& rule, const AtenKernel& kernel,
                       const ElementwiseCall& call) {
  const auto agrees = [&](double number, bool in_float32) {
    torch::jit::Stack stack(kernel.arguments().begin(), kernel.arguments().end());
    for (uint32_t slot = 0; slot < stack.size(); ++slot) {
      c10::IValue& argument = stack[slot];
      if ((call.number_slots >> slot & 1U) != 0) {
        argument = argument.isTensor() ? c10::IValue(at::native::wrapped_scalar_tensor(number)) : number;
      } else if (argument.isTensor()) {
        const DType dtype = fused_dtype(argument.toTensor().scalar_type()).value();
        argument = samples(arena, in_float32 && dtype != kBool ? kFloat32 : dtype, slot);
      }
    }
    const ElementwiseCall sampled = rule.elementwise(stack).value();
    const at::Tensor ours = run_alone(arena, sampled);
    kernel.onward().call(stack);
    return have_the_same_bits(arena, ours, stack.back().toTensor(), sampled.result.dtype);
  };
  // A wrong contraction changes few results once they are rounded to 16 bits, and the samples would miss those. So a
  // function of several values must agree in float32 too.
  const bool is_sampled = call.step->kind == AtenStep::Kind::kComputes && call.operands.size() > 1;
  const size_t numbers = call.number_slots != 0 ? kSampleNumbers.size() : 1;
  return std::ranges::all_of(std::span(kSampleNumbers).first(numbers), [&](double number) {
    return agrees(number, false) && (!is_sampled || call.result.dtype == kFloat32 || agrees(number, true));
  });
}

}  // namespace

bool agrees_with_aten(DeviceArena& arena, const FusionRule& rule, const AtenKernel& kernel,
                      const ElementwiseCall& call) {
  if (!fusion_switches().checks_formulas) return true;
  uint64_t key = mix(mix(reinterpret_cast<uintptr_t>(&rule), reinterpret_cast<uintptr_t>(&arena)), call.number_slots);
  key = mix(mix(key, reinterpret_cast<uintptr_t>(call.step->own_formula.type)), call.result.dtype);
  for (const at::Tensor* operand : call.operands)
    key = mix(key, operand != nullptr ? operand->scalar_type() : c10::kDouble);

  static auto* const answers = new Answers<bool>;
  return answers->get(key, [&]() -> std::optional<bool> {
    // It must not be what starts the evictions.
    const Engine& engine = arena.engine();
    const bool may_evict = engine.is_over_budget();
    if (kBytesToCheck > (may_evict ? engine.room() : engine.arena().capacity() - engine.arena().used_bytes()))
      return std::nullopt;
    const std::optional<bool> agrees = rehearse<bool>(
        arena, kernel.name, [&] { return agrees_on_samples(arena, rule, kernel, call); },
        may_evict ? WhenFull::kEvict : WhenFull::kFail);
    if (agrees == false)
      arena.add_note(concat(kernel.name, " to ", call.result.dtype,
                            " is not fused, since remat's kernel did not give this PyTorch's bits"));
    return agrees;
  });
}

}  // namespace remat::internal
