#include <remat/python/torch/ops/dispatch.h>

#include <remat/python/torch/arena/device_arena.h>
#include <remat/python/torch/ops/aten_kernel.h>
#include <remat/python/torch/ops/origins.h>
#include <remat/python/torch/ops/parts.h>
#include <remat/python/torch/storage/exposure.h>

#include <absl/container/flat_hash_set.h>

#include <atomic>
#include <mutex>

namespace remat::internal {
namespace {

constexpr c10::DispatchKey kWatchedKey = c10::DispatchKey::BackendSelect;

std::atomic<bool> has_new_ops = false;

class Watcher final : public c10::OperatorKernel {
 public:
  explicit Watcher(const c10::OperatorHandle& op)
      : traits_(op), is_detach_(op.schema().name() == "aten::detach"), goes_in_parts_(can_go_in_parts(op.schema())) {
    if (op.hasKernelForDispatchKey(kWatchedKey) && !op.isKernelFallthroughKernel(kWatchedKey)) {
      backend_selector_ = op.getComputedKernelForDispatchKey(kWatchedKey);
    }
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    const Onward onward{op, keys, backend_selector_ ? &*backend_selector_ : nullptr};
    if (is_within_remat() || keys.has_backend(c10::BackendComponent::MetaBit)) return onward.call(*stack);
    if (is_detach_) {
      if (is_accumulating_gradient()) mark_gradient(*stack->back().toTensor().unsafeGetTensorImpl());
      return onward.call(*stack);
    }
    if (has_new_ops.load(std::memory_order_relaxed)) watch_ops();
    const size_t count = op.schema().arguments().size();
    const auto run = [&](std::span<const c10::IValue> arguments) {
      AtenKernel kernel(onward, traits_, arguments);
      launch(kernel);
      return std::move(kernel.returned);
    };
    const std::span<const c10::IValue> arguments = std::span(*stack).last(count);
    torch::jit::Stack returned = goes_in_parts_ ? run_in_parts(op.schema(), arguments, run) : run(arguments);
    torch::jit::drop(*stack, count);
    for (c10::IValue& result : returned) stack->push_back(std::move(result));
  }

 private:
  static void mark_gradient(const c10::TensorImpl& gradient) {
    const c10::StorageImpl* storage = storage_near_arena(gradient);
    if (storage == nullptr) return;
    DeviceArena::find(storage->device())->with_turn([&] {
      mark_lasting(gradient, MemoryKind::kGradients, kGradients, kNoModule);
    });
  }

  OpTraits traits_;
  bool is_detach_;
  bool goes_in_parts_;
  std::optional<c10::SafeKernelFunction> backend_selector_;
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
  absl::flat_hash_set<c10::OperatorName, std::hash<c10::OperatorName>> watched;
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
    if (!op || !needs_watching(*op) || !registrations->watched.insert(name).second) continue;
    auto kernel =
        c10::KernelFunction::makeFromBoxedKernel(c10::BoxedKernel::makeFromFunctor(std::make_unique<Watcher>(*op)));
    registrations->handles.push_back(
        dispatcher.registerImpl(name, kWatchedKey, std::move(kernel), std::nullopt, nullptr, "remat"));
  }
}

}  // namespace remat::internal
