#pragma once

#include <remat/runtime/planning/autopilot.h>

#include <string>

namespace remat::internal {

// How an engine chooses what to evict: by which score, and whether plans come first. It starts as "auto".
class Policy {
 public:
  explicit Policy(Engine& engine) : engine_(engine), autopilot_(engine) {}

  // "auto", "dtr", "lru" or "size".
  void set(const std::string& name);
  void set(EvictionScore score);

  const std::string& name() const { return name_; }
  // A replay cannot call a user's score.
  std::string name_for_replay() const { return name_ == kCustom ? "dtr" : name_; }
  void end_step() { autopilot_.end_step(); }
  PlanLibrary& plans() { return autopilot_.library(); }

 private:
  static constexpr const char* kCustom = "custom";

  Engine& engine_;
  Autopilot autopilot_;
  std::string name_ = "auto";
};

}  // namespace remat::internal
