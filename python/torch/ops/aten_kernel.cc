#include <remat/python/torch/ops/aten_kernel.h>

#include <remat/base/hash.h>
#include <remat/python/torch/arena/turn.h>

#include <ATen/Context.h>
#include <absl/cleanup/cleanup.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <bit>

namespace remat::internal {
namespace {

template <class Visit>
void visit_tensors_in(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) return visit(value.toTensor());
  if (!value.isList()) return;
  for (const c10::IValue& item : value.toListRef()) {
    if (item.isTensor()) visit(item.toTensor());
  }
}

Tensors tensors_in(const torch::jit::Stack& stack) {
  Tensors tensors;
  for (const c10::IValue& value : stack)
    visit_tensors_in(value, [&](const at::Tensor& tensor) { tensors.push_back(tensor); });
  return tensors;
}

// Numbers with fractions seldom change a size, and often change from step to step.
uint64_t mix_setting(uint64_t hash, const c10::IValue& value) {
  if (value.isInt()) return mix(hash, value.toInt());
  if (value.isBool()) return mix(hash, value.toBool());
  if (value.isString()) return mix(hash, hash_text(value.toStringView()));
  if (!value.isList()) return mix(hash, value.isNone());
  for (const c10::IValue& item : value.toListRef()) hash = item.isInt() ? mix(hash, item.toInt()) : hash + 1;
  return hash;
}

bool is_false(std::span<const c10::IValue> arguments, int position) {
  return position >= 0 && arguments[position].isBool() && !arguments[position].toBool();
}

void set_state(at::Generator& generator, const at::Tensor& state) {
  const std::lock_guard lock(generator.mutex());
  generator.set_state(state);
}

// A generator's state is a tensor, which must not come from the arena.
at::Tensor state_of(const at::Generator& generator) {
  const Books books;
  return generator.get_state();
}

class AtenReplay final : public Replay {
 public:
  AtenReplay(const Onward& onward, std::span<const c10::IValue> arguments, at::Generator generator,
             at::Generator before)
      : onward_(onward), generator_(std::move(generator)), generator_before_(std::move(before)) {
    arguments_.reserve(arguments.size());
    const auto is_operand = [](const c10::IValue& value) { return value.isTensor() && value.toTensor().defined(); };
    for (uint32_t slot = 0; slot < arguments.size(); ++slot) {
      const c10::IValue& argument = arguments[slot];
      if (is_operand(argument)) {
        places_.push_back({slot, kNotInList});
        arguments_.emplace_back();
      } else if (argument.isList() && std::ranges::any_of(argument.toListRef(), is_operand)) {
        const c10::impl::GenericList list = arguments_.emplace_back(argument.toList().copy()).toList();
        for (uint32_t item = 0; item < list.size(); ++item) {
          if (!is_operand(list.get(item))) continue;
          places_.push_back({slot, item});
          list.set(item, at::Tensor());
        }
      } else {
        arguments_.push_back(argument);
      }
    }
  }

  Tensors run(std::span<const at::Tensor> operands) override {
    torch::jit::Stack stack = arguments_;
    for (size_t i = 0; i < places_.size(); ++i) {
      const auto [slot, item] = places_[i];
      if (item != kNotInList && stack[slot].isSameIdentity(arguments_[slot])) stack[slot] = stack[slot].toList().copy();
      item == kNotInList ? void(stack[slot] = operands[i]) : stack[slot].toList().set(item, operands[i]);
    }
    const at::Tensor now = generator_.defined() ? state_of(generator_) : at::Tensor();
    if (now.defined()) set_state(generator_, state_of(generator_before_));
    const absl::Cleanup go_on_from_now = [&] {
      if (now.defined()) set_state(generator_, now);
    };
    onward_.call(stack);
    return tensors_in(stack);
  }

 private:
  static constexpr uint32_t kNotInList = UINT32_MAX;
  struct Place {
    uint32_t slot;
    uint32_t item;
  };

  Onward onward_;
  torch::jit::Stack arguments_;  // without their tensors
  absl::InlinedVector<Place, 4> places_;
  at::Generator generator_;
  at::Generator generator_before_;
};

}  // namespace

