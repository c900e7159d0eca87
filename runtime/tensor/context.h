#pragma once

#include <remat/base/error.h>
#include <remat/device/backend.h>
#include <remat/runtime/account/labels.h>
#include <remat/runtime/account/op_ledger.h>
#include <remat/runtime/account/stats.h>
#include <remat/runtime/planning/policy.h>
#include <remat/runtime/tensor/device_lock.h>
#include <remat/runtime/tensor/fusion/deferral.h>

#include <memory>
#include <mutex>
#include <optional>

namespace remat::internal {

// Switches that make faults show. Set them while the context holds no tensors.
struct DebugOptions {
  bool evict_after_each_op = false;
  bool modelled_costs = false;  // times nothing, so that evictions repeat from run to run
  bool poison = false;          // fills freed blocks with NaN
  size_t guard_bytes = 0;       // follow each block, and are checked after each kernel
};

// All that one device owns. Hold lock() around every other call.
class Context final : private Memory {
 public:
  Context(Device device, std::unique_ptr<Backend> backend);
  explicit Context(Device device) : Context(device, make_backend(device)) {}

  // The process's context for a device, made on first use; or in a dry run, its stand-in.
  static std::shared_ptr<Context> of(Device device);
  // The real ones that have been made.
  static std::vector<std::shared_ptr<Context>> all();
  // Makes `context` the one for its device, and returns the one that was, if any. Tests so get their own.
  static std::shared_ptr<Context> exchange(Device device, std::shared_ptr<Context> context);

  DeviceMutex& mutex() { return mutex_; }
  // Also makes the device the calling thread's.
  std::unique_lock<DeviceMutex> lock();

  Device device() const { return device_; }
  Backend& backend() { return *backend_; }
  Engine& engine() { return engine_; }
  Policy& policy() { return policy_; }
  Labels& labels() { return labels_; }
  OpLedger& ledger() { return ledger_; }
  Deferral& deferral() { return deferral_; }
  DebugOptions& debug() { return debug_; }
  std::byte* address(size_t offset) const { return backend_->base() + offset; }

  std::optional<size_t> budget() const { return budget_; }
  void set_budget(std::optional<size_t> budget);
  void set_host_budget(size_t bytes);
  void release_free_pages();
  // Something that the statistics should tell the user. Only the first few are kept, once each.
  void add_note(std::string note);
  Stats stats();
  void reset_stats();

  // A value without lineage, for bytes from elsewhere. `holder` outlives its release.
  Value* allocate(size_t bytes, const Shaped& holder);
  void write_guard(std::byte* block, size_t used_bytes);
  void check_guard(const std::byte* block, size_t used_bytes);

 private:
  void commit(size_t offset, size_t bytes) override;
  void copy(size_t to, size_t from, size_t bytes) override;
  void discard(size_t offset, size_t bytes) override;
  void download(std::byte* host, size_t from, size_t bytes) override;
  void upload(size_t to, const std::byte* host, size_t bytes) override;
  bool can_offload() const override { return device_.is_remat(); }
  double copy_ns(size_t bytes) const override;
  double download_ns(size_t bytes) const override;
  double free_copies_ns() const override { return device_.is_cuda() ? Memory::free_copies_ns() : 0; }

  DeviceMutex mutex_;
  Device device_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Link> link_;  // made when first needed
  std::optional<size_t> budget_;
  size_t host_budget_ = 0;
  DebugOptions debug_;
  std::vector<std::string> notes_;
  uint64_t graphed_before_reset_ = 0;
  Engine engine_;
  Policy policy_{engine_};
  Labels labels_{engine_};
  OpLedger ledger_{engine_};
  // A CPU is bound by arithmetic, so it has nothing to gain.
  Deferral deferral_{*this, device_.is_cuda() ? Deferral::kUsualLeastElements : Deferral::kOff};
};

[[noreturn]] void rethrow_on_device(const OutOfMemory& error, Device device);

// Calls `action`, and adds the device to the message if it runs out of memory.
template <class Action>
auto on_device(Device device, Action action) {
  try {
    return action();
  } catch (const OutOfMemory& error) {
    rethrow_on_device(error, device);
  }
}

}  // namespace remat::internal
