#pragma once

#include <remat/runtime/tensor/tensor_impl.h>

namespace remat::internal {

// All that autograd itself computes. It names no op: whoever starts a backward pass supplies these.
class Arithmetic {
 public:
  virtual ~Arithmetic() = default;

  virtual Tensor full(const Spec& spec, Device device, const Scalar& value) const = 0;
  // Converts to the spec's dtype and layout.
  virtual Tensor copy(const Tensor& source, const Spec& spec) const = 0;
  virtual Tensor add(const Tensor& a, const Tensor& b) const = 0;
  // Sums over the dimensions that broadcasting added or stretched.
  virtual Tensor sum_to(const Tensor& grad, const Dims& sizes) const = 0;

  // In place.
  virtual void add_into(const Tensor& target, const Tensor& part) const = 0;
  virtual void copy_into(const Tensor& target, const Tensor& source) const = 0;
  virtual void clear(const Tensor& target) const = 0;

  Tensor clone(const Tensor& source) const { return copy(source, dense_like(spec_of(source), source.dtype())); }
};

}  // namespace remat::internal
