#include <remat/python/torch/ops/first_use.h>

#include <remat/python/torch/arena/locks.h>
#include <remat/python/torch/ops/origins.h>

#include <absl/cleanup/cleanup.h>

#include <atomic>
#include <mutex>

namespace remat::internal {
namespace {

struct FirstUse {
  std::atomic<bool> is_awaited = false;
  std::recursive_mutex mutex;  // held while the action runs, which may cancel itself
  std::function<void(c10::Device)> action;
};

FirstUse& first_use() {
  static auto* const instance = new FirstUse;
  return *instance;
}

}  // namespace

void on_first_gpu_use(std::function<void(c10::Device)> action) {
  FirstUse& use = first_use();
  without_python([&] { use.mutex.lock(); });
  const std::lock_guard lock(use.mutex, std::adopt_lock);
  use.action = std::move(action);
  // Within the action, other threads must go on waiting for it to end.
  if (use.action) use.is_awaited = true;
}

void note_first_gpu_use(const Kernel& kernel) {
  FirstUse& use = first_use();
  if (!use.is_awaited.load(std::memory_order_acquire)) return;
  c10::Device device = kernel.device;
  for (const Operand& operand : kernel.operands) {
    if (!device.is_cuda() && operand.tensor->is_cuda()) device = operand.tensor->device();
  }
  // The action may run a backward pass, on autograd's thread.
  thread_local bool is_acting = false;
  if (!device.is_cuda() || is_acting || origin_of_next_op().pass == Pass::kBackward) return;

  without_python([&] { use.mutex.lock(); });
  const std::lock_guard lock(use.mutex, std::adopt_lock);
  if (const std::function<void(c10::Device)> action = use.action) {
    is_acting = true;
    const absl::Cleanup done = [] { is_acting = false; };
    // This is the middle of an op, where autograd and the rest are switched off.
    const c10::impl::ForceDispatchKeyGuard as_outside_ops(c10::default_included_set, c10::default_excluded_set);
    action(device);
    use.action = nullptr;
  }
  use.is_awaited = false;
}

}  // namespace remat::internal
