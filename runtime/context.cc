#include <remat/runtime/context.h>

#include <remat/device/check.h>
#include <remat/runtime/dry_scope.h>
#include <remat/runtime/trace/replay.h>

#include <algorithm>
#include <map>
#include <utility>

namespace remat::internal {
namespace {

constexpr uint8_t kPoison = 0xFF;  // NaN in every floating type
constexpr uint8_t kGuard = 0xA5;

struct Registry {
  std::mutex mutex;
  std::map<Device, std::shared_ptr<Context>> contexts;
};

// Never destroyed: tensors in statics may outlive it, and CUDA may have shut down by then.
Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

}  // namespace

Context::Context(Device device, Mode mode)
    : device_(device),
      mode_(mode),
      backend_(is_dry() ? make_dry_backend(device) : make_backend(device)),
      engine_(*this, backend_->default_capacity()) {}

std::shared_ptr<Context> Context::of(Device device) {
  if (DryScope::current() != nullptr && device != kCPU) return DryScope::current()->stand_in_for(device);
  const std::lock_guard lock(registry().mutex);
  std::shared_ptr<Context>& context = registry().contexts[device];
  if (!context) context = std::make_shared<Context>(device);
  return context;
}

std::vector<std::shared_ptr<Context>> Context::all() {
  const std::lock_guard lock(registry().mutex);
  std::vector<std::shared_ptr<Context>> contexts;
  for (const auto& [device, context] : registry().contexts) {
    if (context) contexts.push_back(context);
  }
  return contexts;
}

std::shared_ptr<Context> Context::exchange(Device device, std::shared_ptr<Context> context) {
  const std::lock_guard lock(registry().mutex);
  return std::exchange(registry().contexts[device], std::move(context));
}

std::unique_lock<DeviceMutex> Context::lock() {
  std::unique_lock lock(mutex_);
  backend_->activate();
  return lock;
}

void Context::set_budget(std::optional<size_t> budget) {
  engine_.set_capacity(budget ? backend_->capacity_for(*budget) : backend_->default_capacity());
  budget_ = budget;
  const size_t capacity = engine_.arena().capacity();
  backend_->set_capacity(capacity);
  backend_->decommit(capacity, SIZE_MAX);
  // A GPU's budget is claimed now, so that another process cannot take it in the middle of a run.
  if (budget && device_.is_cuda()) backend_->commit(0, capacity);
}

void Context::release_free_pages() {
  for (const Block* block = engine_.arena().lowest(); block != nullptr; block = block->above) {
    if (block->is_hole()) backend_->decommit(block->offset, block->above == nullptr ? SIZE_MAX : block->bytes);
  }
}

void Context::add_note(std::string note) {
  constexpr size_t kMostNotes = 64;
  const bool is_new = std::find(notes_.begin(), notes_.end(), note) == notes_.end();
  if (is_new && notes_.size() < kMostNotes) notes_.push_back(std::move(note));
}

Stats Context::stats() {
  ledger_.collect_timings(*backend_);
  Stats stats = summarize(engine_, ledger_.totals());
  stats.device = device_.str();
  stats.budget_bytes = budget_.value_or(stats.budget_bytes);
  stats.reserved_bytes = backend_->committed_bytes();
  stats.graphed_launches = backend_->graphed_launches() - graphed_before_reset_;
  stats.notes = notes_;
  return stats;
}

TraceRecorder::CostOf Context::settled_costs() {
  backend_->wait();
  ledger_.collect_timings(*backend_);
  return [this](uint64_t signature) {
    const std::shared_ptr<OpRecord> record = ledger_.find(signature);
    return record ? std::optional(record->cost_ns()) : std::nullopt;
  };
}

void Context::start_trace() { trace_ = std::make_unique<TraceRecorder>(engine_, device_.is_remat()); }

std::string Context::finish_trace(const std::string& workload) {
  require(trace_ != nullptr, "stop_trace: no trace has been started on ", device_);
  const std::unique_ptr<TraceRecorder> trace = std::move(trace_);
  backend_->synchronize();
  return trace->text(workload, backend_->name(), settled_costs());
}

void Context::start_profile() {
  profiler_ = nullptr;
  profiler_ = std::make_unique<Profiler>(engine_);
  profiled_trace_ = std::make_unique<TraceRecorder>(engine_, device_.is_remat(), Timeline::kMostEntries);
}

Profile Context::finish_profile() {
  require(profiler_ != nullptr, "stop_profile: no profile has been started on ", device_);
  const std::unique_ptr<TraceRecorder> recorder = std::move(profiled_trace_);
  Profile profile = std::exchange(profiler_, nullptr)->finish();
  profile.device = device_.str();
  profile.budget_bytes = budget_;
  if (recorder->is_whole() && profile.total.runs > 0) {
    profile.forecast.emplace(std::make_shared<Trace>(recorder->trace(settled_costs())),
                             replayable_policy(profile.policy));
  }
  return profile;
}

void Context::update_watches() {
  const size_t watermark = engine_.residency().take_watermark();
  for (size_t& peak : watched_peaks_) peak = std::max(peak, watermark);
}

Context::Watch Context::watch_peak() {
  update_watches();
  return watched_peaks_.insert(watched_peaks_.end(), engine_.arena().used_bytes());
}

size_t Context::end_watch(Watch watch) {
  update_watches();
  const size_t peak = *watch;
  watched_peaks_.erase(watch);
  return peak;
}

void Context::reset_stats() {
  engine_.residency().counters() = {.peak_bytes = engine_.arena().used_bytes(),
                                    .overhead_ns = engine_.counters().overhead_ns};
  ledger_.reset_counts();
  graphed_before_reset_ = backend_->graphed_launches();
}

Value* Context::allocate(const Spec& spec, bool shape_only) {
  const size_t bytes = block_bytes_for(spec.bytes(), shape_only);
  Value* value = engine_.allocate(bytes, "tensors copied to the device", &spec);
  write_guard(address(value->block->offset), bytes - debug_.guard_bytes);
  return value;
}

void Context::write_guard(std::byte* block, size_t used_bytes) {
  if (debug_.guard_bytes > 0) backend_->fill(block + used_bytes, kGuard, debug_.guard_bytes);
}

void Context::check_guard(const std::byte* block, size_t used_bytes) {
  if (debug_.guard_bytes > 0) backend_->check_guard(block + used_bytes, kGuard, debug_.guard_bytes);
}

void Context::commit(size_t offset, size_t bytes) { backend_->commit(offset, bytes); }

void Context::copy(size_t to, size_t from, size_t bytes) { backend_->move(address(to), address(from), bytes); }

void Context::download(std::byte* host, size_t from, size_t bytes) { backend_->download(host, address(from), bytes); }

void Context::upload(size_t to, const std::byte* host, size_t bytes) { backend_->upload(address(to), host, bytes); }

double Context::copy_ns(size_t bytes) const {
  const Throughput rates = backend_->throughput();
  return rates.launch_ns + 2 * static_cast<double>(bytes) / rates.bytes_per_ns;
}

double Context::download_ns(size_t bytes) const { return device_.is_cuda() ? download_cost_ns(bytes) : copy_ns(bytes); }

void Context::discard(size_t offset, size_t bytes) {
  if (!debug_.poison) return;
  try {
    backend_->fill(address(offset), kPoison, bytes);
  } catch (const Error&) {
    debug_.poison = false;  // this runs in destructors; the device's next call reports the failure
  }
}

void rethrow_on_device(const OutOfMemory& error, Device device) {
  const std::string advice =
      device.is_remat() ? "dry_run() finds the smallest budget that works."
                        : concat("This device evicts nothing: use ", Device(device.type(), device.index(), true), ".");
  throw OutOfMemory(concat(device, " is out of memory: ", error.what(), ". ", advice), error.requested_bytes(),
                    error.budget_bytes(), error.unevictable_bytes());
}

}  // namespace remat::internal
