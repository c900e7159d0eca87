// What an OutOfMemory error says of the memory that cannot be evicted.
#pragma once

#include <remat/runtime/engine/candidates.h>

#include <map>
#include <string>

namespace remat::internal {

class Holders {
 public:
  Holders(const Arena& arena, const Candidates& candidates);

  size_t bytes() const { return bytes_; }
  // The total, the largest holders by reason and by module, and what would shrink them. It has no last full stop.
  std::string account() const;

 private:
  struct Held {
    size_t bytes = 0;
    size_t tensors = 0;
  };

  size_t bytes_ = 0;
  size_t model_bytes_ = 0;  // weights, gradients and optimizer state
  std::map<std::string, Held> by_reason_;
  std::map<ModuleId, Held> by_module_;
};

// "1.50 KiB (1536 bytes)".
std::string exact_bytes(size_t bytes);
// "conv2d in layer1.0.conv1 (forward)".
std::string describe(const Value& value);

}  // namespace remat::internal
