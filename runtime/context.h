#pragma once

#include <remat/device/backend.h>
#include <remat/device/error.h>
#include <remat/runtime/device_lock.h>
#include <remat/runtime/engine/engine.h>
#include <remat/runtime/op_ledger.h>
#include <remat/runtime/profile/profiler.h>
#include <remat/runtime/spec.h>
#include <remat/runtime/stats.h>
#include <remat/runtime/trace/trace_recorder.h>

#include <list>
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
  enum class Mode { kReal, kDry };
  explicit Context(Device device, Mode mode = Mode::kReal);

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
  bool is_dry() const { return mode_ == Mode::kDry; }
  Backend& backend() { return *backend_; }
  Engine& engine() { return engine_; }
  OpLedger& ledger() { return ledger_; }
  DebugOptions& debug() { return debug_; }
  std::byte* address(size_t offset) const { return backend_->base() + offset; }

  void set_budget(std::optional<size_t> budget);
  void release_free_pages();
  // Something that the statistics should tell the user. Only the first few are kept, once each.
  void add_note(std::string note);
  Stats stats();
  void reset_stats();
  void start_trace();
  // The trace file's text.
  std::string finish_trace(const std::string& workload);
  void start_profile();
  Profile finish_profile();
  // Null unless a profile is being taken.
  Profiler* profiler() { return profiler_.get(); }

  // Any number of stretches, nested or not, can each learn their own peak.
  using Watch = std::list<size_t>::iterator;
  Watch watch_peak();
  size_t end_watch(Watch watch);

  // With the guard bytes. On a real device, a tensor that has no values needs no room for them.
  size_t block_bytes_for(size_t bytes, bool shape_only) const {
    return (shape_only && !is_dry() ? 0 : bytes) + debug_.guard_bytes;
  }
  // A value without lineage, for bytes from elsewhere. `spec` outlives its release.
  Value* allocate(const Spec& spec, bool shape_only);
  void write_guard(std::byte* block, size_t used_bytes);
  void check_guard(const std::byte* block, size_t used_bytes);

 private:
  void commit(size_t offset, size_t bytes) override;
  void copy(size_t to, size_t from, size_t bytes) override;
  void discard(size_t offset, size_t bytes) override;
  void download(std::byte* host, size_t from, size_t bytes) override;
  void upload(size_t to, const std::byte* host, size_t bytes) override;
  double copy_ns(size_t bytes) const override;
  double download_ns(size_t bytes) const override;
  double free_copies_ns() const override { return device_.is_cuda() ? Memory::free_copies_ns() : 0; }
  void update_watches();
  // Waits for the device, so that each op's cost is its latest.
  TraceRecorder::CostOf settled_costs();

  DeviceMutex mutex_;
  Device device_;
  Mode mode_;
  std::unique_ptr<Backend> backend_;
  std::optional<size_t> budget_;
  DebugOptions debug_;
  OpLedger ledger_;
  std::vector<std::string> notes_;
  uint64_t graphed_before_reset_ = 0;
  std::list<size_t> watched_peaks_;
  Engine engine_;
  std::unique_ptr<TraceRecorder> trace_;
  std::unique_ptr<Profiler> profiler_;
  std::unique_ptr<TraceRecorder> profiled_trace_;
};

// Calls `action`, and adds the device to the message if it runs out of memory.
[[noreturn]] void rethrow_on_device(const OutOfMemory& error, Device device);

template <class Action>
auto on_device(Device device, Action action) {
  try {
    return action();
  } catch (const OutOfMemory& error) {
    rethrow_on_device(error, device);
  }
}

}  // namespace remat::internal
