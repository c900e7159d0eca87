// What happens when a value without lineage is overwritten or released while recipes still read it. Either its old
// bytes are retained for them, or the nearest live dependents are fixed, whichever holds fewer bytes.
#include <remat/runtime/engine/engine.h>

#include <remat/device/error.h>

#include <absl/cleanup/cleanup.h>

#include <algorithm>

namespace remat::internal {
namespace {

constexpr size_t kFewRetained = 32;

// Dependents this small, such as the loss and the logits, are not worth a copy of even one weight.
size_t negligible_bytes(const Arena& arena) { return std::min(arena.capacity() / 64, size_t{16} << 20U); }

}  // namespace

void Engine::make_writable(std::span<Value* const> values) {
  for (Value* value : values) {
    fix(value);
    // Recomputing a sibling writes all the op's outputs, which would undo the caller's write.
    Lineage::leave_producer(value);
  }
  std::vector<Value*> read;
  size_t read_bytes = 0;
  for (Value* value : values) {
    if (value->readers == nullptr) continue;
    read.push_back(value);
    read_bytes += value->bytes;
  }
  if (read.empty()) return;
  if (fix_dependents(read, std::max(read_bytes + retained_bytes_, negligible_bytes(arena())))) return;
  for (Value* value : read) {
    if (value->readers != nullptr) preserve(value);
  }
}

bool Engine::fix_dependents(std::span<Value* const> sources, size_t byte_limit) {
  const std::optional<std::vector<Value*>> dependents = lineage_.nearest_live_dependents(sources, byte_limit);
  if (!dependents) return false;
  for (Value* dependent : *dependents) fix(dependent);
  return true;
}

void Engine::preserve(Value* value) {
  Value* copy = lineage_.add_value(value->bytes, value->label);
  copy->origin = value->origin;
  copy->kind = value->kind;
  place_new(copy, PlacementHint::kWithLasting);
  const absl::Cleanup leave_it_to_its_readers = [&] { forget(copy); };
  memory_.copy(copy->block->offset, value->block->offset, value->bytes);
  residency_.counters().preserved_bytes += copy->bytes;
  Lineage::transfer_readers(value, copy);
}

void Engine::retain(Value* value) {
  retained_.emplace(value->id, value);
  retained_bytes_ += value->bytes;
}

// Frees the `count` oldest retained values, if they hold over `gain_factor` times what fixing their dependents would.
bool Engine::shed_retained(size_t count, size_t gain_factor) {
  if (count == 0) return false;
  std::vector<Value*> oldest;
  size_t bytes = 0;
  for (auto entry = retained_.begin(); oldest.size() < count; ++entry) {
    oldest.push_back(entry->second);
    bytes += entry->second->bytes;
  }
  try {
    return fix_dependents(oldest, (bytes - 1) / gain_factor);
  } catch (const OutOfMemory&) {
    if (residency_.failure_was_planted()) throw;
    return false;
  }
}

// A sum over uploaded batches would otherwise retain every batch. The newer half may be a step in progress, so it is
// left alone; trying only when the count has doubled keeps the cost per op constant.
void Engine::shed_old_retained() {
  if (retained_.size() < std::max<size_t>(4, 2 * retained_after_shedding_)) return;
  if (retained_.size() < kFewRetained && retained_bytes_ < arena().capacity() / 8) return;
  shed_retained(retained_.size() / 2, 2);
  retained_after_shedding_ = retained_.size();
}

}  // namespace remat::internal
