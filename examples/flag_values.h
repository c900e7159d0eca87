// Flags that several programs read alike.
#pragma once

#include <remat/device/device.h>
#include <remat/device/error.h>

#include <functional>
#include <string>

namespace examples {

// A budget is too small, by a forecast or a replay. A device itself throws remat::OutOfMemory.
struct DoesNotFit : remat::Error {
  using Error::Error;
};

// What remat::parse_budget() reads, with any spaces around it. A bare number that is too small for any tensor is
// refused. Without `peak_bytes`, so is a share.
size_t budget_of(const std::string& text, const std::function<size_t()>& peak_bytes = nullptr);
// "; did you mean 8GiB?" for a bare number so small that it may have lost its unit, and otherwise empty.
std::string unit_question(const std::string& text);

// bf16, fp32 or tf32. If `name` is empty, the default for the device.
std::string precision_of(const std::string& name, remat::Device device, const char* default_on_cpu = "fp32");

// More than any machine holds, and few enough that no product of sizes overflows.
inline constexpr int64_t kMostSamples = 1'000'000'000;

}  // namespace examples
