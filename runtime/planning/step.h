#pragma once

#include <remat/allocator/modelled_link.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace remat::internal {

// What a program asked of the engine over some stretch. Values are numbered from 0 in the order that they were made.
// Its *weights* are all the older values without lineage that it uses, which have numbers of their own.
struct Step {
  static constexpr uint32_t kNever = UINT32_MAX;

  // Runs, allocations and reads are stages: the points at which a plan acts. A write changes weights and nothing else.
  enum class Kind : uint8_t { kRun, kAllocate, kRead, kEndLineage, kRelease, kWrite };

  struct Event {
    Kind kind = Kind::kRun;
    bool replayable = false;
    int overwritten_input = -1;
    uint32_t first_input = 0;
    uint32_t input_count = 0;
    uint32_t first_output = 0;
    uint32_t output_count = 0;
    size_t workspace_bytes = 0;
    double cost_ns = 0;
    uint64_t signature = 0;
    uint32_t written_count = 0;  // the last inputs, which it writes in place
    uint32_t first_weight_use = 0;
    uint32_t weight_use_count = 0;

    bool is_stage() const { return kind <= Kind::kRead; }
  };

  struct ValueFacts {
    size_t bytes = 0;
    // How many stages had begun by then.
    uint32_t lost_lineage_at = kNever;
    uint32_t released_at = kNever;
    uint32_t destroyed_at = kNever;
  };

  struct WeightUse {
    uint32_t weight;
    bool is_written;
  };

  // What the step had to do when it was recorded, and so what its plan may do.
  enum class Pressure : uint8_t {
    kFits,     // it only moved blocks
    kEvicts,   // its own values
    kStreams,  // its weights too
  };

  struct Host {
    size_t bytes = 0;
    LinkSpeed link{};
  };

  std::span<const WeightUse> weight_uses_of(const Event& event) const {
    return std::span(weight_uses).subspan(event.first_weight_use, event.weight_use_count);
  }
  std::span<const uint32_t> inputs_of(const Event& event) const {
    return std::span(inputs).subspan(event.first_input, event.input_count);
  }

  // Begins an event; the three below then extend it.
  Event& add_event(Kind kind) {
    Event& event = events.emplace_back();
    event.kind = kind;
    event.first_input = static_cast<uint32_t>(inputs.size());
    event.first_output = static_cast<uint32_t>(values.size());
    event.first_weight_use = static_cast<uint32_t>(weight_uses.size());
    return event;
  }
  void add_input(uint32_t value) {
    inputs.push_back(value);
    ++events.back().input_count;
  }
  void add_weight_use(WeightUse use) {
    weight_uses.push_back(use);
    ++events.back().weight_use_count;
  }
  uint32_t add_output(size_t bytes) {
    values.emplace_back().bytes = bytes;
    return events.back().first_output + events.back().output_count++;
  }

  std::vector<Event> events;
  std::vector<uint32_t> inputs;
  std::vector<ValueFacts> values;
  std::vector<WeightUse> weight_uses;  // these two are kept only with a host budget
  std::vector<size_t> weight_bytes;
  size_t capacity = 0;  // of the arena
  Host host{};
  Pressure pressure = Pressure::kEvicts;
};

}  // namespace remat::internal
