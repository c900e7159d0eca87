#include <remat/python/torch/ops/dispatch.h>

#include <remat/python/torch/arena/device_arena.h>
#include <remat/python/torch/fusion/terms.h>
#include <remat/python/torch/ops/aten_kernel.h>
#include <remat/python/torch/ops/direct_run.h>
#include <remat/python/torch/ops/lists.h>
#include <remat/python/torch/ops/origins.h>
#include <remat/python/torch/parts/in_parts.h>
#include <remat/python/torch/storage/exposure.h>
#include <remat/python/torch/storage/managed_storage.h>

#include <absl/container/flat_hash_map.h>

#include <atomic>
#include <mutex>

namespace remat::internal {
namespace {

constexpr c10::DispatchKey kWatchedKey = c10::DispatchKey::BackendSelect;

std::atomic<bool> has_new_ops = false;

// An op that touches no bytes, but tells remat something of a tensor.
enum class Sign : uint8_t { kNone, kDetach, kLiftFresh, kSetStorage };

Sign sign_of(const c10::FunctionSchema& schema) {
  if (schema.name() == "aten::detach") return Sign::kDetach;
  if (schema.name() == "aten::lift_fresh") return Sign::kLiftFresh;
  const bool takes_storage = schema.name() == "aten::set_" && schema.overload_name().starts_with("source_Storage");
  return takes_storage ? Sign::kSetStorage : Sign::kNone;
}

void read_sign(Sign sign, std::span<const c10::IValue> arguments) {
  const c10::TensorImpl& tensor = *arguments[0].toTensor().unsafeGetTensorImpl();
  if (sign == Sign::kLiftFresh) return adopt_filled(tensor);
  if (sign == Sign::kSetStorage) {  // as torch.load and deepcopy do
    c10::StorageImpl* storage = storage_near_arena(arguments[1].toStorage().unsafeGetStorageImpl());
    if (storage == nullptr || ManagedStorage::of(storage) != nullptr || this_thread().context != kOutsideOps) return;
    const OpLock op_lock;
    adopt_escaped(*storage, nullptr, kMadeFromData);
  } else if (is_accumulating_gradient() && storage_near_arena(tensor) != nullptr) {  // autograd stores it by detaching
    DeviceArena::find(tensor.unsafe_storage().device())->with_op_lock([&] {
      mark_lasting(tensor, MemoryKind::kGradients, kGradients, kNoModule);
    });
  }
}

void require_open_operands(std::span<const c10::IValue> arguments) {
  for (const c10::IValue& argument : arguments) {
    visit_tensors_in(argument, [](const at::Tensor& tensor) {
      if (c10::StorageImpl* storage = storage_near_arena(*tensor.unsafeGetTensorImpl())) require_open(*storage);
    });
  }
}

class Watcher final : public c10::OperatorKernel {
 public:
  Watcher(const c10::OperatorHandle& op, c10::DispatchKey key)
      : traits_(new OpTraits(op)),
        parts_rule_(op),
        fusion_rule_(op.schema()),
        sign_(sign_of(op.schema())),
        is_list_op_(is_list_op(op.schema())) {
    if (key != kWatchedKey) {
      replaced_ = op.getComputedKernelForDispatchKey(c10::DispatchKey::CPU);
    } else if (op.hasKernelForDispatchKey(key) && !op.isKernelFallthroughKernel(key)) {
      replaced_ = op.getComputedKernelForDispatchKey(key);
    }
  }

