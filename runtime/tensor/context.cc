#include <remat/runtime/tensor/context.h>

#include <remat/base/bytes.h>
#include <remat/base/check.h>
#include <remat/device/host_pages.h>
#include <remat/device/links.h>
#include <remat/runtime/account/summary.h>
#include <remat/runtime/tensor/dry_scope.h>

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

Context::Context(Device device, std::unique_ptr<Backend> backend)
    : device_(device), backend_(std::move(backend)), engine_(*this, backend_->default_capacity()) {}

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

void Context::set_host_budget(size_t bytes) {
  if (bytes == 0 && !link_) return;
  require(device_.is_remat(), "set_host_budget: ", device_, " keeps all its tensors in place; use ",
          Device(device_.type(), device_.index(), true));
  if (backend_->holds_values()) require_host_memory(bytes);
  if constexpr (kWithCuda) {
    if (!link_ && device_.is_cuda() && backend_->holds_values())
      link_ = make_cuda_link(*backend_, device_.index(), [this](std::string note) { add_note(std::move(note)); });
  }
  if (!link_) link_ = make_cpu_link(*backend_);
  engine_.set_host_capacity(*link_, bytes);
  host_budget_ = bytes;
}

void Context::release_free_pages() {
  for (const Block* block = engine_.arena().lowest(); block != nullptr; block = block->above) {
    if (block->is_hole()) backend_->decommit(block->offset, block->above == nullptr ? SIZE_MAX : block->bytes);
  }
}

void Context::add_note(std::string note) { add_distinct_note(notes_, std::move(note)); }

Stats Context::stats() {
  ledger_.collect_timings(*backend_);
  Stats stats = summarize(engine_, labels_, policy_.name(), ledger_.totals());
  stats.device = device_.str();
  stats.budget_bytes = budget_.value_or(stats.budget_bytes);
  stats.host_budget_bytes = host_budget_;
  stats.reserved_bytes = backend_->committed_bytes();
  stats.graphed_launches = backend_->graphed_launches() - graphed_before_reset_;
  stats.notes = notes_;
  if (const auto& failure = policy_.plans().failure()) stats.notes.push_back(*failure);
  return stats;
}

void Context::reset_stats() {
  engine_.residency().restart_counters();
  ledger_.reset_counts();
  graphed_before_reset_ = backend_->graphed_launches();
}

Value* Context::allocate(size_t bytes, const Shaped& holder) {
  Value* value = engine_.allocate(bytes + debug_.guard_bytes, "tensors copied to the device");
  labels_[*value].holder = &holder;
  write_guard(address(value->block->offset), bytes);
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
