// Tells PyTorch's own memory tools of each block that an arena places and frees. A move is one of each.
#pragma once

#include <remat/runtime/engine/engine.h>

#include <functional>

namespace remat::internal {

class DeviceArena;

class MemoryEvents final : private Observer {
 public:
  MemoryEvents(DeviceArena& arena, Engine& engine)
      : arena_(arena), addresses_(engine.values()), subscription_(engine.observers(), *this) {}

  // It gets the same events as the profiler. The bytes are negative for a block that is freed.
  std::function<void(std::byte* address, int64_t bytes)> listener;

 private:
  void on_place(const Value& value) override;
  void on_drop(const Value& value) override;
  void on_move(const Value& value) override;
  void on_hand_over(const Value& from, const Value& to) override { addresses_[to] = addresses_[from]; }
  void tell(std::byte* address, int64_t bytes) const;

  DeviceArena& arena_;
  PerValue<std::byte*> addresses_;
  Subscription subscription_;
};

}  // namespace remat::internal
