// The flag --budget.
#pragma once

#include <remat/base/error.h>

#include <functional>
#include <string>

namespace remat::cli {

// A budget is too small, by a forecast or a replay. A device itself throws remat::OutOfMemory.
struct DoesNotFit : Error {
  using Error::Error;
};

// What remat::parse_budget() reads, with any spaces around it. A bare number that is too small for any tensor is
// refused. Without `peak_bytes`, so is a share.
size_t budget_of(const std::string& text, const std::function<size_t()>& peak_bytes = nullptr);
// The value of --host-budget; 0 if it is empty.
size_t host_budget_of(const std::string& text);
// "; did you mean 8GiB?" for a bare number so small that it may have lost its unit, and otherwise empty.
std::string unit_question(const std::string& text);

}  // namespace remat::cli
