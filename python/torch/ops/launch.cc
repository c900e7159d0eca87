// Chooses among the ways to run a kernel:
//
//     as a call of its device's engine        ATen's, Triton's and Inductor's, and custom ops that may be recomputed
//     with its operands borrowed              other custom ops, and kernels with no result on a device with a budget
//     with its operands exposed for good      opaque ones
#include <remat/python/torch/ops/kernel.h>

#include <remat/base/check.h>
#include <remat/python/torch/ops/custom_op.h>
#include <remat/python/torch/ops/first_run.h>
#include <remat/python/torch/ops/first_use.h>
#include <remat/python/torch/ops/origins.h>
#include <remat/python/torch/storage/borrow.h>
#include <remat/python/torch/storage/exposure.h>

#include <absl/cleanup/cleanup.h>

#include <algorithm>

namespace remat::internal {
namespace {

using Storages = absl::InlinedVector<c10::Storage, 6>;

std::atomic<uint64_t> launches = 0;  // written under the op lock

// Set while the thread is within an opaque kernel, whose own ops are opaque too.
thread_local const char* why_in_opaque_kernel = nullptr;

void expose_operands(const Kernel& kernel, const char* reason) {
  for (const Operand& operand : kernel.operands) {
    if (operand.access != Access::kShape) expose(*operand.tensor, Taker::kOpaqueKernel, reason);
  }
}

void run_opaque(Kernel& kernel, const char* reason) {
  expose_operands(kernel, reason);
  const absl::Cleanup leave = [outer = std::exchange(why_in_opaque_kernel, reason),
                               context = std::exchange(this_thread().context, kPointerIsOut)] {
    why_in_opaque_kernel = outer;
    this_thread().context = context;
  };
  kernel.run();
}

bool is_on_side_stream(const DeviceArena& arena) { return arena.current_stream() != arena.main_stream(); }

// A collective's operands could never leave again, so where tensors may have to wait on the host it gives up its
// overlap instead.
bool should_wait_for(const Kernel& collective) {
  const c10::StorageImpl* storage =
      collective.operands.empty() ? nullptr : storage_near_arena(*collective.operands[0].tensor);
  DeviceArena* arena = storage == nullptr ? nullptr : DeviceArena::find(storage->device());
  return arena != nullptr && !is_coalescing_collectives() && !is_on_side_stream(*arena) &&
         arena->with_op_lock([&] { return arena->host_budget() > 0 && arena->engine().is_over_budget(); });
}

// A copy from a GPU first makes a temporary there, unless it can take the bytes as they are. It is then a call of that
// GPU's engine, which finds the room.
bool may_stage_a_copy(const Kernel& kernel) {
  const auto is_unlike_the_first = [&](const Operand& operand) {
    return !operand.tensor->is_contiguous() || operand.tensor->dtype() != kernel.operands[0].tensor->dtype();
  };
  return kernel.device.is_cpu() && std::ranges::any_of(kernel.operands, is_unlike_the_first);
}

void compute_deferred_operands(const Kernel& kernel, const Storages& storages) {
  for (const c10::Storage& storage : storages) {
    ManagedStorage* managed = storage ? ManagedStorage::of(storage.unsafeGetStorageImpl()) : nullptr;
    if (managed == nullptr || !managed->is_in_parts()) continue;
    managed->arena().splitter().compute_for(kernel.name, managed->value(), [&] { return managed->shape(); });
  }
}

Tensors run_with_op_lock(Kernel& kernel, const Storages& storages, DeviceArena* home) {
  launches.store(count_launches() + 1, std::memory_order_relaxed);
  Shadow::drop_copies();
  const Origin origin = current_origin() = origin_of_next_op();
  const bool is_call = home != nullptr && home->is_active() &&
                       (kernel.has_results || std::ranges::any_of(kernel.operands, writes, &Operand::access));
  if (is_call && home->note_pass(origin.pass)) home->take_over_freed_memory();
  if (is_call) home->end_checked_lineage_with_backward();

  compute_deferred_operands(kernel, storages);
  if (is_call && kernel.try_to_defer(*home)) return {};
  absl::InlinedVector<Borrow::Item, 4> to_borrow;
  for (size_t i = 0; i < storages.size(); ++i) {
    c10::StorageImpl* storage = storages[i].unsafeGetStorageImpl();
    if (storage == nullptr || (is_call && storage->device() == home->device())) continue;
    const bool is_written = writes(kernel.operands[i].access);
    if (is_written || ManagedStorage::of(storage) != nullptr) to_borrow.push_back({storage, is_written});
  }
  Borrow borrow;
  const absl::Cleanup give_back = [&] { borrow.end(); };
  if (!to_borrow.empty()) borrow.add(to_borrow);
  if (!is_call) {
    const KernelPhase phase;
    return kernel.run();
  }
  Tensors results = FirstRun(*home, kernel, storages).execute();
  home->splitter().note_room();
  home->evict_if_stressed();
  return results;
}

}  // namespace

uint64_t count_launches() { return launches.load(std::memory_order_relaxed); }

void launch(Kernel& kernel) {  // NOLINT(misc-no-recursion)
  note_first_gpu_use(kernel);
  if (why_in_opaque_kernel != nullptr) return run_opaque(kernel, why_in_opaque_kernel);
  if (kernel.is_collective && should_wait_for(kernel)) return run_custom_op(kernel);
  if (kernel.why_opaque != nullptr) return run_opaque(kernel, kernel.why_opaque);

  DeviceArena* home = DeviceArena::find(kernel.device);
  DeviceArena* concerned = home != nullptr && home->is_active() ? home : nullptr;
  bool uses_side_stream = concerned != nullptr && is_on_side_stream(*concerned);
  Storages storages;
  for (const Operand& operand : kernel.operands) {
    const Access access = operand.access;
    const c10::Storage& storage = operand.tensor->unsafe_storage();
    const bool has_bytes = access != Access::kShape && storage.nbytes() > 0;
    storages.push_back(has_bytes ? storage : c10::Storage());
    DeviceArena* arena = has_bytes ? DeviceArena::find(storage.device()) : nullptr;
    if (arena == nullptr || arena == concerned) continue;
    if (!writes(access) && ManagedStorage::of(storage.unsafeGetStorageImpl()) == nullptr) continue;
    if (concerned == nullptr) concerned = arena;
    uses_side_stream = uses_side_stream || is_on_side_stream(*arena);
  }
  if (uses_side_stream) return run_opaque(kernel, "tensors that another stream has used");
  if (concerned == nullptr) return void(kernel.run());
  if (kernel.custom != nullptr && !(kernel.custom->may_be_recomputed && concerned == home && home->is_active()))
    return run_custom_op(kernel);

  if (concerned != home && concerned->is_active() && may_stage_a_copy(kernel)) home = concerned;
  Tensors results;
  try {
    results = concerned->with_op_lock([&] { return run_with_op_lock(kernel, storages, home); });
  } catch (const FirstRun::StartAgain&) {
    storages.clear();
    return launch(kernel);
  } catch (const HiddenTensor& error) {
    // It has no effect but its results, so it can start again.
    if (kernel.custom == nullptr || error.op != kernel.custom) throw;
    kernel.custom->stop_recomputing();
    return run_custom_op(kernel);
  }
  const auto is_in_other_layout = [](const at::Tensor& result) {
    return result.defined() && !is_plain(*result.unsafeGetTensorImpl());
  };
  if (std::ranges::any_of(results, is_in_other_layout))
    expose_operands(kernel, kInOtherLayout);  // it may be built on them
}

}  // namespace remat::internal
