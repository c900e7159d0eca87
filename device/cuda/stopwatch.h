#pragma once

#include <absl/functional/function_ref.h>

#include <cuda_runtime_api.h>

namespace remat::internal {

// Keeps the stream busy while the host launches about this many calls. Without such a head start, a timer around a
// short kernel measures the host.
void stall_for_launches(cudaStream_t stream, int launches);

// The GPU's mean time for `runs` calls of `launch`, without the host's. It waits for the stream.
double time_launches_ns(cudaStream_t stream, int runs, absl::FunctionRef<void()> launch);

}  // namespace remat::internal
