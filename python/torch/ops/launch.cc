// Chooses among the three ways to run a kernel: as a call of its device's engine, beside the engines with its operands
// held still, or with them exposed for good.
#include <remat/python/torch/ops/kernel.h>

#include <remat/python/torch/ops/first_run.h>
#include <remat/python/torch/ops/origins.h>
#include <remat/python/torch/storage/exposure.h>

#include <absl/cleanup/cleanup.h>

#include <algorithm>

namespace remat::internal {
namespace {

using Storages = absl::InlinedVector<c10::Storage, 6>;

// Set while the thread is within an opaque kernel, whose own ops are opaque too.
thread_local const char* why_in_opaque_kernel = nullptr;

// Operands that an engine must keep in place for a kernel that is not its own call.
class Guests {
 public:
  Guests() = default;
  Guests(const Guests&) = delete;
  Guests& operator=(const Guests&) = delete;
  ~Guests() {
    for (ManagedStorage* guest : guests_) {
      guest->arena().engine().residency().unanchor(guest->value());
      guest->close();
    }
  }

  // Passes over those on `except`, which may be null.
  void admit(const Kernel& kernel, const Storages& storages, const DeviceArena* except) {
    for (const bool is_written : {true, false}) {  // a write may recompute, which is easier before anything is anchored
      for (size_t i = 0; i < storages.size(); ++i) {
        if (!storages[i] || writes(kernel.operands[i].access) != is_written) continue;
        DeviceArena* arena = DeviceArena::find(storages[i].device());
        if (arena != nullptr && arena != except) admit(*arena, *storages[i].unsafeGetStorageImpl(), is_written);
      }
    }
  }

 private:
  void admit(DeviceArena& arena, c10::StorageImpl& storage, bool is_written) {
    ManagedStorage* managed = ManagedStorage::of(&storage);
    if (managed == nullptr ? !is_written : managed->is_open()) return;
    Value* const value = managed != nullptr ? managed->value() : arena.unmanaged_value(storage);
    if (value == nullptr) return;
    if (is_written || managed->is_blank) {
      arena.engine().make_writable({&value, 1});
      if (managed != nullptr && arena.engine().residency().uses_host()) arena.engine().locate_for_writing(value);
    } else {
      arena.engine().materialize({&value, 1});
    }
    if (managed == nullptr) return;
    managed->is_blank = false;
    arena.engine().residency().anchor(value);
    guests_.emplace_back(managed)->open(arena.address_of(*value));
  }

  absl::InlinedVector<ManagedStorage*, 2> guests_;
};

void expose_operands(const Kernel& kernel, const char* reason) {
  for (const Operand& operand : kernel.operands) {
    if (operand.access != Access::kShape) expose(*operand.tensor, Taker::kKernel, reason);
  }
}

void run_opaque(Kernel& kernel, const char* reason) {
  expose_operands(kernel, reason);
  const absl::Cleanup leave = [outer = std::exchange(why_in_opaque_kernel, reason)] { why_in_opaque_kernel = outer; };
  kernel.run();
}

bool is_on_side_stream(const DeviceArena& arena) { return arena.current_stream() != arena.main_stream(); }

// PyTorch's composite ops read lists of lengths and indices through pointers that set off no trap.
bool may_be_read_unseen(const at::Tensor& result) {
  constexpr int64_t kLargestTable = 512;
  return result.is_cpu() && result.scalar_type() == at::kLong && (result.dim() == 1 || result.numel() <= kLargestTable);
}

Tensors run_in_turn(Kernel& kernel, const Storages& storages, DeviceArena* home) {
  current_origin() = origin_of_next_op();
  const bool is_call =
      home != nullptr && home->is_active() &&
      (kernel.has_results || std::any_of(kernel.operands.begin(), kernel.operands.end(),
                                         [](const Operand& operand) { return writes(operand.access); }));
  if (is_call) home->note_pass(current_origin().pass);
  Guests guests;
  guests.admit(kernel, storages, is_call ? home : nullptr);
  if (!is_call) {
    const KernelPhase phase;
    return kernel.run();
  }
  Tensors results = FirstRun(*home, kernel, storages).execute();
  if (home->is_stressed) {
    home->engine().evict_all();
    home->engine().residency().patience().start_afresh();  // this work says nothing of the budget
  }
  return results;
}

}  // namespace

void launch(Kernel& kernel) {
  if (kernel.why_opaque != nullptr) return run_opaque(kernel, kernel.why_opaque);
  if (why_in_opaque_kernel != nullptr) return run_opaque(kernel, why_in_opaque_kernel);

  DeviceArena* const home = DeviceArena::find(kernel.device);
  DeviceArena* concerned = home != nullptr && home->is_active() ? home : nullptr;
  bool uses_side_stream = concerned != nullptr && is_on_side_stream(*concerned);
  Storages storages;
  for (const auto& [tensor, access] : kernel.operands) {
    const c10::Storage& storage = tensor->unsafe_storage();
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

  for (const at::Tensor& result : concerned->with_turn([&] { return run_in_turn(kernel, storages, home); })) {
    if (!result.defined()) continue;
    if (!is_plain(*result.unsafeGetTensorImpl())) {
      expose_operands(kernel, kInOtherLayout);  // it may be built on them
    } else if (may_be_read_unseen(result)) {
      expose(*result.unsafeGetTensorImpl(), Taker::kKernel, "lists of indices on the CPU");
    }
  }
}

}  // namespace remat::internal
