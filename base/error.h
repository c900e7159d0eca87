#pragma once

#include <cstddef>
#include <stdexcept>
#include <string>

namespace remat {

// Every mistake and failure that the library reports. The message names the cause.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A request did not fit in the budget, even after evicting. Live tensors keep their values.
class OutOfMemory : public Error {
 public:
  OutOfMemory(const std::string& message, size_t requested_bytes, size_t budget_bytes, size_t unevictable_bytes)
      : Error(message),
        requested_bytes_(requested_bytes),
        budget_bytes_(budget_bytes),
        unevictable_bytes_(unevictable_bytes) {}

  size_t requested_bytes() const { return requested_bytes_; }
  size_t budget_bytes() const { return budget_bytes_; }
  size_t unevictable_bytes() const { return unevictable_bytes_; }

 private:
  size_t requested_bytes_;
  size_t budget_bytes_;
  size_t unevictable_bytes_;
};

}  // namespace remat
