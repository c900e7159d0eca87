#pragma once

#include <remat/runtime/tensor/tensor.h>

namespace remat::internal {

struct ProductOptions {
  bool tf32;
  Tensor bias{};                 // a row
  Tensor addend{};               // with the result's shape and dtype
  std::optional<DType> dtype{};  // of the result, if it is to be wider than the operands
};

// a x b, for two matrices or two batches of them. It records no gradient.
Tensor multiply(const Tensor& a, const Tensor& b, const ProductOptions& options);

}  // namespace remat::internal
