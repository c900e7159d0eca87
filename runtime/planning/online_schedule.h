#pragma once

#include <remat/runtime/planning/dataflow.h>

#include <stop_token>

namespace remat::internal {

// What the engine recomputes when it plays `step` in `room` bytes by score alone, up to any failure. In order, and each
// once: a stage that repeated an op may need more than `room` when it runs as listed.
std::vector<Recomputation> online_schedule(const Step& step, const Dataflow& flow, size_t room,
                                           const std::stop_token& stop);

}  // namespace remat::internal
