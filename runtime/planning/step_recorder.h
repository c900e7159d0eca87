// Cuts the engine's stream of work into steps, with no word from the user, and records the current one.
//
// A step begins with an op whose output has lineage. It ends when next to nothing that it made is still live with
// lineage, or when something older that it read is overwritten: in training, at the end of backward or at the update.
#pragma once

#include <remat/runtime/engine/lineage.h>
#include <remat/runtime/planning/step.h>

namespace remat::internal {

// What tells steps apart, up to one stage. Steps with one structure run the same ops on the same values, perhaps in
// other sizes, as when each batch has another length.
struct Fingerprint {
  uint64_t structure = 0;
  uint64_t exact = 0;  // with the sizes
  uint64_t load = 0;   // the bytes that the stages have read, which grow with the sizes
};

class StepRecorder {
 public:
  // Reading a value this small, such as the loss, is no part of a step: programs do it only now and then.
  static constexpr size_t kTinyBytes = 1024;
  static constexpr uint32_t kMostStages = 1 << 16;

  explicit StepRecorder(Slots<Value>& values) : marks_(values) {}

  bool is_open() const { return open_; }
  void open(size_t capacity, const Step::Host& host);
  void close() { open_ = false; }

  // Each begins a stage.
  void add_run(const Call& call);
  void add_allocation(size_t bytes);
  // False, adding nothing, if the read is no part of the step.
  bool add_read(std::span<Value* const> values);
  // For a call that is no stage, since it only writes.
  void add_write(const Call& call);
  void raise_pressure(Step::Pressure pressure) { step_.pressure = std::max(step_.pressure, pressure); }
  // The values that the current stage made, and its call if it has one.
  void adopt(std::span<Value* const> outputs, const Call* call = nullptr);

  void on_end_lineage(const Value& value);
  void on_release(const Value& value);
  void on_destroy(const Value& value);
  bool has_run_down() const { return live_bytes_ <= most_live_bytes_ / 256; }
  bool is_ended_by(const Call& call) const;

  const Step& step() const { return step_; }
  // Null once the value has ceased to exist.
  std::span<Value* const> values() const { return values_; }
  bool made(const Value& value) const {
    return open_ && marks_[value].step == serial_ && index_of(value) != Step::kNever;
  }
  // For each stage, of it and of all before it.
  const std::vector<Fingerprint>& prints() const { return prints_; }

 private:
  struct Mark {
    uint64_t step = 0;       // the last one that made or read the value
    uint32_t index = 0;      // among that step's values; kNever if it outlives steps, as a weight does
    uint64_t weight_in = 0;  // the last step that had it among its weights
    uint32_t weight = 0;
  };

  uint32_t index_of(const Value& value) const { return marks_[value].index; }
  void add_weight_uses(const Call& call);
  void finish_stage(const char* name, size_t load);

  PerValue<Mark> marks_;
  bool open_ = false;
  uint64_t serial_ = 0;
  Step step_;
  std::vector<Value*> values_;
  std::vector<Fingerprint> prints_;
  size_t stage_event_ = 0;
  size_t live_bytes_ = 0;  // with lineage
  size_t most_live_bytes_ = 0;
};

}  // namespace remat::internal
