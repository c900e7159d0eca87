#pragma once

#include <remat/runtime/engine/engine.h>

#include <algorithm>

namespace remat::internal {

// The most bytes that were in use while it has existed. Unlike the engine's own peak, nothing restarts it.
class PeakWatch final : private Observer {
 public:
  explicit PeakWatch(Engine& engine) : arena_(engine.arena()), subscription_(engine.observers(), *this) {}

  size_t peak_bytes() const { return peak_bytes_; }

 private:
  void on_place(const Value& /*value*/) override { peak_bytes_ = std::max(peak_bytes_, arena_.used_bytes()); }

  const Arena& arena_;
  size_t peak_bytes_ = arena_.used_bytes();
  Subscription subscription_;
};

}  // namespace remat::internal
