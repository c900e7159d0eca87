#include <remat/ops/elementwise/binary_op.h>

namespace remat {
namespace internal {
namespace {

Tensor compare(const Side& a, Side b, unsigned outcomes) {
  const DType dtype = promote(a, b);
  // As in PyTorch, a bfloat16 0.1 equals the number 0.1.
  if (is_floating_point(dtype))
    visit_floating(dtype, [&](auto type) { b.scalar = widen(narrow<decltype(type)>(b.scalar.to<float>())); });
  return run_binary(std::make_shared<Binary<Compare>>("compare", Compare{outcomes}, a, b, dtype), a, b, dtype);
}

}  // namespace
}  // namespace internal

using namespace internal;

Tensor operator==(const Tensor& a, const Tensor& b) { return compare(a, b, kEqual); }
Tensor operator==(const Tensor& a, const Scalar& b) { return compare(a, b, kEqual); }
Tensor operator!=(const Tensor& a, const Tensor& b) { return compare(a, b, ~kEqual); }
Tensor operator!=(const Tensor& a, const Scalar& b) { return compare(a, b, ~kEqual); }
Tensor operator<(const Tensor& a, const Tensor& b) { return compare(a, b, kLess); }
Tensor operator<(const Tensor& a, const Scalar& b) { return compare(a, b, kLess); }
Tensor operator<=(const Tensor& a, const Tensor& b) { return compare(a, b, kLess | kEqual); }
Tensor operator<=(const Tensor& a, const Scalar& b) { return compare(a, b, kLess | kEqual); }
Tensor operator>(const Tensor& a, const Tensor& b) { return compare(a, b, kGreater); }
Tensor operator>(const Tensor& a, const Scalar& b) { return compare(a, b, kGreater); }
Tensor operator>=(const Tensor& a, const Tensor& b) { return compare(a, b, kGreater | kEqual); }
Tensor operator>=(const Tensor& a, const Scalar& b) { return compare(a, b, kGreater | kEqual); }

bool equal(const Tensor& a, const Tensor& b) {
  require_same_device("equal", {a, b});
  return a.sizes() == b.sizes() && (a != b).sum().item<int64_t>() == 0;
}

}  // namespace remat
