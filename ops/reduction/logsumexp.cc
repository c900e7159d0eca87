#include <remat/ops/common.h>

#include <cmath>

namespace remat {

Tensor Tensor::logsumexp(const Dims& dims, bool keepdim) const {
  const Tensor input = to(kFloat32);
  // Any shift gives the same result and gradient; the largest element keeps exp() finite.
  Tensor shift = input.detach();
  if (numel() > 0 && dims.empty()) shift = shift.max();
  for (const int64_t dim : dims) {
    internal::wrap_dim("logsumexp", dim, sizes());
    if (numel() > 0) shift = std::get<0>(shift.max(dim, true));
  }
  shift = numel() > 0 ? shift.masked_fill(shift.abs() == INFINITY, 0) : zeros({}, {.device = device()});
  const Tensor logs = (input - shift).exp().sum(dims, keepdim).log();
  const Tensor result = logs + (shift.dim() == 0 ? shift : shift.reshape(logs.sizes()));
  return is_floating_point() && !is_autocast_enabled() ? result.to(dtype()) : result;
}

}  // namespace remat
