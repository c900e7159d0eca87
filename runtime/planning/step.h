#pragma once

#include <remat/allocator/modelled_link.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace remat::internal {

// What a program asked of the engine over some stretch. Values are numbered from 0 in the order that they were made.
struct Step {
  static constexpr uint32_t kNever = UINT32_MAX;

  // Runs, allocations and reads are stages: the points at which a plan acts.
  enum class Kind : uint8_t { kRun, kAllocate, kRead, kEndLineage, kRelease };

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

    bool is_stage() const { return kind <= Kind::kRead; }
  };

  struct ValueFacts {
    size_t bytes = 0;
    // How many stages had begun by then.
    uint32_t lost_lineage_at = kNever;
    uint32_t released_at = kNever;
    uint32_t destroyed_at = kNever;
  };

  struct Host {
    size_t bytes = 0;
    LinkSpeed link{};
    bool streams = false;  // values from before the step wait there, as weights that do not fit
  };

  // The values from before the step that have no lineage, if the host streams them.
  struct Streamed {
    size_t bytes = 0;
    size_t visited_bytes = 0;  // counting twice those that the step comes back to, as backward does to a weight
  };

  std::span<const uint32_t> inputs_of(const Event& event) const {
    return std::span(inputs).subspan(event.first_input, event.input_count);
  }

  // Begins an event; add_input() and add_output() then extend it.
  Event& add_event(Kind kind) {
    return events.emplace_back(Event{.kind = kind,
                                     .first_input = static_cast<uint32_t>(inputs.size()),
                                     .first_output = static_cast<uint32_t>(values.size())});
  }
  void add_input(uint32_t value) {
    inputs.push_back(value);
    ++events.back().input_count;
  }
  uint32_t add_output(size_t bytes) {
    values.push_back({.bytes = bytes});
    return events.back().first_output + events.back().output_count++;
  }

  std::vector<Event> events;
  std::vector<uint32_t> inputs;
  std::vector<ValueFacts> values;
  Host host{};
  Streamed streamed{};
};

}  // namespace remat::internal
