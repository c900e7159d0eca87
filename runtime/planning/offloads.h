// Chooses the values that wait on the host while a step does not need them.
//
// An *offload* cuts a value's bar as a recomputation does (annealer.h), but it takes the link's time and not the
// device's:
//
//     stage   0 1 2 3 4 5 6 7 8 9
//     bar     =======       =====        made by op 0, read by ops 1 and 9
//     link      >>>>>       <<<          sent as soon as it is made, and fetched as late as it can be
//
// An offload is free as long as no kernel waits for it, and each direction carries one copy at a time. So every offload
// delays the sends after it and brings forward the fetches before it, which shortens the other offloads. The longest
// waits gain the most from the link's time and are tried first. One is kept if it lowers the memory that is above the
// limit.
#pragma once

#include <remat/runtime/planning/layout.h>

#include <stop_token>

namespace remat::internal {

// The most that could be away at the step's peak.
int64_t most_bytes_away(const Dataflow& flow, const Step::Host& host);

// Offloads that bring the layout, whose flow has none, closer to `limit`. They are in the order of their fetches.
std::vector<Offload> choose_offloads(const Dataflow& flow, const Layout& layout, int64_t limit, const Step::Host& host,
                                     const std::stop_token& stop);

}  // namespace remat::internal
