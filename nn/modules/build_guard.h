#pragma once

#include <remat/runtime/tensor/tensor.h>

#include <optional>

namespace remat {
namespace nn {

struct BuildOptions {
  std::optional<Device> device{};  // of parameters and buffers
  std::optional<DType> dtype{};    // of floating parameters
  bool initialize = true;          // if false, the built-in layers start with zeros in place of random weights
};

// While one is alive on a thread, each tensor is converted as a module registers it. So a model never exists whole on
// the host, or in float32. An inner guard replaces all the options of an outer one.
class BuildGuard {
 public:
  explicit BuildGuard(const BuildOptions& options);
  BuildGuard(const BuildGuard&) = delete;
  BuildGuard& operator=(const BuildGuard&) = delete;
  ~BuildGuard();

 private:
  BuildOptions previous_;
};

}  // namespace nn

namespace internal {
const nn::BuildOptions& build_options();
}  // namespace internal

}  // namespace remat
