// What the kernel and the GPU driver say of this machine and this process.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace remat::internal {

struct ProcessMemory {
  uint64_t resident_bytes;
  uint64_t peak_bytes;
};
ProcessMemory process_memory();

struct Hardware {
  std::string name;
  uint64_t total_bytes;
  uint64_t free_bytes;
  std::optional<uint64_t> process_bytes;  // all that this process holds there
};
Hardware describe_host();
// It makes no CUDA context, unless the driver lacks NVML. `has_context` says whether the process is known to have one.
Hardware describe_gpu(int index, bool has_context);

}  // namespace remat::internal
