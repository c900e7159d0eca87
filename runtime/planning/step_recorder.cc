#include <remat/runtime/planning/step_recorder.h>

#include <remat/base/hash.h>

#include <algorithm>
#include <utility>

namespace remat::internal {
namespace {

// Whether what the call reads may be needed again, to recompute what it makes.
bool keeps_inputs(const Call& call) { return call.allocates ? call.replayable : !call.output_bytes.empty(); }

}  // namespace

void StepRecorder::open(size_t capacity, const Step::Host& host) {
  open_ = true;
  ++serial_;
  step_.events.clear();
  step_.inputs.clear();
  step_.values.clear();
  step_.weight_uses.clear();
  step_.weight_bytes.clear();
  step_.capacity = capacity;
  step_.host = host;
  step_.pressure = Step::Pressure::kFits;
  values_.clear();
  prints_.clear();
  live_bytes_ = most_live_bytes_ = 0;
}

void StepRecorder::add_run(const Call& call) {
  Step::Event& event = step_.add_event(Step::Kind::kRun);
  event.replayable = call.replayable;
  event.workspace_bytes = call.workspace_bytes;
  event.cost_ns = call.cost_ns;
  event.signature = call.signature;
  size_t load = 0;
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    load += call.inputs[i]->bytes;
    if (!made(*call.inputs[i])) {
      if (keeps_inputs(call)) {
        marks_[*call.inputs[i]].step = serial_;
        marks_[*call.inputs[i]].index = Step::kNever;
      }
      continue;
    }
    if (static_cast<int>(i) == call.overwritten_input) event.overwritten_input = static_cast<int>(event.input_count);
    step_.add_input(index_of(*call.inputs[i]));
  }
  add_weight_uses(call);
  if (!call.allocates) {
    for (const size_t bytes : call.output_bytes) step_.add_output(block_bytes(bytes));
  }
  finish_stage(call.name, load);
}

void StepRecorder::add_write(const Call& call) {
  if (step_.host.bytes == 0) return;
  step_.add_event(Step::Kind::kWrite).cost_ns = call.cost_ns;
  add_weight_uses(call);
}

void StepRecorder::add_weight_uses(const Call& call) {
  if (step_.host.bytes == 0) return;
  for (const bool is_written : {false, true}) {
    for (const Value* value : is_written ? call.state : call.inputs) {
      if (value->has_lineage || value->is_external() || made(*value)) continue;
      Mark& mark = marks_[*value];
      if (std::exchange(mark.weight_in, serial_) != serial_) {
        mark.weight = static_cast<uint32_t>(step_.weight_bytes.size());
        step_.weight_bytes.push_back(value->bytes);
      }
      step_.add_weight_use({mark.weight, is_written});
    }
  }
}

void StepRecorder::add_allocation(size_t bytes) {
  step_.add_event(Step::Kind::kAllocate);
  step_.add_output(block_bytes(bytes));
  finish_stage(nullptr, bytes);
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
  finish_stage(nullptr, 0);
  return true;
}

// A plan names values by their numbers, so the count of values is part of the structure.
void StepRecorder::finish_stage(const char* name, size_t load) {
  stage_event_ = step_.events.size() - 1;
  const Step::Event& event = step_.events.back();
  Fingerprint& print = prints_.empty() ? prints_.emplace_back() : prints_.emplace_back(prints_.back());
  print.structure = mix(mix(mix(print.structure, event.kind), reinterpret_cast<uintptr_t>(name)), step_.values.size());
  for (const uint32_t input : step_.inputs_of(event)) print.structure = mix(print.structure, input);
  print.exact = mix(mix(print.exact, print.structure), event.signature);
  for (size_t i = event.first_output; i < step_.values.size(); ++i) {
    print.exact = mix(mix(print.exact, ~step_.values[i].bytes), event.workspace_bytes);
  }
  print.load += load;
}

void StepRecorder::adopt(std::span<Value* const> outputs, const Call* call) {
  if (call != nullptr && call->allocates) {
    Step::Event& event = step_.events[stage_event_];
    event.replayable = call->replayable;
    event.workspace_bytes = call->workspace_bytes;
    event.cost_ns = call->cost_ns;
    event.output_count = static_cast<uint32_t>(outputs.size());
    for (const Value* output : outputs) step_.values.push_back({.bytes = output->bytes});
  }
  for (Value* output : outputs) {
    marks_[*output] = {serial_, static_cast<uint32_t>(values_.size())};
    values_.push_back(output);
    if (output->has_lineage) {
      live_bytes_ += output->bytes;
    } else {
      step_.values[index_of(*output)].lost_lineage_at = static_cast<uint32_t>(prints_.size());
    }
  }
  most_live_bytes_ = std::max(most_live_bytes_, live_bytes_);
}

void StepRecorder::on_end_lineage(const Value& value) {
  step_.add_event(Step::Kind::kEndLineage);
  step_.add_input(index_of(value));
  step_.values[index_of(value)].lost_lineage_at = static_cast<uint32_t>(prints_.size());
  live_bytes_ -= value.bytes;
}

void StepRecorder::on_release(const Value& value) {
  step_.add_event(Step::Kind::kRelease);
  step_.add_input(index_of(value));
  step_.values[index_of(value)].released_at = static_cast<uint32_t>(prints_.size());
  if (value.has_lineage) live_bytes_ -= value.bytes;
}

void StepRecorder::on_destroy(const Value& value) {
  values_[index_of(value)] = nullptr;
  step_.values[index_of(value)].destroyed_at = static_cast<uint32_t>(prints_.size());
}

bool StepRecorder::is_ended_by(const Call& call) const {
  return !keeps_inputs(call) && std::any_of(call.state.begin(), call.state.end(), [&](const Value* value) {
    return marks_[*value].step == serial_ && !made(*value);
  });
}

}  // namespace remat::internal
