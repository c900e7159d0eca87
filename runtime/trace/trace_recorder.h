#pragma once

#include <absl/container/btree_map.h>

#include <remat/runtime/engine/engine.h>
#include <remat/runtime/trace/trace.h>

#include <functional>
#include <string>

namespace remat::internal {

// For as long as it exists, it writes down what an engine is asked to do, as one step of a trace.
class TraceRecorder final : private CallObserver {
 public:
  // The latest timing for a signature, if there is one.
  using CostOf = std::function<std::optional<double>(uint64_t)>;

  // The ops of a device that keeps no lineage are recorded as if it did.
  TraceRecorder(Engine& engine, bool has_lineage, size_t most_events = 5'000'000);
  TraceRecorder(const TraceRecorder&) = delete;
  TraceRecorder& operator=(const TraceRecorder&) = delete;
  ~TraceRecorder() override;

  bool is_whole() const { return events_.size() <= most_events_; }
  // The step as it was. What it found and released, it now begins by allocating, so that it can be repeated.
  Trace trace(const CostOf& cost_of) const;
  // As a file, which says less: whatever no op made is a constant, and only constants lack lineage.
  std::string text(const std::string& workload, const std::string& device, const CostOf& cost_of) const;

 private:
  struct Tensor {
    enum class Source : uint8_t { kFound, kAllocated, kOp };
    Source source;
    size_t bytes;
    MemoryKind kind;
    Origin origin;
    const Value* live;  // its kind and origin may still change
    bool was_released = false;

    MemoryKind last_kind() const { return live != nullptr ? live->kind : kind; }
    Origin last_origin() const { return live != nullptr ? live->origin : origin; }
  };
  struct Event {
    Step::Event facts;
    const char* name = "";
    Origin origin = current_origin();
    std::vector<uint64_t> inputs{};
    std::vector<uint64_t> outputs{};
  };

  void on_run(const Call& call, std::span<Value* const> outputs) override;
  void on_allocate(const Value& value) override;
  void on_read(std::span<Value* const> values) override;
  void on_fix(const Value& value) override;
  void on_release(const Value& value) override;

  uint64_t note(const Value& value, Tensor::Source source);
  bool op_made(const Value& value) const;
  void require_whole() const;

  Engine& engine_;
  bool has_lineage_;
  size_t most_events_;
  absl::btree_map<uint64_t, Tensor> tensors_;
  std::vector<Event> events_;
};

}  // namespace remat::internal
