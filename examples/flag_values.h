// Flags that several programs read alike.
#pragma once

#include "common.h"

namespace examples {

// bf16, fp16, fp32 or tf32. If `name` is empty, the default for the device.
std::string precision_of(const std::string& name, remat::Device device, const char* default_on_cpu = "fp32");
// In which products are computed at that precision.
remat::DType dtype_of(const std::string& precision);
remat::AutocastGuard autocast_to(const std::string& precision);

// More than any machine holds, and few enough that no product of sizes overflows.
inline constexpr int64_t kMostSamples = 1'000'000'000;

}  // namespace examples
