#include <remat/python/torch/arena/allocations.h>

#include <remat/base/error.h>
#include <remat/python/torch/arena/device_arena.h>
#include <remat/python/torch/arena/locks.h>

#include <algorithm>

namespace remat::internal {
namespace {

Allocations* running = nullptr;

// A request that is held from just after its own number until before request `end`.
struct Interval {
  Pattern::Temporary place;
  uint32_t end;
};

// Gives each the lowest offset that is free for all its life, in the order given. Returns the height.
size_t first_fit(std::vector<Interval>& intervals) {
  size_t height = 0;
  std::vector<std::pair<size_t, size_t>> taken;
  for (auto next = intervals.begin(); next != intervals.end(); ++next) {
    taken.clear();
    for (const Interval& earlier : std::span(intervals.begin(), next)) {
      if (earlier.place.ordinal < next->end && next->place.ordinal < earlier.end)
        taken.emplace_back(earlier.place.offset, earlier.place.offset + block_bytes(earlier.place.bytes));
    }
    std::ranges::sort(taken);
    size_t& offset = next->place.offset = 0;
    for (const auto& [begin, end] : taken) {
      if (offset + block_bytes(next->place.bytes) > begin) offset = std::max(offset, end);
    }
    height = std::max(height, offset + block_bytes(next->place.bytes));
  }
  return height;
}

}  // namespace

bool can_open_hole(const Arena& arena, size_t bytes) {
  return arena.best_hole_outside(bytes, 0, 0) != nullptr || arena.joinable_bytes() >= bytes;
}

size_t Pattern::total_bytes() const {
  size_t bytes = align_up(workspace_bytes);
  for (const Result& result : results) bytes += block_bytes(result.bytes);
  return bytes;
}

Allocations::Allocations(DeviceArena& arena, const char* name, const Pattern& pattern, const Placement& placement,
                         size_t written_count)
    : arena_(arena), name_(name), pattern_(pattern), placement_(placement), written_count_(written_count) {
  running = this;
}

Allocations::~Allocations() {
  give_up_kept_outputs();
  for (const Request& request : requests_) {
    if (request.value == nullptr) continue;
    arena_.labels()[*request.value].name = kAllocatedDirectly;
    arena_.add_escaped(request.value).is_unread = true;
    arena_.engine().unanchor(request.value);
  }
  running = nullptr;
}

Allocations* Allocations::of_this_thread(const DeviceArena& arena) {
  return this_thread().has_op_lock ? of_any_thread(arena) : nullptr;
}

Allocations* Allocations::of_any_thread(const DeviceArena& arena) {
  return running != nullptr && &running->arena_ == &arena ? running : nullptr;
}

Value* Allocations::foreseen_output(size_t bytes, uint32_t same_size_before) const {
  const std::span<Value* const> outputs = placement_.output_values.subspan(written_count_);
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Pattern::Result& result = pattern_.results[i];
    // A sibling that is resident keeps its bytes, in case the kernel fails halfway.
    if (result.bytes == bytes && result.same_size_before == same_size_before)
      return outputs[i]->resident ? nullptr : outputs[i];
  }
  return nullptr;
}

size_t Allocations::hint_for(size_t bytes) {
  const PlacementHints hints = placement_.hints;
  const bool is_forecast = placement_.outputs.size() == written_count_ + pattern_.results.size();
  for (size_t i = 0; !is_forecast && i < pattern_.results.size() && written_count_ + i + 1 < hints.size(); ++i) {
    if (pattern_.results[i].ordinal == requests_.size()) return hints[written_count_ + i];
  }
  size_t start = placement_.workspace;
  if (!is_forecast || pattern_.workspace_bytes == 0) start = hints.empty() ? PlacementHint::kAnywhere : hints.back();
  if (start >= PlacementHint::kInPlace) return arena_.engine().usual_place(bytes);

  if (is_forecast && !pattern_.temporaries.empty()) {
    const auto known =
        std::ranges::lower_bound(pattern_.temporaries, requests_.size(), {}, &Pattern::Temporary::ordinal);
    const bool is_known =
        known != pattern_.temporaries.end() && known->ordinal == requests_.size() && known->bytes == bytes;
    return is_known ? start + known->offset : PlacementHint::kAnywhere;
  }
  while (!in_workspace_.empty() && requests_[in_workspace_.back()].value == nullptr) in_workspace_.pop_back();
  if (!in_workspace_.empty()) start = requests_[in_workspace_.back()].value->block->end();
  in_workspace_.push_back(static_cast<uint32_t>(requests_.size()));
  return start;
}

bool Allocations::fits_without_evicting(size_t bytes) const {
  // The room may be needed to write the terms, which must then come first.
  return !arena_.fuser().would_turn_tight(bytes) && can_open_hole(arena_.engine().arena(), bytes);
}

