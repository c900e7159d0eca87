#pragma once

#include <absl/container/flat_hash_map.h>

#include <remat/base/interner.h>
#include <remat/runtime/account/labels.h>
#include <remat/runtime/inspect/profile.h>
#include <remat/runtime/inspect/row_table.h>
#include <remat/runtime/inspect/timeline.h>

namespace remat::internal {

// Watches an engine for as long as it exists. A tensor is entered in the books when it loses its block, since only
// then is its kind known: a gradient begins as any other output of an op.
class Profiler final : private Observer {
 public:
  Profiler(Engine& engine, const Labels& labels);

  void note_call(Origin origin, std::vector<std::string> inputs, std::vector<std::string> outputs);
  // Once, and no event may follow. The device, the policy and the budget are left for the caller.
  Profile finish();

 private:
  static constexpr uint32_t kUntracked = UINT32_MAX;

  struct Resident {
    uint64_t placement;  // how many came before
    uint32_t op_row;
    bool is_new;  // neither found at the start, nor recomputed, nor a workspace
    bool is_evicted = false;
    uint32_t stay = kUntracked;
    std::string shape{};
  };
  struct HeldAtPeak {
    Timeline::Tenancy tenancy;
    std::string shape;
  };

  void on_release(const Value& value) override { learn_shape(value); }
  void on_place(const Value& value) override;
  void on_drop(const Value& value) override;
  void on_move(const Value& value) override;
  void on_evict(const Value& value) override { residents_.at(&value).is_evicted = true; }
  void on_hand_over(const Value& from, const Value& to) override;
  void on_copy(const Value& value, Lane lane, double begins_ns, double ends_ns) override;
  void on_wait(const Value& value, double ns) override;
  void on_leave_host(const Value& /*value*/) override { note_host_level(); }
  void on_run(const Recipe& recipe, bool first_run) override;

  void admit(const Value& value, bool is_new);
  void learn_shape(const Value& value);
  void note_host_level();
  bool timeline_has_room();
  uint32_t begin_stay(uint32_t tenancy, const Value& value);
  std::array<ProfileRow*, 3> rows(uint32_t module_row, uint32_t op_row);

  Engine& engine_;
  const Labels& labels_;
  RowTable modules_;
  RowTable ops_;
  ProfileRow total_;
  absl::flat_hash_map<const Value*, Resident> residents_;
  uint64_t placements_ = 0;
  size_t peak_bytes_ = 0;
  uint64_t placements_at_peak_ = 0;
  std::vector<HeldAtPeak> dropped_since_peak_;  // of those that were resident then
  HostTraffic host_;
  Timeline timeline_;
  Interner shapes_;
  Subscription subscription_;
};

}  // namespace remat::internal
