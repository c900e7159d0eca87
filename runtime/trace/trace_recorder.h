#pragma once

#include <absl/container/btree_set.h>

#include <remat/runtime/engine/engine.h>

#include <functional>
#include <string>

namespace remat::internal {

// Writes down what an engine is asked to do, as one step of a trace. Whatever it did not see an op make is a constant.
class TraceRecorder final : public CallObserver {
 public:
  static constexpr size_t kMostEvents = 5'000'000;

  // Starts with all that cannot be evicted, since that takes room whether the step reads it or not.
  explicit TraceRecorder(const Arena& arena);

  void on_run(const Call& call, std::span<Value* const> outputs) override;
  void on_read(std::span<Value* const> values) override;
  void on_release(const Value& value) override;

  // `cost_of` gives the latest timing for a signature, if there is one.
  std::string text(const std::string& workload, const std::string& device,
                   const std::function<std::optional<double>(uint64_t)>& cost_of) const;

 private:
  struct Tensor {
    uint64_t id;
    size_t bytes;
    friend auto operator<=>(const Tensor&, const Tensor&) = default;  // NOLINT(modernize-use-nullptr)
  };
  // A release has no name, and one input.
  struct Event {
    const char* name = nullptr;
    std::vector<uint64_t> inputs{};
    std::vector<Tensor> outputs{};
    size_t workspace_bytes = 0;
    uint64_t signature = 0;
    double cost_ns = 0;
  };

  void add(Event event);
  void add_inputs(Event& event, std::span<Value* const> values);

  absl::btree_set<Tensor> constants_;
  absl::btree_set<uint64_t> live_;  // made by a recorded op
  std::vector<Event> events_;
  uint64_t highest_id_ = 0;
};

}  // namespace remat::internal
