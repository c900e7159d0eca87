#include <remat/python/torch/ops/aten_kernel.h>

#include <remat/base/check.h>
#include <remat/base/hash.h>
#include <remat/python/torch/arena/locks.h>
#include <remat/python/torch/fusion/terms.h>
#include <remat/python/torch/ops/custom_op.h>
#include <remat/python/torch/ops/item.h>
#include <remat/python/torch/replay/rerun.h>

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <absl/cleanup/cleanup.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include <bit>

namespace remat::internal {
namespace {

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

// A generator's state is a tensor, which must not come from the arena. Python's calls of a generator take the op lock
// first (bindings/generators.cc), so none holds its mutex while it waits for the state lock.
at::Tensor state_of(const at::Generator& generator) {
  const StateLock state_lock;
  return generator.get_state();
}

void call_watching_for_hidden_tensors(const Onward& onward, torch::jit::Stack& stack, const CustomOp* custom) {
  if (custom == nullptr) return onward.call(stack);
  ThreadState& thread = this_thread();
  thread.runs_custom_kernel = true;
  thread.has_met_hidden_tensor = false;
  const absl::Cleanup leave = [&] { thread.runs_custom_kernel = false; };
  try {
    onward.call(stack);
  } catch (...) {
    if (!thread.has_met_hidden_tensor) throw;
  }
  if (thread.has_met_hidden_tensor) throw HiddenTensor(*custom);
}

class AtenReplay final : public Replay {
 public:
  AtenReplay(const Onward& onward, std::span<const c10::IValue> arguments, at::Generator generator,
             at::Generator before, const CustomOp* custom)
      : onward_(onward),
        custom_(custom),
        arguments_(arguments),
        generator_(std::move(generator)),
        generator_before_(std::move(before)) {}

  Tensors run(std::span<const at::Tensor> operands) override {
    torch::jit::Stack stack = arguments_.with(operands);
    const at::Tensor now = generator_.defined() ? state_of(generator_) : at::Tensor();
    if (now.defined()) set_state(generator_, state_of(generator_before_));
    const absl::Cleanup go_on_from_now = [&] {
      if (now.defined()) set_state(generator_, now);
    };
    call_watching_for_hidden_tensors(onward_, stack, custom_);
    return tensors_in(stack);
  }

 private:
  Onward onward_;
  const CustomOp* custom_;
  BareArguments arguments_;
  at::Generator generator_;
  at::Generator generator_before_;
};

}  // namespace

void Onward::call(torch::jit::Stack& stack) const {
  if (backend_selector != nullptr) return backend_selector->callBoxed(op, keys, &stack);
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect),
                     &stack);
}

