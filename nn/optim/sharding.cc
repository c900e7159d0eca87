#include <remat/nn/optim/sharding.h>

#include <absl/strings/numbers.h>

namespace remat::internal {

void Sharding::attach(optim::Optimizer& optimizer, std::shared_ptr<Sharding> sharding) {
  optimizer.sharding_ = std::move(sharding);
  for (size_t i = 0; i < optimizer.states_.size(); ++i) {
    if (!keeps(optimizer, i)) optimizer.states_[i] = {optimizer.states_[i].group};
  }
}

bool Sharding::keeps(const optim::Optimizer& optimizer, size_t parameter) {
  return of(optimizer) == nullptr || of(optimizer)->is_own(optimizer, parameter);
}

// A key that names no parameter counts as kept, so that a load still finds it unexpected.
bool Sharding::keeps(const optim::Optimizer& optimizer, const std::string& key) {
  const size_t parameter = parameter_of_key(key).value_or(SIZE_MAX);
  return parameter >= optimizer.parameters().size() || keeps(optimizer, parameter);
}

std::optional<size_t> parameter_of_key(const std::string& key) {
  size_t parameter = 0;
  return absl::SimpleAtoi(key.substr(0, key.find('.')), &parameter) ? std::optional(parameter) : std::nullopt;
}

}  // namespace remat::internal
