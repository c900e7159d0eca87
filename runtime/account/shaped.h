#pragma once

#include <string>

namespace remat::internal {

// What holds a value, for a driver that knows shapes.
class Shaped {
 public:
  virtual ~Shaped() = default;
  // As in "float32[1, 100]".
  virtual std::string shape() const = 0;
};

}  // namespace remat::internal