BareArguments::BareArguments(std::span<const c10::IValue> arguments) {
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

torch::jit::Stack BareArguments::with(std::span<const at::Tensor> operands) const {
  torch::jit::Stack stack = arguments_;
  for (size_t i = 0; i < places_.size(); ++i) {
    const auto [slot, item] = places_[i];
    if (item != kNotInList && stack[slot].isSameIdentity(arguments_[slot])) stack[slot] = stack[slot].toList().copy();
    item == kNotInList ? void(stack[slot] = operands[i]) : stack[slot].toList().set(item, operands[i]);
  }
  return stack;
}

AtenKernel::AtenKernel(const Onward& onward, const OpTraits& traits, std::span<const c10::IValue> arguments)
    : onward_(onward), traits_(traits), arguments_(arguments) {
  name = traits.name;
  why_opaque = traits.why_opaque;
  custom = traits.custom;
  is_collective = traits.is_collective;
  for (size_t slot = 0; slot < arguments.size(); ++slot) {
    Access access = slot < traits.access.size() ? traits.access[slot] : Access::kUpdate;
    if (access == Access::kStatistics && is_false(arguments, traits.training)) access = Access::kRead;
    if (custom != nullptr && custom->writes_unsaid(slot)) access = Access::kUpdate;
    visit_tensors_in(arguments[slot], [&](const at::Tensor& tensor) { add_operand(tensor, access, slot); });
    settings = mix_setting(settings, arguments[slot]);
  }
  if (why_opaque != nullptr) return;
  for (size_t slot = 0; operands.empty() && !traits.is_random && slot < arguments.size(); ++slot) {  // as in arange
    if (arguments[slot].isDouble()) settings = mix(settings, std::bit_cast<uint64_t>(arguments[slot].toDouble()));
  }
  if (traits.arithmetic == Arithmetic::kProduct && !operands.empty() && operands.back().is_out && !fills_its_out())
    operands.back().access = Access::kUpdate;
  choose_device();
  arithmetic = traits.arithmetic;
  repeats_its_bits = repeats();
  cause = traits.cause;
  uses_cudnn_convolution = traits.is_convolution && device.is_cuda();
  has_results = traits.has_results;
  has_foreseeable_results = traits.has_foreseeable_results;
  const at::Context& context = at::globalContext();
  leaves_results_blank = traits.leaves_results_blank &&
                         !(context.deterministicAlgorithms() && context.deterministicFillUninitializedMemory());
}

const c10::IValue& AtenKernel::argument(std::string_view argument_name) const {
  const std::optional<int> slot = schema().argumentIndexWithName(argument_name);
  if (!slot) fail("remat: in this PyTorch, ", name, " has no argument ", argument_name);
  return arguments_[*slot];
}

void AtenKernel::add_operand(const at::Tensor& tensor, Access access, size_t slot) {
  if (!tensor.defined()) return;
  const bool is_out = slot < traits_.is_out.size() && traits_.is_out[slot];
  operands.push_back({tensor.unsafeGetTensorImpl(), access, is_out, static_cast<uint16_t>(slot)});
  if (is_plain(*tensor.unsafeGetTensorImpl())) return;
  why_opaque = kInOtherLayout;
  is_collective = false;
}

// A product makes a larger `out` smaller, and leaves the rest of its storage as it was.
bool AtenKernel::fills_its_out() const {
  if (operands.size() < 3) return false;
  const c10::TensorImpl& left = *operands[operands.size() - 3].tensor;
  const c10::TensorImpl& right = *operands[operands.size() - 2].tensor;
  if (left.dim() < 2 || right.dim() < 2) return false;
  c10::DimVector sizes(left.sizes());
  sizes.back() = right.sizes().back();
  return operands.back().tensor->sizes() == c10::IntArrayRef(sizes);
}

void AtenKernel::choose_device() {
  for (const Operand& operand : operands) {
    if (writes(operand.access) || device.is_cpu()) device = operand.tensor->unsafe_storage().device();
    if (writes(operand.access)) return;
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
  const auto is_exact = [](const Operand& operand) {
    return c10::isIntegralType(operand.tensor->dtype().toScalarType(), true);
  };
  switch (traits_.repeats) {
    case OpTraits::Repeats::kAlways:
      return true;
    case OpTraits::Repeats::kUnlessSummedOnGpu:
      return is_deterministic || device.is_cpu() || (std::ranges::all_of(operands, is_exact) && !has_float_dtype());
    case OpTraits::Repeats::kOnCpu:
      return is_deterministic || device.is_cpu();
    case OpTraits::Repeats::kUnlessInParallel:
      return is_deterministic || (device.is_cpu() && at::get_num_threads() == 1) || cannot_race();
    case OpTraits::Repeats::kWithManyQueries: {
      // cuDNN documents this as deterministic, but a decoding step is not. Distrust less than a tile of queries.
      constexpr int64_t kTile = 64;
      const int64_t queries = arguments_[0].toTensor().size(-2);
      return queries >= std::min(kTile, arguments_[1].toTensor().size(-2));
    }
    case OpTraits::Repeats::kNever:
      break;
  }
  return false;
}

bool AtenKernel::has_float_dtype() const {
  const std::optional<int> slot = onward_.op.schema().argumentIndexWithName("dtype");
  return slot && !arguments_[*slot].isNone() && !c10::isIntegralType(arguments_[*slot].toScalarType(), true);
}

// The operands of index_put are the target, the indices and the values.
bool AtenKernel::cannot_race() const {
  if (std::string_view(name).find("index_put") == std::string_view::npos || operands.size() < 3) return false;
  if (operands.size() == 3 && operands[1].tensor->dtype() == c10::kBool) return true;  // a mask names no element twice
  // A GPU sorts the indices before it adds.
  return is_false(arguments_, traits_.accumulate) ? arguments_[2].toTensor().numel() == 1 : device.is_cuda();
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
  return std::make_unique<AtenReplay>(onward_, arguments_, generator_, generator_before_, custom);
}

Tensors AtenKernel::run() {
  if (std::exchange(has_run_, true) && generator_.defined()) set_state(generator_, state_of(generator_before_));
  if (may_run_twice) save_generator();
  if (const auto item = traits_.reads_item ? read_item_beside_sends(arguments_[0].toTensor()) : std::nullopt) {
    returned = {*item};
    return {};
  }
  torch::jit::Stack stack(arguments_.begin(), arguments_.end());
  call_watching_for_hidden_tensors(onward_, stack, this_thread().has_op_lock ? custom : nullptr);
  returned = std::move(stack);
  return tensors_in(returned);
}

void AtenKernel::run_as_its_ops() {
  torch::jit::Stack stack(arguments_.begin(), arguments_.end());
  onward_.call(stack);
  returned = std::move(stack);
}

at::Tensor AtenKernel::result_without_bytes() {
  if (!operands.empty() || traits_.device < 0 || onward_.backend_selector == nullptr) return {};
  torch::jit::Stack stack(arguments_.begin(), arguments_.end());
  stack[traits_.device] = c10::Device(c10::kMeta);
  onward_.call(stack);
  const at::Tensor& layout = stack.back().toTensor();
  if (!is_plain(*layout.unsafeGetTensorImpl())) return {};
  returned = {
      Binding(*layout.unsafeGetTensorImpl(), Binding::Source::kNothing, 0).view_of(c10::DataPtr(nullptr, device))};
  return returned[0].toTensor();
}

bool AtenKernel::try_to_defer(DeviceArena& arena) {
  return fusion_rule != nullptr && try_to_make_term(arena, *fusion_rule, *this);
}

bool AtenKernel::is_elementwise() const { return fusion_rule != nullptr && fusion_rule->is_elementwise(); }

void AtenKernel::wait_for_work() {
  if (returned.empty() || !returned.back().isObject()) return;
  // A collective that ran on the current stream has none.
  const c10::intrusive_ptr<torch::CustomClassHolder> work = returned.back().toObjectRef().getSlot(0).toCapsule();
  if (work) without_python([&] { static_cast<c10d::Work&>(*work).wait(); });
}

}  // namespace remat::internal
