// A device's budget, and the account of it.
#include <remat/python/torch/arena/device_arena.h>

#include <remat/base/bytes.h>
#include <remat/base/check.h>
#include <remat/device/host_pages.h>
#include <remat/device/links.h>
#include <remat/python/torch/replay/switches.h>
#include <remat/runtime/account/summary.h>

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <map>

namespace remat::internal {

void DeviceArena::set_budget(std::optional<size_t> budget) {
  fit_to(budget);
  reset_peak();
  if (!is_active_.exchange(true)) reset_stats();
  stats_when_cleared_.reset();
}

void DeviceArena::set_host_budget(size_t bytes) {
  if (bytes == host_budget_) return;
  require_host_memory(bytes);
  if constexpr (REMAT_TORCH_CUDA) {
    if (!link_ && device_.is_cuda())
      link_ = make_cuda_link(*backend_, device_.index(), [this](std::string note) { add_note(std::move(note)); });
  }
  if (!link_) link_ = make_cpu_link(*backend_);
  engine_.set_host_capacity(*link_, bytes);
  host_budget_ = bytes;
  note_capacities();
}

void DeviceArena::note_capacities() { part_bytes_ = host_budget_ == 0 ? 0 : engine_.part_bytes(); }

void DeviceArena::fit_to(std::optional<size_t> budget) {
  ExternalBytes external;
  std::optional<size_t> cap;
  if constexpr (REMAT_TORCH_CUDA) {
    if (device_.is_cuda()) {
      cap = cuda_memory_cap(device_.index());
      empty_external_cuda_cache();
      external = {external_cuda_bytes(device_.index(), false), external_cuda_bytes(device_.index(), true)};
    }
  }
  if (budget && *budget < external.reserved) {
    throw OutOfMemory(concat("the budget of ", format_bytes(*budget), " is less than the ",
                             format_bytes(external.reserved), " that cuBLAS and the tensors made before it take"),
                      external.reserved, *budget, external.reserved);
  }
  if (engine_.arena().used_bytes() == 0) release_free_pages();
  size_t capacity = budget ? backend_->capacity_for(*budget - external.reserved) : backend_->default_capacity();
  if (cap) capacity = std::min(capacity, *cap - std::min(*cap, external.reserved));
  resize(capacity);
  external_ = external;
  budget_ = budget;
  release_free_pages();
  // A GPU's budget is claimed now, so that another process cannot take it in the middle of a run.
  if (budget && device_.is_cuda()) commit(0, engine_.arena().capacity());
}

void DeviceArena::do_at_any_cost(absl::FunctionRef<void()> action) {
  // No caller could catch a failure here, so one that a test injected is postponed.
  const absl::Cleanup replant = [this, placements = engine_.residency().fail_placement(0)] {
    engine_.residency().fail_placement(placements);
  };
  try {
    return action();
  } catch (const OutOfMemory&) {  // NOLINT(bugprone-empty-catch): it goes on below
  }
  const std::string note =
      "the budget was passed for a moment, to recompute a tensor that C++ code read outside any op";
  if (std::ranges::find(notes_, note) == notes_.end()) warn(note);
  add_note(note);
  const std::optional<size_t> budget = budget_;
  fit_to(std::nullopt);
  action();
  fit_to(budget);
}

void DeviceArena::clear_budget() {
  if (!is_active()) return;
  Stats last = stats();
  resize(std::max(backend_->default_capacity(), engine_.arena().capacity()));
  set_host_budget(0);
  release_free_pages();
  stats_when_cleared_ = std::move(last);
  external_ = {};
  budget_.reset();
  is_active_ = false;
}

// An escaped block cannot move, so one above the new end leaves the arena but keeps its pages, and counts against the
// budget from outside. It comes back if the arena grows over it again.
void DeviceArena::resize(size_t bytes) {
  require(loans == 0 || bytes >= engine_.arena().capacity(), "a budget cannot shrink while a custom op is running");
  std::map<size_t, EscapedBlock*, std::greater<>> from_the_top;
  for (auto& [pointer, block] : escaped_) from_the_top[static_cast<const std::byte*>(pointer) - address(0)] = &block;
  size_t capacity = align_down(bytes);
  std::vector<Value*> leaving;
  for (const auto& [offset, block] : from_the_top) {
    if (offset + block->bytes <= capacity) break;
    if (block->bytes > capacity) {
      throw OutOfMemory(concat(kBehindPointer, " take more than the budget of ", format_bytes(bytes)), block->bytes,
                        bytes, block->bytes);
    }
    capacity -= block->bytes;
    if (block->value != nullptr) leaving.push_back(block->value);
  }
  engine_.make_writable(leaving);
  engine_.set_capacity(capacity);
  backend_->set_capacity(capacity);
  note_capacities();

  bytes_above_capacity_ = 0;
  has_stale_capacity_ = false;
  for (const auto& [offset, block] : from_the_top) {
    if (offset >= capacity) {
      bytes_above_capacity_ += block->bytes;
      if (block->value != nullptr) engine_.release_inside(std::exchange(block->value, nullptr));
    } else if (block->value == nullptr) {
      block->value = engine_.allocate_inside(block->bytes, kBehindPointer, offset);
      engine_.residency().anchor(block->value);
    }
  }
}

void DeviceArena::release_free_pages() {
  std::map<size_t, size_t> in_use{{SIZE_MAX, 0}};
  for (const Value* value : engine_.residency().placed_values()) in_use[value->block->offset] = value->bytes;
  for (const auto& [pointer, block] : escaped_)
    in_use[static_cast<const std::byte*>(pointer) - address(0)] = block.bytes;
  size_t free_from = 0;
  for (const auto& [offset, bytes] : in_use) {
    if (offset > free_from) backend_->decommit(free_from, offset - free_from);
    free_from = offset + bytes;
  }
  note_addresses();
}

void DeviceArena::release_unclaimed_pages() {
  if (!budget_) release_free_pages();
}

void DeviceArena::note_pass(Pass pass) {
  if (pass == last_pass_) return;
  const Pass previous = std::exchange(last_pass_, pass);
  if (pass == Pass::kBackward) return;
  policy_.end_step();
  if (previous == Pass::kBackward) take_over_freed_memory();
}

bool DeviceArena::take_over_freed_memory() {
  if constexpr (REMAT_TORCH_CUDA) {
    if (device_.is_cuda() && external_cuda_bytes(device_.index(), false) != external_.allocated)
      has_stale_capacity_ = true;
  }
  if (!has_stale_capacity_ || loans > 0) return false;
  const size_t peak = engine_.counters().peak_bytes;
  const size_t capacity = engine_.arena().capacity();
  fit_to(budget_);
  engine_.residency().counters().peak_bytes = std::min(peak, engine_.arena().capacity());
  return engine_.arena().capacity() > capacity;
}

std::pair<size_t, size_t> DeviceArena::free_and_total_bytes(size_t card_bytes) {
  const size_t capacity = engine_.arena().capacity();
  return {capacity - engine_.residency().unevictable_bytes() + engine_.residency().host().room(),
          std::max(card_bytes, capacity + outside_bytes() + host_budget_)};
}

Stats DeviceArena::stats() {
  if (stats_when_cleared_) return *stats_when_cleared_;
  ledger_.collect_timings(*backend_);
  Stats stats = summarize(engine_, labels_, policy_.name(), ledger_.totals());
  stats.device = device_.str();
  stats.budget_bytes = budget_.value_or(stats.budget_bytes + outside_bytes());
  for (uint64_t* bytes : {&stats.peak_bytes, &stats.resident_bytes, &stats.unevictable_bytes})
    *bytes += outside_bytes();
  if (external_.reserved > 0)
    stats.unevictable.push_back({"cuBLAS's workspaces, and tensors made before the budget", external_.reserved});
  if (bytes_above_capacity_ > 0)
    stats.unevictable.push_back({"raw pointers taken under a larger budget", bytes_above_capacity_});
  std::stable_sort(stats.unevictable.begin(), stats.unevictable.end(),
                   [](const HeldBytes& a, const HeldBytes& b) { return a.bytes > b.bytes; });
  stats.host_budget_bytes = host_budget_;
  stats.reserved_bytes = reserved_bytes();
  stats.notes = notes_;
  if (const auto& failure = policy_.plans().failure()) stats.notes.push_back(*failure);
  return stats;
}

void DeviceArena::reset_stats() {
  engine_.residency().restart_counters();
  ledger_.reset_counts();
  notes_.clear();
}

void DeviceArena::add_note(std::string note) { add_distinct_note(notes_, std::move(note)); }

void DeviceArena::throw_for_pytorch(const OutOfMemory& error) const {
  // Libraries that retry with a smaller batch look for these first words.
  const char* start = device_.is_cuda() ? "CUDA out of memory." : "DefaultCPUAllocator: can't allocate memory.";
  const std::string outside = outside_bytes() == 0
                                  ? ""
                                  : concat(" Another ", format_bytes(outside_bytes()),
                                           " of the budget is taken by memory from before it was set.");
  const std::string message = concat(start, " remat, on ", device_, ": ", error.what(), ".", outside);
  TORCH_CHECK_WITH(OutOfMemoryError, !is_within_remat(), message);
  throw_python_out_of_memory(message);
}

// A worker's own tensors are no part of the budget.
void DeviceArena::stop_in_child() {
  is_active_ = false;
  policy_.plans().forget_search();
  leave_thread_count_alone();
}

}  // namespace remat::internal
