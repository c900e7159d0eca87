#include <remat/nn/modules/build_guard.h>

#include <remat/base/check.h>

namespace remat {
namespace {

thread_local nn::BuildOptions current_build_options;

}  // namespace

const nn::BuildOptions& internal::build_options() { return current_build_options; }

nn::BuildGuard::BuildGuard(const BuildOptions& options) : previous_(current_build_options) {
  const DType dtype = options.dtype.value_or(kFloat32);
  internal::require(is_floating_point(dtype), "BuildGuard: parameters can only have a floating dtype, got ", dtype);
  current_build_options = options;
}

nn::BuildGuard::~BuildGuard() { current_build_options = previous_; }

}  // namespace remat
