#include <remat/runtime/planning/dataflow.h>

#include <remat/runtime/engine/residency.h>
#include <remat/runtime/planning/step_recorder.h>

#include <algorithm>
#include <map>

namespace remat::internal {
namespace {

// A value that loses its lineage sooner, as a gradient does, is not worth dropping meanwhile.
constexpr size_t kFewestStagesToGain = 8;

// The largest size such that all values up to it take a negligible share of the room.
size_t small_limit(const Step& step, size_t room) {
  std::map<size_t, size_t> bytes_by_size;
  for (const Step::ValueFacts& value : step.values) bytes_by_size[value.bytes] += value.bytes;
  size_t limit = StepRecorder::kTinyBytes;
  size_t total = 0;
  for (const auto& [size, bytes] : bytes_by_size) {
    total += bytes;
    if (total <= room / 1024) limit = std::max(limit, size);
  }
  return limit;
}

}  // namespace

Dataflow::Dataflow(const Step& step, size_t room) : pressure(step.pressure), values(step.values.size()) {
  const size_t limit = small_limit(step, room);
  size_t small_workspace = 0;
  for (const Step::Event& event : step.events) {
    if (!event.is_stage()) continue;
    Op op{.inputs = {}, .outputs = {}, .cost_ns = event.cost_ns, .recomputable = event.replayable, .event = &event};
    for (const uint32_t input : step.inputs_of(event)) {
      if (values[input].bytes > 0) op.inputs.push_back(input);
    }
    std::sort(op.inputs.begin(), op.inputs.end());
    op.inputs.erase(std::unique(op.inputs.begin(), op.inputs.end()), op.inputs.end());
    for (uint32_t output = event.first_output; output < event.first_output + event.output_count; ++output) {
      const Step::ValueFacts& facts = step.values[output];
      values[output].producer = static_cast<uint32_t>(ops.size());
      // What it leaves behind without lineage, as gradients, is streamed like the weights.
      const bool is_left = facts.lost_lineage_at != Step::kNever && facts.released_at == Step::kNever;
      if (is_left && pressure == Step::Pressure::kStreams) continue;
      if (facts.bytes <= limit) {
        reserve_bytes += facts.bytes;
        continue;
      }
      values[output].bytes = static_cast<int64_t>(facts.bytes);
      op.outputs.push_back(output);
      if (facts.lost_lineage_at != Step::kNever) op.deadline = std::min(op.deadline, facts.lost_lineage_at - 1);
    }
    op.recomputable = op.recomputable && op.deadline >= ops.size() + kFewestStagesToGain;
    if (event.overwritten_input >= 0 && values[event.first_output].bytes > 0) {
      op.overwritten = step.inputs_of(event)[static_cast<size_t>(event.overwritten_input)];
    }
    const size_t workspace = align_up(event.workspace_bytes);
    if (workspace > limit) op.workspace_bytes = static_cast<int64_t>(workspace);
    if (workspace <= limit) small_workspace = std::max(small_workspace, workspace);
    ops.push_back(std::move(op));
  }
  reserve_bytes += 2 * small_workspace;

  const auto last_stage = static_cast<uint32_t>(ops.size() - 1);
  for (size_t i = 0; i < values.size(); ++i) {
    const Step::ValueFacts& facts = step.values[i];
    values[i].lost_lineage_at = facts.lost_lineage_at;
    if (facts.lost_lineage_at != Step::kNever || facts.released_at == Step::kNever) {
      values[i].needed_at = std::min(facts.destroyed_at - 1, last_stage);
    } else if (pressure == Step::Pressure::kFits) {
      values[i].needed_at = facts.released_at - 1;
    }
  }
  if (pressure == Step::Pressure::kStreams) add_weights(step);
}

void Dataflow::add_weights(const Step& step) {
  for (const size_t bytes : step.weight_bytes) weights.push_back({step.host.link.copy_ns(bytes)});
  reach_bytes = static_cast<int64_t>(transit_bytes_in(step.capacity));
  int64_t streamed = 0;
  for (Op& op : ops) {
    streamed_before.push_back(streamed);
    for (const Step::WeightUse use : step.weight_uses_of(*op.event)) {
      op.weights.push_back(use.weight);
      weights[use.weight].uses.push_back(streamed);
      streamed += static_cast<int64_t>(step.weight_bytes[use.weight]);
    }
  }
}

double Dataflow::cost_ns(Recomputation run) const {
  double ns = ops[run.op].cost_ns;
  for (const uint32_t index : ops[run.op].weights) {
    const Weight& weight = weights[index];
    const auto use = std::ranges::lower_bound(weight.uses, streamed_before[run.stage] - reach_bytes);
    if (use == weight.uses.end() || *use > streamed_before[run.stage] + reach_bytes) ns += weight.fetch_ns;
  }
  return ns;
}

void Dataflow::take_offloads(std::vector<Offload> chosen) {
  offloads = std::move(chosen);
  const auto close = [](Op& op, uint32_t from, uint32_t until) {
    op.closed_from = std::min(op.closed_from, from);
    op.closed_until = std::max(op.closed_until, until);
  };
  std::vector<const Offload*> offload_of(values.size());
  for (const Offload& offload : offloads) {
    offload_of[offload.value] = &offload;
    close(ops[values[offload.value].producer], 0, offload.read_at);
  }
  for (Op& op : ops) {
    for (const uint32_t input : op.inputs) {
      if (const Offload* offload = offload_of[input]) close(op, offload->away_from, offload->read_at);
    }
  }
}

}  // namespace remat::internal
