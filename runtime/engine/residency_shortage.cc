// How a request fails: what holds the memory, and the message that says so.
#include <remat/runtime/engine/residency.h>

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

Shortage Residency::find_holders(const Value* purpose) const {
  using Reason = Shortage::Reason;
  const auto reason_to_hold = [&](const Value& value) -> std::optional<Reason> {
    if (!value.is_evictable()) return value.is_debt() ? Reason::kDebt : Reason::kNoLineage;
    if (claims_[value].pins > 0) return Reason::kInUse;
    return is_irreplaceable(value) ? std::optional(Reason::kIrreplaceable) : std::nullopt;
  };
  Shortage shortage{purpose, {}};
  for (const Value* value : placed_values()) {
    const std::optional<Reason> reason = reason_to_hold(*value);
    if (!reason) continue;
    shortage.holders.push_back({value, *reason});
    shortage.held_bytes += value->bytes;
  }
  observers_.tell<&Observer::on_shortage>(shortage);
  return shortage;
}

std::string Residency::advice_on_the_host(const Shortage& shortage, size_t bytes, size_t capacity) const {
  size_t idle_bytes = 0;
  for (const Shortage::Holder& holder : shortage.holders)
    idle_bytes += claims_[*holder.value].pins == 0 ? holder.value->bytes : 0;
  if (!memory_.can_offload() || bytes + shortage.held_bytes - idle_bytes > capacity || idle_bytes == 0) return "";
  if (!host_.is_on())
    return concat(". With a host budget, up to ", format_bytes(idle_bytes), " of that could wait on the host");
  return concat(". The host budget of ", format_bytes(host_.capacity()), " has ", format_bytes(host_.room()),
                " left; a larger one would help");
}

void Residency::throw_out_of_memory(const std::string& problem, size_t requested, size_t budget) const {
  throw_shortage(find_holders(nullptr), problem, requested, budget);
}

void Residency::throw_does_not_fit(size_t bytes, const Value& purpose) const {
  Shortage shortage = find_holders(&purpose);
  shortage.explanation += advice_on_the_host(shortage, bytes, arena_.capacity());
  const char* gaps = arena_.has_anchors() && bytes <= room() ? " between the blocks that cannot move," : "";
  throw_shortage(shortage,
                 concat("a request of ", exact_bytes(bytes), " for ", shortage.purpose_name, " does not fit", gaps),
                 bytes, arena_.capacity());
}

void Residency::throw_over_capacity(size_t capacity) const {
  Shortage shortage = find_holders(nullptr);
  shortage.explanation += advice_on_the_host(shortage, 0, capacity);
  throw_shortage(shortage, "the tensors that are alive do not fit", shortage.held_bytes, capacity);
}

}  // namespace remat::internal
