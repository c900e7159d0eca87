#include <remat/runtime/planning/step_recorder.h>

#include <remat/base/hash.h>

#include <algorithm>

namespace remat::internal {

void StepRecorder::open() {
  open_ = true;
  ++serial_;
  step_.events.clear();
  step_.inputs.clear();
  step_.values.clear();
  values_.clear();
  hashes_.clear();
  live_bytes_ = most_live_bytes_ = 0;
}

void StepRecorder::add_run(const Call& call) {
  Step::Event& event = step_.add_event(Step::Kind::kRun);
  event.replayable = call.replayable;
  event.workspace_bytes = call.workspace_bytes;
  event.cost_ns = call.cost_ns;
  event.signature = call.signature;
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    if (!made(*call.inputs[i])) {
      if (call.output_bytes.empty()) continue;
      marks_[*call.inputs[i]] = {serial_, Step::kNever};
      continue;
    }
    if (static_cast<int>(i) == call.overwritten_input) event.overwritten_input = static_cast<int>(event.input_count);
    step_.add_input(index_of(*call.inputs[i]));
  }
  for (const size_t bytes : call.output_bytes) step_.add_output(block_bytes(bytes));
  finish_stage();
}

void StepRecorder::add_allocation(size_t bytes) {
  step_.add_event(Step::Kind::kAllocate);
  step_.add_output(block_bytes(bytes));
  finish_stage();
}

bool StepRecorder::add_read(std::span<Value* const> values) {
  const auto counts = [&](const Value* value) {
    return made(*value) && value->has_lineage && value->bytes > kTinyBytes;
  };
  if (std::none_of(values.begin(), values.end(), counts)) return false;
  step_.add_event(Step::Kind::kRead);
  for (const Value* value : values) {
    if (counts(value)) step_.add_input(index_of(*value));
  }
  finish_stage();
  return true;
}

void StepRecorder::finish_stage() {
  const Step::Event& event = step_.events.back();
  uint64_t hash = mix(mix(hashes_.empty() ? 0 : hashes_.back(), event.kind), event.signature + event.workspace_bytes);
  for (const uint32_t input : step_.inputs_of(event)) hash = mix(hash, input);
  for (size_t i = event.first_output; i < step_.values.size(); ++i) hash = mix(hash, ~step_.values[i].bytes);
  hashes_.push_back(hash);
}

void StepRecorder::adopt(std::span<Value* const> outputs) {
  for (Value* output : outputs) {
    marks_[*output] = {serial_, static_cast<uint32_t>(values_.size())};
    values_.push_back(output);
    step_.values[index_of(*output)].loses_lineage = !output->has_lineage;
    if (output->has_lineage) live_bytes_ += output->bytes;
  }
  most_live_bytes_ = std::max(most_live_bytes_, live_bytes_);
}

void StepRecorder::on_end_lineage(const Value& value) {
  step_.add_event(Step::Kind::kEndLineage);
  step_.add_input(index_of(value));
  step_.values[index_of(value)].loses_lineage = true;
  live_bytes_ -= value.bytes;
}

void StepRecorder::on_release(const Value& value) {
  step_.add_event(Step::Kind::kRelease);
  step_.add_input(index_of(value));
  step_.values[index_of(value)].released_at = static_cast<uint32_t>(hashes_.size());
  if (value.has_lineage) live_bytes_ -= value.bytes;
}

void StepRecorder::on_destroy(const Value& value) {
  values_[index_of(value)] = nullptr;
  step_.values[index_of(value)].destroyed_at = static_cast<uint32_t>(hashes_.size());
}

bool StepRecorder::is_ended_by(const Call& call) const {
  return call.output_bytes.empty() && std::any_of(call.state.begin(), call.state.end(), [&](const Value* value) {
           return marks_[*value].step == serial_ && !made(*value);
         });
}

}  // namespace remat::internal
