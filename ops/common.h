// What most ops' functions need.
#pragma once

#include <remat/device/check.h>
#include <remat/ops/functions.h>
#include <remat/runtime/autograd/graph.h>
#include <remat/runtime/executor.h>
#include <remat/runtime/modes.h>

#include <array>

namespace remat::internal {

// Under autocast, a floating tensor as `dtype`; otherwise, or if undefined, the tensor itself.
Tensor autocast(const Tensor& tensor, DType dtype);
// An undefined tensor stays so.
Tensor cast_if_defined(const Tensor& tensor, DType dtype);

void require_floating(const char* op, const Tensor& tensor);
void require_same_dtype(const char* op, const Tensor& first, TensorList others);

// The tensor with exactly this dense layout and dtype, aligned for vector loads; a copy only if need be.
Tensor with_spec(const Tensor& tensor, const Spec& spec);
inline Tensor as_contiguous(const Tensor& tensor) {
  return with_spec(tensor, contiguous_spec(tensor.sizes(), tensor.dtype()));
}
inline Tensor as_channels_last(const Tensor& tensor, DType dtype) {
  return with_spec(tensor, channels_last_spec(tensor.sizes(), dtype));
}

// `input`, or a copy of it if writing `target` could change it before it has been read.
Tensor unaliased(const Tensor& input, const Tensor& target);

// A height and a width.
struct Extent2d {
  int64_t h = 0;
  int64_t w = 0;
};
// From one number or two, each at least `least`.
Extent2d extent_2d(const char* op, const char* argument, const Dims& values, int64_t least);

}  // namespace remat::internal
