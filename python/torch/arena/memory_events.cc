#include <remat/python/torch/arena/memory_events.h>

#include <remat/python/torch/arena/device_arena.h>

namespace remat::internal {

void MemoryEvents::on_place(const Value& value) {
  tell(addresses_[value] = arena_.address_of(value), static_cast<int64_t>(value.bytes));
}

void MemoryEvents::on_drop(const Value& value) { tell(addresses_[value], -static_cast<int64_t>(value.bytes)); }

void MemoryEvents::on_move(const Value& value) {
  on_drop(value);
  on_place(value);
}

void MemoryEvents::tell(std::byte* address, int64_t bytes) const {
  if (listener) listener(address, bytes);
  if (!c10::memoryProfilingEnabled()) return;
  // A block that is being freed is still in the arena.
  const size_t used = arena_.used_bytes() + std::min<int64_t>(bytes, 0);
  c10::reportMemoryUsageToProfiler(address, bytes, used, arena_.reserved_bytes(), arena_.device());
}

}  // namespace remat::internal