  // A custom op may be defined again, with another schema. The old traits stay, for any call that is under way.
  void redefine(const c10::OperatorHandle& op) { traits_ = new OpTraits(op); }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    const Onward onward{op, keys, replaced_ ? &*replaced_ : nullptr};
    const size_t count = op.schema().arguments().size();
    const std::span<const c10::IValue> arguments = std::span(*stack).last(count);
    if (is_within_remat()) {
      if (this_thread().runs_custom_kernel) require_open_operands(arguments);
      return onward.call(*stack);
    }
    if (keys.has_backend(c10::BackendComponent::MetaBit)) return onward.call(*stack);
    if (sign_ != Sign::kNone) {
      read_sign(sign_, arguments);
      return onward.call(*stack);
    }
    if (has_new_ops.load(std::memory_order_relaxed)) watch_ops();
    const OpTraits& traits = *traits_.load(std::memory_order_acquire);
    if (direct_run_.try_to_run(onward, traits, *stack)) return;
    const auto run = [&](std::span<const c10::IValue> part, bool may_wait, std::unique_ptr<HostKernel> on_host) {
      AtenKernel kernel(onward, traits, part);
      kernel.fusion_rule = &fusion_rule_;
      kernel.direct_run = &direct_run_;
      kernel.may_wait = may_wait;
      kernel.on_host = std::move(on_host);
      if (!try_to_run_in_parts(parts_rule_, kernel) && !try_to_decompose(fusion_rule_, kernel)) launch(kernel);
      return std::move(kernel.returned);
    };
    const std::span<const c10::IValue> all = std::span(*stack).last(count);
    torch::jit::Stack returned = is_list_op_ ? run_list_op(op.schema(), all, run) : run(all, false, nullptr);
    torch::jit::drop(*stack, count);
    for (c10::IValue& result : returned) stack->push_back(std::move(result));
  }

 private:
  std::atomic<const OpTraits*> traits_;
  PartsRule parts_rule_;
  FusionRule fusion_rule_;
  DirectRun direct_run_;
  Sign sign_;
  bool is_list_op_;
  std::optional<c10::SafeKernelFunction> replaced_;
};

// The dispatcher is locked while it tells of a new op, so that op's kernel has to wait.
class NewOps final : public c10::OpRegistrationListener {
 public:
  void onOperatorRegistered(const c10::OperatorHandle& op) override {
    const std::lock_guard lock(mutex_);
    names_.push_back(op.operator_name());
    has_new_ops = true;
  }
  void onOperatorDeregistered(const c10::OperatorHandle& /*op*/) override {}

  std::vector<c10::OperatorName> take() {
    const std::lock_guard lock(mutex_);
    has_new_ops = false;
    return std::exchange(names_, {});
  }

 private:
  std::mutex mutex_;
  std::vector<c10::OperatorName> names_;
};

// PyTorch warns when a kernel takes the place of another. Ours calls that one.
struct IgnoreWarnings final : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

struct Registrations {
  Registrations() {
    auto listener = std::make_unique<NewOps>();
    new_ops = listener.get();
    handles.push_back(c10::Dispatcher::singleton().addRegistrationListener(std::move(listener)));
  }

  std::mutex mutex;
  NewOps* new_ops;
  absl::flat_hash_map<c10::OperatorName, Watcher*, std::hash<c10::OperatorName>> watchers;
  std::vector<c10::RegistrationHandleRAII> handles;
};

}  // namespace

void watch_ops() {
  static auto* const registrations = new Registrations;
  const std::lock_guard lock(registrations->mutex);
  IgnoreWarnings ignore;
  const c10::WarningUtils::WarningHandlerGuard quietly(&ignore);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : registrations->new_ops->take()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || (!needs_watching(*op) && sign_of(op->schema()) == Sign::kNone)) continue;
    Watcher*& watcher = registrations->watchers[name];
    if (watcher != nullptr) {
      watcher->redefine(*op);
      continue;
    }
    const c10::DispatchKey key = is_catch_all(*op) ? c10::DispatchKey::CompositeImplicitAutograd : kWatchedKey;
    auto made = std::make_unique<Watcher>(*op, key);
    watcher = made.get();
    auto kernel = c10::KernelFunction::makeFromBoxedKernel(c10::BoxedKernel::makeFromFunctor(std::move(made)));
    registrations->handles.push_back(
        dispatcher.registerImpl(name, key, std::move(kernel), std::nullopt, nullptr, "remat"));
  }
}

}  // namespace remat::internal
