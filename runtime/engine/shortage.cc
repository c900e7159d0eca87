#include <remat/runtime/engine/shortage.h>

#include <remat/base/bytes.h>
#include <remat/base/check.h>

namespace remat::internal {
namespace {

// "1.50 KiB (1536 bytes)".
std::string exact_bytes(size_t bytes) {
  return bytes < 1024 ? format_bytes(bytes) : concat(format_bytes(bytes), " (", bytes, " bytes)");
}

[[noreturn]] void throw_shortage(const Shortage& shortage, const std::string& problem, size_t requested,
                                 size_t budget) {
  throw OutOfMemory(concat(problem, " in the budget of ", exact_bytes(budget), "; ", exact_bytes(shortage.held_bytes),
                           " cannot be evicted", shortage.explanation),
                    requested, budget, shortage.held_bytes);
}

}  // namespace

Shortage Shortages::find_holders(const Value* purpose) const {
  using Reason = Shortage::Reason;
  const auto reason_to_hold = [&](const Value& value) -> std::optional<Reason> {
    if (!value.is_evictable()) return value.is_retained() ? Reason::kRetained : Reason::kNoLineage;
    if (residency_.claims[value].pins > 0) return Reason::kInUse;
    return residency_.is_irreplaceable(value) ? std::optional(Reason::kIrreplaceable) : std::nullopt;
  };
  Shortage shortage{purpose, {}};
  for (const Value* value : residency_.placed_values()) {
    const std::optional<Reason> reason = reason_to_hold(*value);
    if (!reason) continue;
    shortage.holders.push_back({value, *reason});
    shortage.held_bytes += value->bytes;
  }
  observers_.tell<&Observer::on_shortage>(shortage);
  return shortage;
}

std::string Shortages::advice_on_the_host(const Shortage& shortage, size_t bytes, size_t capacity) const {
  size_t idle_bytes = 0;
  for (const Shortage::Holder& holder : shortage.holders)
    idle_bytes += residency_.claims[*holder.value].pins == 0 ? holder.value->bytes : 0;
  if (bytes + shortage.held_bytes - idle_bytes > capacity || idle_bytes == 0 || !memory_.has_host()) return "";
  if (!residency_.host.has_budget())
    return concat(". With a host budget, up to ", format_bytes(idle_bytes), " of that could wait on the host");
  return concat(". The host budget of ", format_bytes(residency_.host.budget()), " has ",
                format_bytes(residency_.host.room()), " left; a larger one would help");
}

void Shortages::fail(const std::string& problem, size_t requested) const {
  throw_shortage(find_holders(nullptr), problem, requested, residency_.arena.capacity());
}

void Shortages::fail_request(size_t bytes, const Value& purpose) const {
  Shortage shortage = find_holders(&purpose);
  shortage.explanation += advice_on_the_host(shortage, bytes, residency_.arena.capacity());
  const char* gaps =
      residency_.arena.has_anchors() && bytes <= residency_.room() ? " between the blocks that cannot move," : "";
  throw_shortage(shortage,
                 concat("a request of ", exact_bytes(bytes), " for ", shortage.purpose_name, " does not fit", gaps),
                 bytes, residency_.arena.capacity());
}

void Shortages::fail_capacity(size_t capacity) const {
  Shortage shortage = find_holders(nullptr);
  shortage.explanation += advice_on_the_host(shortage, 0, capacity);
  throw_shortage(shortage, "the tensors that are alive do not fit", shortage.held_bytes, capacity);
}

}  // namespace remat::internal
