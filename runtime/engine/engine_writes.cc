// What happens when a value without lineage is overwritten while recipes still read it. Either its old bytes are
// retained for them, or the nearest live dependents lose their lineage, whichever holds fewer bytes.
#include <remat/runtime/engine/engine.h>

#include <remat/base/error.h>

#include <absl/cleanup/cleanup.h>

#include <algorithm>

namespace remat::internal {
namespace {

// Dependents this small, such as the loss and the logits, are not worth a copy of even one weight.
size_t negligible_bytes(const Arena& arena) { return std::min(arena.capacity() / 64, size_t{16} << 20U); }

}  // namespace

void Engine::detach_from_recipes(std::span<Value* const> values) {
  for (Value* value : values) {
    lose_lineage(value);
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
  const size_t byte_limit = std::max(read_bytes + retained_.bytes(), negligible_bytes(arena()));
  if (try_to_end_lineage_from(read, byte_limit)) return;
  for (Value* value : read) {
    if (value->readers != nullptr) part_from_readers(value);
  }
}

void Engine::part_from_readers(Value* value) {
  if (value->is_external()) {
    const std::vector<Value*> dependents = *lineage_.nearest_live_dependents({&value, 1}, SIZE_MAX);
    for (Value* dependent : dependents) lose_lineage(dependent);
    return;
  }
  const bool is_over = is_over_budget();
  const size_t room = is_over ? residency_.room() : arena().capacity() - std::min(held_bytes(), arena().capacity());
  if (value->bytes <= room && (is_over || try_to_pay_for_copy(memory_.copy_ns(value->bytes)))) return preserve(value);
  if (!is_over && try_to_set_aside(value)) return;
  // A copy that is not worth its time is still better than a failure.
  if (!try_to_end_lineage_from({&value, 1}, SIZE_MAX)) preserve(value);
}

void Engine::preserve(Value* value) {
  if (value->on_host) runner_.materialize({&value, 1});
  ++residency_.claims[*value].pins;
  const absl::Cleanup unpin = [&] { --residency_.claims[*value].pins; };
  Value* copy = lineage_.add_twin(*value);
  place_new(copy, PlacementHint::kWithLasting);
  const absl::Cleanup leave_it_to_its_readers = [&] { forget(copy); };
  memory_.copy(copy->block->offset, value->block->offset, value->bytes);
  residency_.counters.preserved_bytes += copy->bytes;
  Lineage::transfer_readers(value, copy);
}

}  // namespace remat::internal
