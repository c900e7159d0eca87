#pragma once

#include <remat/device/device.h>

#include <optional>
#include <vector>

namespace remat {

struct DeviceInfo {
  Device device;  // without "+remat": both forms share the hardware
  std::string name;
  uint64_t total_bytes = 0;
  uint64_t free_bytes = 0;
  uint64_t reserved_bytes = 0;  // by this process, for tensors and workspaces
  // All else that this process holds: on a GPU, the CUDA context and the libraries' kernels. Nothing if the driver does
  // not say, as in a container that shares its card.
  std::optional<uint64_t> outside_budget_bytes;
};

// The CPU, then each GPU. A GPU's figures are those of nvidia-smi.
std::vector<DeviceInfo> device_info();

// One line.
std::ostream& operator<<(std::ostream& out, const DeviceInfo& info);

}  // namespace remat
