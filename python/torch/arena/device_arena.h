// One PyTorch device's engine, and the memory in it. A storage on the device is one of three things:
//
//     managed    remat sees every use of it (storage/managed_storage.h)
//     escaped    in the arena, but other code has a raw pointer to it. It is anchored until PyTorch frees it
//     external   outside the arena: made before the budget was set, or owned by NumPy, a mapped file or another process
//
// Three questions are kept apart:
//
//                may it move, or wait on the host?    may it be recomputed?    may others be recomputed from it?
//     managed    yes, unless it is borrowed           if it has lineage        yes
//     escaped    no                                   no                       only from weights, and under a checksum
//     external   no                                   no                       the same
#pragma once

#include <remat/base/error.h>
#include <remat/python/torch/arena/kernel_profiles.h>
#include <remat/python/torch/arena/locks.h>
#include <remat/python/torch/arena/memory_events.h>
#include <remat/python/torch/storage/shadow.h>
#include <remat/runtime/driver/driver.h>
#include <remat/runtime/inspect/peak_watch.h>

#include <absl/container/flat_hash_map.h>
#include <c10/core/Storage.h>
#include <c10/core/Stream.h>

#include <array>
#include <atomic>
#include <optional>

namespace remat::internal {

inline constexpr const char* kBehindPointer = "tensors whose raw pointer was taken";
inline constexpr const char* kGradients = "gradients";
inline constexpr const char* kAllocatedDirectly = "memory that libraries and unknown ops allocated";
inline constexpr const char* kMadeFromData = "tensors that were loaded, or made from Python's data";

struct EscapedBlock {
  Value* value;  // null while it lies above the capacity of a shrunken arena
  size_t bytes;
  bool is_weights = false;
  bool is_unread = false;                   // no op has seen it, so it may be freed in the middle of one
  uint64_t context = kPointerIsOut;         // that allocated it
  Shadow* shadow = nullptr;                 // from when it was managed
  std::vector<c10::Stream> side_streams{};  // that have used it
};

// The engine's value for external weights that some recipe reads.
struct ExternalValue {
  ExternalValue(DeviceArena& home, c10::Storage bytes);
  ExternalValue(const ExternalValue&) = delete;
  ExternalValue& operator=(const ExternalValue&) = delete;
  ~ExternalValue();

  DeviceArena& arena;
  c10::Storage storage;
  Value* value;
};

// Unless it says otherwise, each call needs the op lock.
class DeviceArena final : public Driver, private Observer {
 public:
  // Null until the device has had a budget. It needs no lock.
  static DeviceArena* find(c10::Device device);
  static DeviceArena& of(c10::Device device, size_t first_budget);
  // Whose addresses include this one, or null. It needs no lock.
  static DeviceArena* containing(const void* address);

  c10::Device device() const { return device_; }
  KernelProfiles& kernel_profiles() { return kernel_profiles_; }
  MemoryEvents& events() { return events_; }
  std::byte* address(size_t offset) const { return base_.load(std::memory_order_relaxed) + offset; }
  std::byte* address_of(const Value& value) const { return value.block ? address(value.block->offset) : nullptr; }

  // Takes the op lock for the action, and reports a lack of memory as PyTorch would.
  template <class Action>
  auto with_op_lock(Action action) {
    try {
      const OpLock op_lock;
      return action();
    } catch (const OutOfMemory& error) {
      throw_for_pytorch(error);
    }
  }

  // device_arena_budget.cc
  // While it is false, new tensors go to PyTorch's own allocator. It needs no lock.
  bool is_active() const { return is_active_.load(std::memory_order_relaxed); }
  // With none, all that the device can give.
  void set_budget(std::optional<size_t> budget);
  void set_host_budget(size_t bytes);
  void clear_budget();
  // The most bytes that one part of an op on lists of tensors should use; 0 to leave it whole. It needs no lock.
  size_t part_bytes() const { return part_bytes_.load(std::memory_order_relaxed); }
  // Grows the arena by what has been freed outside it, and returns whether it grew. Call between steps, or when memory
  // runs out.
  bool take_over_freed_memory();
  // For where OutOfMemory cannot be thrown. If the action does not fit, it runs again beyond the budget, with a
  // warning.
  void do_at_any_cost(absl::FunctionRef<void()> action);
  // Applies a new memory fraction of PyTorch's.
  void refit() { fit_to(budget()); }
  // What can still be allocated, the host's room included; and the card's total, or the two budgets if they are more.
  std::pair<size_t, size_t> free_and_total_bytes(size_t card_bytes);
  // Hands back the free pages, unless a budget has claimed them.
  void release_unclaimed_pages();
  // These include the bytes that count against the budget but lie outside the arena.
  size_t used_bytes() const { return engine().arena().used_bytes() + outside_bytes(); }
  size_t peak_since_reset() const { return peak_->peak_bytes() + outside_bytes(); }
  size_t reserved_bytes() const { return backend().committed_bytes() + external_.reserved; }
  void reset_peak() { peak_.emplace(engine()); }
  Stats stats();
  void reset_stats();
  // As Python's remat.OutOfMemory, or within a kernel as c10's error, on which cuDNN's callers try another algorithm.
  [[noreturn]] void throw_for_pytorch(const OutOfMemory& error) const;

  // PyTorch's allocator calls these, on any thread and with no lock. It must not free what allocate() did not give.
  void* allocate(size_t bytes, std::optional<c10::Stream> stream = std::nullopt);
  void free(void* address);
  void note_stream(const void* address, c10::Stream stream);
  // It needs only the state lock.
  void release(Value* value, bool has_op_lock);