void* Allocations::allocate(size_t bytes) {
  auto count = std::find_if(counts_by_size_.begin(), counts_by_size_.end(),
                            [&](const auto& entry) { return entry.first == bytes; });
  if (count == counts_by_size_.end()) count = counts_by_size_.insert(count, {bytes, 0});
  Request request{foreseen_output(bytes, count->second), nullptr, bytes, count->second};
  request.is_output = request.value != nullptr;
  ++count->second;
  if (!request.is_output) {
    try {
      found_no_hole_ = when_full == WhenFull::kFail && !fits_without_evicting(block_bytes(bytes));
      if (found_no_hole_) throw OutOfMemory("no hole is large enough", bytes, arena_.engine().arena().capacity(), 0);
      request.value = arena_.engine().allocate_inside(bytes, name_, hint_for(bytes));
    } catch (const OutOfMemory&) {
      failure_ = std::current_exception();
      request.freed_before = static_cast<uint32_t>(requests_.size() + 1);
      requests_.push_back(request);
      throw;
    }
    arena_.engine().anchor(request.value);
  }
  request.address = arena_.address_of(*request.value);
  return requests_.emplace_back(request).address;
}

Allocations::Request* Allocations::find(const void* address) {
  const auto found = std::find_if(requests_.rbegin(), requests_.rend(), [&](const Request& request) {
    return request.value != nullptr && request.address == address;
  });
  return found == requests_.rend() ? nullptr : &*found;
}

bool Allocations::free(const void* address) {
  Request* request = find(address);
  if (request == nullptr) return false;
  request->freed_before = static_cast<uint32_t>(requests_.size());
  Value* const value = std::exchange(request->value, nullptr);
  if (request->is_output) return true;
  arena_.labels()[*value].kind = MemoryKind::kWorkspace;
  arena_.engine().release_inside(value);
  return true;
}

Pattern::Result Allocations::take_result(Request& request, uint32_t position) {
  if (!request.is_output) arena_.engine().unanchor(request.value);
  request.value = nullptr;
  request.is_result = true;
  return {request.bytes, request.same_size_before, static_cast<uint32_t>(&request - requests_.data()), position};
}

void Allocations::give_up_kept_outputs() {
  for (Request& request : requests_) {
    if (request.value == nullptr || !std::exchange(request.is_output, false)) continue;
    Engine& engine = arena_.engine();
    const size_t offset = request.value->block->offset;
    const bool was_stressed = std::exchange(arena_.is_stressed, false);  // the bytes must survive
    engine.unanchor(request.value);
    engine.drop(request.value);
    request.value = arena_.engine().allocate_inside(request.bytes, name_, offset);
    engine.anchor(request.value);
    arena_.is_stressed = was_stressed;
  }
}

void Allocations::lay_out_workspace(Pattern& pattern) const {
  constexpr size_t kMostPacked = 256;  // packing takes the square of their number
  const auto is_temporary = [](const Request& request) {
    return !request.is_result && request.freed_before != kStillHeld;
  };
  pattern.workspace_bytes = 0;
  pattern.temporaries.clear();
  absl::InlinedVector<std::pair<uint32_t, size_t>, 6> stack;  // when each is freed, and where it ends
  bool has_gaps = false;
  for (uint32_t next = 0; next < requests_.size(); ++next) {
    if (!is_temporary(requests_[next])) continue;
    while (!stack.empty() && stack.back().first <= next) stack.pop_back();
    has_gaps = has_gaps || (!stack.empty() && stack.back().first < requests_[next].freed_before);
    const size_t end = (stack.empty() ? 0 : stack.back().second) + block_bytes(requests_[next].bytes);
    stack.emplace_back(requests_[next].freed_before, end);
    pattern.workspace_bytes = std::max(pattern.workspace_bytes, end);
  }
  if (!has_gaps || static_cast<size_t>(std::ranges::count_if(requests_, is_temporary)) > kMostPacked) return;

  std::vector<Interval> intervals;
  for (uint32_t next = 0; next < requests_.size(); ++next) {
    if (is_temporary(requests_[next]))
      intervals.push_back({{next, requests_[next].bytes, 0}, requests_[next].freed_before});
  }
  const auto try_order = [&](auto key) {
    std::ranges::stable_sort(intervals, std::greater(), key);
    const size_t height = first_fit(intervals);
    if (height >= pattern.workspace_bytes) return;
    pattern.workspace_bytes = height;
    pattern.temporaries.clear();
    for (const Interval& interval : intervals) pattern.temporaries.push_back(interval.place);
    std::ranges::sort(pattern.temporaries, {}, &Pattern::Temporary::ordinal);
  };
  try_order([](const Interval& interval) { return interval.place.bytes; });
  try_order([](const Interval& interval) { return interval.end; });
}

}  // namespace remat::internal
