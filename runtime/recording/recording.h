// Traces and profiles of a running program. All of these may be called from any thread.
#pragma once

#include <remat/device/device.h>
#include <remat/runtime/inspect/profile.h>

namespace remat {

// The ops between these two calls become one step of a trace file, for remat-replay.
void start_trace(Device device);
void stop_trace(Device device, const std::string& path, const std::string& workload = "");

// The profile covers the ops of all threads between these two calls. Starting again discards the one in progress.
void start_profile(Device device);
Profile stop_profile(Device device);

// Marks each op and recomputation as an NVTX range, for Nsight. Ops are then launched one by one, never as a CUDA
// graph. The environment variable REMAT_NVTX=1 does the same. A build without CUDA has no NVTX, and throws.
void set_nvtx(bool enabled);

}  // namespace remat
