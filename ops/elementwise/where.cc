#include <remat/ops/elementwise/binary_op.h>

namespace remat {
namespace internal {
namespace {

template <class T>
struct WhereKernel {
  MapLayout<4> layout;
  T* out;
  const bool* condition;
  Array<const T*, 2> sides;  // null for a number
  Array<Compute<T>, 2> numbers;

  REMAT_KERNEL void operator()(int64_t index) const {
    const Array<int64_t, 4> at = layout.offsets_of(index);
    const Compute<T> first = sides[0] != nullptr ? widen(sides[0][at[2]]) : numbers[0];
    const Compute<T> second = sides[1] != nullptr ? widen(sides[1][at[3]]) : numbers[1];
    out[at[0]] = narrow<T>(Select{}(widen(condition[at[1]]), first, second));
  }
};

// Its inputs are the condition and the two sides. An undefined side stands for its number.
class Where final : public ElementwiseOp {
 public:
  Where(const Side& a, const Side& b, DType dtype)
      : numbers_{as_computed(a.scalar, dtype), as_computed(b.scalar, dtype)}, dtype_(dtype) {}
  const char* name() const override { return "where"; }

  Specs outputs(std::span<const Spec> inputs) const override {
    std::optional<Dims> sizes = broadcast_sizes(inputs[1].sizes, inputs[2].sizes);
    if (sizes) sizes = broadcast_sizes(inputs[0].sizes, *sizes);
    require(sizes.has_value(), "where: shapes ", inputs[0].sizes, ", ", inputs[1].sizes, " and ", inputs[2].sizes,
            " do not broadcast");
    for (const size_t side : {1U, 2U, 0U}) {
      if (inputs[side].sizes == *sizes) return {dense_like(inputs[side], dtype_)};
    }
    return {contiguous_spec(*sizes, dtype_)};
  }

  Formula formula() const override { return Formula::of(Select{}, 3).with_numbers({0, numbers_[0], numbers_[1]}); }

  void run(const Launch& launch) const override {
    const Operand& out = launch.outputs[0];
    const std::span<const Operand> in = launch.inputs;
    const MapLayout<4> layout(*out.spec, {{MapInput{in[0]}, MapInput{in[1]}, MapInput{in[2]}}});
    visit_arithmetic(dtype_, [&](auto type) {
      using T = decltype(type);
      const auto number = [&](size_t side) { return numbers_[side].to<Compute<T>>(); };
      for_each_index(
          launch, out->numel(), 1,
          WhereKernel<T>{
              layout, out.as<T>(), in[0].as<bool>(), {{in[1].as<T>(), in[2].as<T>()}}, {{number(0), number(1)}}});
    });
  }

 private:
  std::array<Scalar, 2> numbers_;
  DType dtype_;
};

Tensor choose(const Tensor& condition, const Side& a, const Side& b, DType dtype) {
  require(condition.dtype() == kBool, "where: the condition must be bool, got ", condition.dtype());
  const DType wide = kernel_dtype(dtype);
  const Tensor first = cast_if_defined(a.tensor, wide);
  const Tensor second = cast_if_defined(b.tensor, wide);
  const Tensor result = execute(std::make_shared<Where>(a, b, wide), {condition, first, second})[0];
  if (wants_gradient({first, second})) {
    attach_elementwise_gradient(result, "where", {first, second}, {condition}, [](const Backward& back) {
      return Tensors{back.needs(0) ? where(back.saved[0], back.grad, 0) : Tensor(),
                     back.needs(1) ? where(back.saved[0], 0, back.grad) : Tensor()};
    });
  }
  return result.to(dtype);
}

Tensor keep_triangle(const char* op, const Tensor& input, int64_t diagonal, bool lower) {
  require(input.dim() >= 2, op, ": needs at least 2 dimensions, got shape ", input.sizes());
  const Tensor rows = arange(input.size(-2), {.device = input.device()}).unsqueeze(1) + diagonal;
  const Tensor columns = arange(input.size(-1), {.device = input.device()});
  return input.masked_fill(lower ? columns > rows : columns < rows, 0);
}

}  // namespace
}  // namespace internal

using namespace internal;

Tensor where(const Tensor& condition, const Tensor& a, const Tensor& b) {
  return choose(condition, a, b, promote(a, b));
}
Tensor where(const Tensor& condition, const Tensor& a, const Scalar& b) {
  return choose(condition, a, b, promote(a, b));
}
Tensor where(const Tensor& condition, const Scalar& a, const Tensor& b) {
  return choose(condition, a, b, promote(a, b));
}
Tensor where(const Tensor& condition, const Scalar& a, const Scalar& b) {
  return choose(condition, a, b, promote(a, b));
}

Tensor Tensor::masked_fill(const Tensor& mask, const Scalar& value) const {
  return choose(mask, value, *this, dtype());
}

Tensor tril(const Tensor& input, int64_t diagonal) { return keep_triangle("tril", input, diagonal, true); }
Tensor triu(const Tensor& input, int64_t diagonal) { return keep_triangle("triu", input, diagonal, false); }

}  // namespace remat
