// Budgets and statistics. All of these may be called from any thread.
#pragma once

#include <remat/allocator/eviction_candidate.h>
#include <remat/device/device.h>
#include <remat/runtime/account/stats.h>
#include <remat/runtime/tensor/tensor.h>

namespace remat {

// Caps the device's tensors and workspaces. With tensors alive it evicts and moves to fit, or throws and changes
// nothing. It restarts the peak. A device without "+remat" keeps to the cap too, but has nothing to evict.
void set_budget(Device device, size_t bytes);
// Back to the default: what the card has free, less a margin, or the machine's memory.
void clear_budget(Device device);

// Lets tensors wait in this much of the host's memory when they do not fit the device's budget: weights, gradients and
// optimizer state too. 0, the default, turns that off. It brings tensors back to fit, or throws and loses nothing.
void set_host_budget(Device device, size_t bytes);

// How the device chooses what to evict:
// - "dtr": the lowest cost / (size x staleness).
// - "auto", the default: as "dtr" until a step repeats; then by a plan, which another thread searches for.
// - "lru" and "size": the stalest, and the largest.
void set_policy(Device device, const std::string& name);
// The function is called with the device locked, so it must not use tensors.
void set_policy(Device device, EvictionScore score);
// Waits for the search for a plan, if one is in progress. Only benchmarks need this.
void wait_for_plan(Device device);

// Whether a GPU runs chains of elementwise ops as one kernel, which it does by default. The bits are the same either
// way. A CPU never does.
void set_fusion(Device device, bool enabled);

// One op or read that needs more recomputations than this throws OutOfMemory. So does a run of ops that together need
// 8 times as many, beyond 32 each. 0 restores the default: 4 for each op in the lineage, and at least 1,000.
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
