// Flags that several programs read alike.
#pragma once

#include "common.h"

namespace examples {

// bf16, fp32 or tf32. If `name` is empty, the default for the device.
std::string precision_of(const std::string& name, remat::Device device, const char* default_on_cpu = "fp32");

// More than any machine holds, and few enough that no product of sizes overflows.
inline constexpr int64_t kMostSamples = 1'000'000'000;

}  // namespace examples