  // The value has no lineage, and PyTorch now owns its address.
  EscapedBlock& add_escaped(Value* value);
  EscapedBlock* find_escaped(const void* address);
  // The caller owns the value from now on.
  Value* take_escaped(const void* address);

  // Null if no storage has the value.
  ManagedStorage* holder_of(const Value& value);
  // Of an escaped or external storage. Null if the engine has none for it.
  Value* unmanaged_value(c10::StorageImpl& storage);

  void mark_as_weights(const c10::Storage& external);
  bool is_weights(const c10::StorageImpl& external) const { return external_weights_.contains(&external); }
  // Null unless it is marked.
  std::shared_ptr<ExternalValue> external_value_for(const c10::Storage& external);

  // Weights that are escaped or external are most likely to be written between steps. So when a backward pass ends, the
  // tensors that are left lose the lineage that leads to those, unless they are many and so another pass is to come.
  void end_checked_lineage();
  // Call at each op, whether it runs or is deferred. In a backward pass, it has that done as the pass ends.
  void end_checked_lineage_with_backward();
  bool has_checked_lineage = false;

  // All of the engine's work goes on the stream that was current when the budget was first set.
  c10::Stream main_stream() const { return main_stream_; }
  // It needs no lock.
  c10::Stream current_stream() const;
  // Makes the stream wait for the main one.
  void catch_up(c10::Stream stream);
  // Waits for the engine's own work, which whoever is given a raw pointer knows nothing of.
  void finish_own_work();

  // For tests: evicts all after each op, and fills freed blocks with NaN.
  bool is_stressed = false;
  void evict_if_stressed();
  size_t recordings = 0;  // profiles and traces, which must see every op
  size_t loans = 0;       // of managed storages

 private:
  // parts/compute.cc
  Values execute_program(Call call, Program program) override;
  void hand_over(Value* deferred, Value* computed) override;
  Values defer_term(Call call) override { return engine().defer(std::move(call)); }
  // fusion/chain_kernel.cc
  Values execute_chain(const ChainBuilder& builder, Call call, Pass callers_pass) override;

  struct ExternalWeights {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // keeps its address from being used again
    std::weak_ptr<ExternalValue> external_value{};
  };
  struct ExternalBytes {
    size_t allocated = 0;
    size_t reserved = 0;
  };

  DeviceArena(c10::Device device, size_t first_budget);
  void note_addresses();
  void* place_escaped(size_t bytes, bool has_op_lock, c10::Stream stream, bool is_outside_kernels);
  void free_escaped(void* address, bool has_op_lock);
  void fit_to(std::optional<size_t> budget);
  void resize(size_t bytes);
  void release_free_pages();
  void note_capacities();
  void stop_in_child();
  size_t outside_bytes() const { return external_.reserved + bytes_above_capacity_; }

  void commit(size_t offset, size_t bytes) override;
  void discard(size_t offset, size_t bytes) override;
  void advise(Shortage& shortage) const override;

  // A storage always points to its value's block, or to nothing.
  void on_place(const Value& value) override { point_holder(value, address_of(value)); }
  void on_move(const Value& value) override { point_holder(value, address_of(value)); }
  void on_drop(const Value& value) override { point_holder(value, nullptr); }
  void on_hand_over(const Value& from, const Value& to) override;
  void point_holder(const Value& value, std::byte* address);

  c10::Device device_;
  c10::Stream main_stream_;
  std::atomic<std::byte*> base_;
  std::atomic<size_t> address_count_;
  Subscription subscription_{engine().observers(), *this};
  KernelProfiles kernel_profiles_{ledger()};
  MemoryEvents events_{*this, engine()};
  std::optional<PeakWatch> peak_{std::in_place, engine()};

  std::atomic<bool> is_active_ = false;
  std::atomic<size_t> part_bytes_ = 0;
  ExternalBytes external_;
  size_t bytes_above_capacity_ = 0;
  bool has_stale_capacity_ = false;  // some of those have been freed
  std::optional<Stats> stats_when_cleared_;
  uint64_t finished_work_ = 0;

  absl::flat_hash_map<const void*, EscapedBlock> escaped_;
  absl::flat_hash_map<const c10::StorageImpl*, ExternalWeights> external_weights_;
  size_t sweep_at_ = 0;
};

// cpu_allocator.cc and cuda_allocator.cc. Each is PyTorch's allocator from its first call on.
c10::Allocator& cpu_allocator();
c10::Allocator& cuda_allocator();
c10::Allocator& allocator_for(c10::Device device);
// For an address in an arena. It frees the block.
c10::DataPtr owning_pointer(void* address, c10::Device device);

// What PyTorch's own allocator holds on the GPU.
size_t external_cuda_bytes(c10::DeviceIndex index, bool reserved);
void empty_external_cuda_cache();
void add_to_cuda_snapshots(DeviceArena& arena);
// What torch.cuda.set_per_process_memory_fraction allows, if that is less than the card.
std::optional<size_t> cuda_memory_cap(c10::DeviceIndex index);
// The addresses that the back end has reserved.
size_t cuda_address_count(Backend& backend);
// Lets the other GPU's kernels use them.
void share_with_cuda_peer(Backend& backend, c10::DeviceIndex peer);
// It works on the current stream of that GPU.
std::unique_ptr<Backend> make_torch_cuda_backend(c10::DeviceIndex index);

// bindings/module.cc
[[noreturn]] void throw_python_out_of_memory(const std::string& message);

}  // namespace remat::internal
