// Budgets and statistics. All of these may be called from any thread.
#pragma once

#include <remat/device/device.h>
#include <remat/runtime/stats.h>
#include <remat/runtime/tensor.h>

namespace remat {

// Caps the device's tensors and workspaces. With tensors alive it evicts and moves to fit, or throws and changes
// nothing. It restarts the peak. A device without "+remat" keeps to the cap too, but has nothing to evict.
void set_budget(Device device, size_t bytes);
// Back to the default: what the card has free, less a margin, or the machine's memory.
void clear_budget(Device device);

// One op or read that needs more recomputations than this throws OutOfMemory. 0 restores the default: 64 for each op
// in the lineage, and at least 10,000.
void set_recompute_limit(Device device, uint64_t recomputations);

// Hands the arena's free pages back to the driver or the system. They are taken again as needed.
void empty_cache(Device device);
// Waits for the device, and throws any error that its kernels found.
void synchronize(Device device);

// Recomputes nothing and does not wait for the device.
Stats stats(Device device);
void reset_stats(Device device);

// For tests and debugging. evict() returns false, and does nothing, if the tensor has no lineage.
bool evict(const Tensor& tensor);
bool is_resident(const Tensor& tensor);

}  // namespace remat
