#pragma once

#include <remat/nn/optim/optimizer.h>

namespace remat::internal {

// Divides an optimizer's parameters among processes. Each keeps the state of its own, and updates only those.
class Sharding {
 public:
  virtual ~Sharding() = default;

  virtual bool is_own(const optim::Optimizer& optimizer, size_t parameter) = 0;
  // Follows each step, to bring every process the others' updates.
  virtual void share_updates(const optim::Optimizer& optimizer) = 0;

  // Drops the state that others are to keep.
  static void attach(optim::Optimizer& optimizer, std::shared_ptr<Sharding> sharding);
  // Null for none.
  static Sharding* of(const optim::Optimizer& optimizer) { return optimizer.sharding_.get(); }
  // Whether this process keeps the state of that parameter, or that entry of a state_dict().
  static bool keeps(const optim::Optimizer& optimizer, size_t parameter);
  static bool keeps(const optim::Optimizer& optimizer, const std::string& key);
};

// The position of the parameter that an entry of an optimizer's state_dict() is about, if any.
std::optional<size_t> parameter_of_key(const std::string& key);

}  // namespace remat::internal
