#pragma once

#include <absl/container/flat_hash_map.h>

#include <remat/runtime/account/stats.h>
#include <remat/runtime/engine/engine.h>

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <memory>
#include <optional>
#include <vector>

namespace remat::internal {

// What is known of one op on one set of shapes.
class OpRecord {
 public:
  OpRecord(const char* name, uint64_t signature, double modelled_ns)
      : name_(name), signature_(signature), modelled_ns_(modelled_ns), cost_ns_(modelled_ns) {}

  uint64_t signature() const { return signature_; }
  double modelled_ns() const { return modelled_ns_; }
  // The model's figure until a run has been timed, then the median of the latest timings.
  double cost_ns() const { return cost_ns_; }
  bool is_timed() const { return timing_count_ > 0; }

  // Counts a run, and says whether to time it: the first few of each epoch are.
  bool count_run(bool first_run, uint64_t epoch);
  void count_untimed_run() { ++counts_.runs; }
  void count_eviction(size_t bytes);
  void add_timing(double ns);

  void add_to(std::map<std::string, OpStats>& totals) const;
  void reset_counts() { counts_ = {}; }

 private:
  static constexpr size_t kTimings = 5;
  static constexpr uint64_t kRetimings = 3;

  struct Counts {
    uint64_t runs = 0;
    uint64_t recomputations = 0;
    uint64_t evictions = 0;
    uint64_t evicted_bytes = 0;
  };

  const char* name_;
  uint64_t signature_;
  double modelled_ns_;
  double cost_ns_;
  Counts counts_;
  uint64_t timers_left_ = kTimings;
  uint64_t epoch_ = 0;
  std::array<double, kTimings> timings_{};
  size_t timing_count_ = 0;
};

// A device's op records. It stays bounded when shapes keep changing.
class OpLedger final : private Observer {
 public:
  static constexpr size_t kLargest = 8192;
  static constexpr uint64_t kRunsPerEpoch = 1 << 17;

  explicit OpLedger(Engine& engine) : subscription_(engine.observers(), *this) {}

  // Null for a new signature.
  std::shared_ptr<OpRecord> find(uint64_t signature) const;
  std::shared_ptr<OpRecord> add(const char* name, uint64_t signature, double modelled_ns);
  // Counts a run, and says whether to time it. A timer costs as much as a launch and breaks up a CUDA graph, so all
  // ops are timed again together, and seldom.
  bool count_run(OpRecord& record, bool first_run) { return record.count_run(first_run, epoch_of(runs_++)); }
  // Takes in the timers of a back end that have finished.
  template <class Timers>
  void collect_timings(Timers& timers) {
    while (const auto timing = timers.finished_timer()) {
      if (const std::shared_ptr<OpRecord> record = find(timing->tag)) record->add_timing(timing->ns);
    }
  }
  // Waits for them all. Returns a function from a signature to its cost, if it has one.
  template <class Timers>
  auto settled_costs(Timers& timers) {
    timers.wait();
    collect_timings(timers);
    return [this](uint64_t signature) {
      const std::shared_ptr<OpRecord> record = find(signature);
      return record ? std::optional(record->cost_ns()) : std::nullopt;
    };
  }

  std::vector<OpStats> totals() const;
  void reset_counts();
  size_t size() const { return records_.size(); }

 private:
  // The first epochs are shorter, since a GPU lowers its clock once it has been busy for a while.
  static uint64_t epoch_of(uint64_t run) {
    return run / kRunsPerEpoch + std::bit_width(std::min(run, kRunsPerEpoch - 1) / (kRunsPerEpoch / 8));
  }

  // A recipe keeps its record from being retired.
  void on_evict(const Value& value) override { records_.at(value.producer->signature)->count_eviction(value.bytes); }

  absl::flat_hash_map<uint64_t, std::shared_ptr<OpRecord>> records_;
  std::map<std::string, OpStats> retired_;
  size_t retire_at_ = kLargest;
  uint64_t runs_ = 0;
  Subscription subscription_;
};

}  // namespace remat::internal
