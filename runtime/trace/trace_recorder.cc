#include <remat/runtime/trace/trace_recorder.h>

#include <remat/device/check.h>

#include <nlohmann/json.hpp>

#include <cmath>

namespace remat::internal {

TraceRecorder::TraceRecorder(const Arena& arena) {
  for (const Block* block = arena.lowest(); block != nullptr; block = block->above) {
    const auto* value = static_cast<const Value*>(block->owner);
    if (value != nullptr && value->fixed) constants_.insert({value->id, value->bytes});
  }
}

void TraceRecorder::add(Event event) {
  if (events_.size() <= kMostEvents) events_.push_back(std::move(event));
}

void TraceRecorder::add_inputs(Event& event, std::span<Value* const> values) {
  for (const Value* value : values) {
    if (!live_.contains(value->id) && events_.size() <= kMostEvents) constants_.insert({value->id, value->bytes});
    event.inputs.push_back(value->id);
  }
}

void TraceRecorder::on_run(const Call& call, std::span<Value* const> outputs) {
  Event event{.name = call.label,
              .workspace_bytes = call.workspace_bytes,
              .signature = call.signature,
              .cost_ns = call.cost_ns};
  add_inputs(event, call.inputs);
  add_inputs(event, call.state);
  for (const Value* output : outputs) {
    event.outputs.push_back({output->id, output->bytes});
    live_.insert(output->id);
    highest_id_ = output->id;
  }
  add(std::move(event));
}

// The format has one `require`, at the step's end, so a read on the way is an op that takes no time.
void TraceRecorder::on_read(std::span<Value* const> values) {
  Event event{.name = "read"};
  for (const Value* value : values) {
    if (live_.contains(value->id)) event.inputs.push_back(value->id);
  }
  if (!event.inputs.empty()) add(std::move(event));
}

void TraceRecorder::on_release(const Value& value) {
  if (live_.erase(value.id) > 0) add({.inputs = {value.id}});
}

std::string TraceRecorder::text(const std::string& workload, const std::string& device,
                                const std::function<std::optional<double>(uint64_t)>& cost_of) const {
  using Json = nlohmann::ordered_json;
  require(events_.size() <= kMostEvents, "the trace passed its limit of ", kMostEvents, " events; record one step");
  std::string text;
  const auto line = [&](const Json& json) { text += json.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n"; };
  line({{"event", "header"}, {"format", "remat-trace"}, {"version", 1}, {"workload", workload}, {"device", device}});
  for (const Tensor& constant : constants_)
    line({{"event", "constant"}, {"id", constant.id}, {"bytes", constant.bytes}});
  uint64_t last_id = std::max(highest_id_, constants_.empty() ? 0 : constants_.rbegin()->id);
  for (const Event& event : events_) {
    if (event.name == nullptr) {
      line({{"event", "release"}, {"id", event.inputs[0]}});
      continue;
    }
    Json outputs = Json::array();
    for (const Tensor& output : event.outputs) outputs.push_back({{"id", output.id}, {"bytes", output.bytes}});
    // A workspace is an output that nothing reads.
    if (event.workspace_bytes > 0) outputs.push_back({{"id", ++last_id}, {"bytes", event.workspace_bytes}});
    line({{"event", "op"},
          {"name", event.name},
          {"inputs", event.inputs},
          {"outputs", outputs},
          {"ns", std::llround(cost_of(event.signature).value_or(event.cost_ns))}});
    if (event.workspace_bytes > 0) line({{"event", "release"}, {"id", last_id}});
  }
  line({{"event", "require"}, {"ids", std::vector<uint64_t>(live_.begin(), live_.end())}});
  line({{"event", "step"}});
  return text;
}

}  // namespace remat::internal