void Onward::call(torch::jit::Stack& stack) const {
  if (backend_selector != nullptr) return backend_selector->callBoxed(op, keys, &stack);
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect),
                     &stack);
}

AtenKernel::AtenKernel(const Onward& onward, const OpTraits& traits, std::span<const c10::IValue> arguments)
    : onward_(onward), traits_(traits), arguments_(arguments) {
  name = traits.name;
  why_opaque = traits.why_opaque;
  for (size_t slot = 0; slot < arguments.size(); ++slot) {
    Access access = slot < traits.access.size() ? traits.access[slot] : Access::kUpdate;
    if (access == Access::kStatistics && is_false(arguments, traits.training)) access = Access::kRead;
    visit_tensors_in(arguments[slot], [&](const at::Tensor& tensor) { add_operand(tensor, access); });
    settings = mix_setting(settings, arguments[slot]);
  }
  if (why_opaque != nullptr) return;
  for (size_t slot = 0; operands.empty() && !traits.is_random && slot < arguments.size(); ++slot) {  // as in arange
    if (arguments[slot].isDouble()) settings = mix(settings, std::bit_cast<uint64_t>(arguments[slot].toDouble()));
  }
  choose_device();
  arithmetic = traits.arithmetic;
  repeats_its_bits = repeats();
  has_results = traits.has_results;
  has_foreseeable_results = traits.has_foreseeable_results;
  const at::Context& context = at::globalContext();
  leaves_results_blank = traits.leaves_results_blank &&
                         !(context.deterministicAlgorithms() && context.deterministicFillUninitializedMemory());
}

void AtenKernel::add_operand(const at::Tensor& tensor, Access access) {
  if (!tensor.defined()) return;
  operands.push_back({tensor.unsafeGetTensorImpl(), access});
  if (why_opaque == nullptr && !is_plain(*tensor.unsafeGetTensorImpl())) why_opaque = kInOtherLayout;
}

void AtenKernel::choose_device() {
  for (const auto& [tensor, access] : operands) {
    const c10::Device own = tensor->unsafe_storage().device();
    if (writes(access) || device.is_cpu()) device = own;
    if (writes(access)) return;
  }
  if (traits_.device < 0 || !arguments_[traits_.device].isDevice()) return;
  device = arguments_[traits_.device].toDevice();
  if (device.is_cuda() && !device.has_index() && at::hasCUDA())
    device = c10::impl::getDeviceGuardImpl(c10::kCUDA)->getDevice();
}

bool AtenKernel::repeats() const {
  const at::Context& context = at::globalContext();
  const bool is_deterministic = context.deterministicAlgorithms() && !context.deterministicAlgorithmsWarnOnly();
  // cuDNN runs it as a backward pass, whose fastest kernels use atomics.
  if (device.is_cuda() && traits_.transposed >= 0 && !is_false(arguments_, traits_.transposed) && !is_deterministic &&
      !context.deterministicCuDNN())
    return false;
  return traits_.repeats == OpTraits::Repeats::kAlways ||
         (traits_.repeats == OpTraits::Repeats::kIfDeterministic && is_deterministic);
}

void AtenKernel::save_generator() {
  if (!traits_.is_random || generator_.defined()) return;
  const bool is_given = traits_.generator >= 0 && arguments_[traits_.generator].isGenerator();
  generator_ = is_given ? arguments_[traits_.generator].toGenerator() : at::globalContext().defaultGenerator(device);
  const std::lock_guard lock(generator_.mutex());
  generator_before_ = generator_.clone();
}

std::unique_ptr<Replay> AtenKernel::record() {
  save_generator();
  return std::make_unique<AtenReplay>(onward_, arguments_, generator_, generator_before_);
}

Tensors AtenKernel::run() {
  if (std::exchange(has_run_, true) && generator_.defined()) set_state(generator_, state_of(generator_before_));
  if (may_run_twice) save_generator();
  torch::jit::Stack stack(arguments_.begin(), arguments_.end());
  onward_.call(stack);
  returned = std::move(stack);
  return tensors_in(returned);
}

}  // namespace remat::internal
