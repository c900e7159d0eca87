#pragma once

#include <remat/nn/modules/module.h>

#include <functional>
#include <set>

namespace remat::internal {

// A weight's new values: a tensor, or else something to read in pieces.
struct WeightSource {
  Dims read_sizes;
  Tensor tensor{};
  // A stretch of the elements in row-major order, as a vector on the CPU.
  std::function<Tensor(int64_t first, int64_t count)> read{};

  const Dims& sizes() const { return read == nullptr ? tensor.sizes() : read_sizes; }
};
using WeightSources = OrderedDict<WeightSource>;

// Module::load_state_dict. The names in `left_out` keep their values, and do not count as missing.
LoadReport load_state(const nn::Module& module, const WeightSources& sources, const LoadOptions& options,
                      const std::set<std::string>& left_out = {});

}  // namespace remat::internal
