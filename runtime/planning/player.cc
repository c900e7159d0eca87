#include <remat/runtime/planning/player.h>

#include <ranges>
#include <utility>

namespace remat::internal {
namespace {

struct NoKernel final : Task {
  void run(const Placement& /*placement*/) override {}
};

}  // namespace

Player::Player(Engine& engine, const Step& step, MakeTask make_task)
    : engine_(engine), step_(step), make_task_(std::move(make_task)), values_(step.values.size()) {
  // Unless they can leave, the engine's capacity is what they leave of the arena.
  if (step.pressure != Step::Pressure::kStreams || !engine.host().has_budget()) return;
  for (const size_t bytes : step.weight_bytes) weights_.push_back(engine.allocate(bytes, ""));
}

void Player::release_all() {
  for (Value*& value : std::views::reverse(values_)) {
    if (value != nullptr) engine_.release(std::exchange(value, nullptr));
  }
}

void Player::play(size_t event_index, const char* name) {
  const Step::Event& event = step_.events[event_index];
  inputs_.clear();
  for (const uint32_t input : step_.inputs_of(event)) inputs_.push_back(values_[input]);
  switch (event.kind) {
    case Step::Kind::kAllocate:
      values_[event.first_output] = engine_.allocate(step_.values[event.first_output].bytes, name);
      return;
    case Step::Kind::kRead:
      return engine_.materialize(inputs_);
    case Step::Kind::kEndLineage:
      return engine_.end_lineage(inputs_[0]);
    case Step::Kind::kRelease:
      return engine_.release(std::exchange(values_[step_.inputs_of(event)[0]], nullptr));
    case Step::Kind::kRun:
    case Step::Kind::kWrite:
      break;
  }
  state_.clear();
  for (const Step::WeightUse use : step_.weight_uses_of(event)) {
    if (!weights_.empty()) (use.is_written ? state_ : inputs_).push_back(weights_[use.weight]);
  }
  output_bytes_.clear();
  for (uint32_t i = 0; i < event.output_count; ++i) output_bytes_.push_back(step_.values[event.first_output + i].bytes);
  const Values outputs = engine_.execute({.task = make_task_ ? make_task_(event_index) : std::make_unique<NoKernel>(),
                                          .name = name,
                                          .inputs = inputs_,
                                          .output_bytes = output_bytes_,
                                          .state = state_,
                                          .workspace_bytes = event.workspace_bytes,
                                          .cost_ns = event.cost_ns,
                                          .signature = event.signature,
                                          .overwritten_input = event.overwritten_input,
                                          .replayable = event.replayable,
                                          .only_writes = event.kind == Step::Kind::kWrite});
  std::copy(outputs.begin(), outputs.end(), values_.begin() + event.first_output);
  for (Value* written : std::span(inputs_).last(event.written_count)) engine_.prepare_write(written);
}

}  // namespace remat::internal
