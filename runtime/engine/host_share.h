// Shares the pending writes between the device and the host's processor.
//
// A write on the device needs its operands fetched, and later sent back. On the host it needs no copy of those that are
// there already. The device takes the writes that are due first, and the host those that are due last. The split is
// where the link and the host would end at the same time, so a slow host takes few and delays nothing.
//
// The host can take a write only with all those that it must follow, such as the clipping of its gradients.
#pragma once

#include <remat/runtime/engine/residency.h>

namespace remat::internal {

// The soonest due first. Each stands for PendingWrites::up_to itself.
std::vector<PendingWrites::Entry> choose_host_share(Residency& residency);
// Sends what the write lacks there, and hands its task to the host. False if that has no room, or an operand is in use.
bool try_to_run_on_host(Residency& residency, PendingWrite& write);

}  // namespace remat::internal
