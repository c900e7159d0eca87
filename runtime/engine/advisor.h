// The one way to steer an engine. Left alone, it evicts by score when memory runs out. An advisor that knows what is
// coming can evict and recompute ahead of need, and say where each block should go.
//
// Advice never changes a result: the engine still checks each placement, and rebuilds any input that is missing.
#pragma once

#include <remat/runtime/engine/call.h>

#include <optional>

namespace remat::internal {

// Where a block should go: an offset, or one of these. An offset that is taken counts as kAnywhere.
struct PlacementHint {
  static constexpr size_t kAnywhere = SIZE_MAX;
  static constexpr size_t kWithLasting = SIZE_MAX - 1;
  static constexpr size_t kInPlace = SIZE_MAX - 2;  // over the input that the op overwrites
};
// For each output, then the workspace; or empty.
using PlacementHints = std::span<const size_t>;

// The defaults give no advice.
class Advisor {
 public:
  virtual ~Advisor() = default;

  // In each of these it may evict and recompute.
  virtual PlacementHints before_call(const Call& /*call*/) { return {}; }
  virtual PlacementHints before_allocation(size_t /*bytes*/) { return {}; }
  virtual void before_read(std::span<Value* const> /*values*/) {}
  // A value has been released or has lost its lineage, and what that left unneeded is gone. It must not throw.
  virtual void after_letting_go() {}

  // What it expected is void: an op failed, or the budget changed.
  virtual void abandon() {}
  // A budget has changed in a way that the free bytes at a step's start do not show.
  virtual void forget_plans() {}
  // Whether it will drop this value itself. Otherwise the engine does so when the value is released.
  virtual bool controls(const Value& /*value*/) const { return false; }
  // If it counts on values without lineage to make way for its own: the bytes that must be ready to leave by now.
  virtual std::optional<size_t> coming_bytes() const { return std::nullopt; }
};

}  // namespace remat::internal
