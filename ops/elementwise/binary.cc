// Arithmetic on two operands, with broadcasting and type promotion.
#include <remat/ops/elementwise/binary_op.h>

namespace remat {
namespace internal {
namespace {

// One call of a binary op: its kernel, its result's dtype, and its gradient with the sides that this reads.
struct BinaryCall {
  Side a;
  Side b;
  OpPtr op;
  DType dtype;
  GradientFunction gradient;
  bool saves_a = false;
  bool saves_b = false;

  Tensor run() const {
    Tensor result = run_binary(op, a, b, dtype).to(dtype);
    if (wants_gradient({a.tensor, b.tensor})) {
      attach_elementwise_gradient(result, op->name(), {a.tensor, b.tensor},
                                  {saves_a ? a.tensor : Tensor(), saves_b ? b.tensor : Tensor()}, gradient);
    }
    return result;
  }

  Tensor run_in_place() const {
    const Tensor& target = a.tensor;
    require_same_device(op->name(), {target, b.tensor});
    require_writable(op->name(), target, {b.tensor});
    require(broadcast_sizes(target.sizes(), b.sizes()) == target.sizes(), op->name(), "_: cannot broadcast shape ",
            b.sizes(), " to ", target.sizes());
    require(is_floating_point(dtype) == target.is_floating_point() && (target.dtype() != kBool || dtype == kBool),
            op->name(), "_: the result is ", dtype, ", and cannot be written to ", target.dtype());

    const bool records = wants_gradient({target, b.tensor});
    const auto kept = [&](bool saves, const Tensor& side) {
      if (!records || !saves || !side.defined()) return Tensor();
      return &storage_of(side) == &storage_of(target) ? side.detach().clone() : side;
    };
    const Tensors saved{kept(saves_a, target), kept(saves_b, b.tensor)};
    {
      const NoGradGuard no_grad;
      if (kernel_dtype(dtype) == target.dtype()) {
        execute_in_place(op, {target, b.tensor.defined() ? unaliased(b.tensor.to(dtype), target) : Tensor()}, target);
      } else {
        target.copy_(run_binary(op, a, b, dtype));
      }
    }
    if (records) attach_gradient_in_place(target, op->name(), {b.tensor}, saved, gradient);
    return target;
  }
};

template <class Function>
BinaryCall call(const char* name, Function function, const Side& a, const Side& b, GradientFunction gradient) {
  const DType promoted = promote(a, b);
  const DType dtype = Function::kTakesIntegers || is_floating_point(promoted) ? promoted : kFloat32;
  return {a, b, std::make_shared<Binary<Function>>(name, function, a, b, dtype), dtype, std::move(gradient)};
}

bool needs_gradient(const Side& side) { return side.tensor.defined() && side.tensor.requires_grad(); }

BinaryCall adding(const Side& a, const Side& b, const Scalar& alpha, int sign) {
  const char* name = sign > 0 ? "add" : "sub";
  const DType dtype = promote(a, b);
  const bool fractional = is_floating_point(alpha.dtype());
  require(is_floating_point(dtype) || !fractional, name, ": alpha must be an integer for ", dtype, " tensors");
  require(sign > 0 || dtype != kBool, "sub: cannot subtract bool tensors");
  const Add function{fractional ? 0 : sign * alpha.to<int64_t>(), static_cast<float>(sign) * alpha.to<float>()};
  return call(name, function, a, b, [scale = function.alpha](const Backward& back) {
    return Tensors{back.grad, back.needs(1) && scale != 1 ? back.grad * scale : back.grad};
  });
}

BinaryCall multiplying(const Side& a, const Side& b) {
  BinaryCall result = call("mul", Mul{}, a, b, [number = b.scalar](const Backward& back) {
    return Tensors{back.needs(0) ? multiplying(back.grad, {back.saved[1], number}).run() : Tensor(),
                   back.needs(1) ? back.grad * back.saved[0] : Tensor()};
  });
  result.saves_a = needs_gradient(b);
  result.saves_b = needs_gradient(a);
  return result;
}

BinaryCall dividing(const Side& a, const Side& b) {
  BinaryCall result = call("div", Div{}, a, b, [over = a.scalar, under = b.scalar](const Backward& back) {
    const Side divisor(back.saved[1], under);
    const Tensor scaled = dividing(back.grad, divisor).run();
    return Tensors{scaled, back.needs(1) ? -scaled * dividing({back.saved[0], over}, divisor).run() : Tensor()};
  });
  result.saves_a = needs_gradient(b);
  result.saves_b = true;
  return result;
}

// A tie splits the gradient evenly. The loser's is set to 0, since 0 times an infinite gradient would be NaN.
Tensor extreme(const Tensor& a, const Tensor& b, bool largest) {
  BinaryCall result = call(largest ? "maximum" : "minimum", Extreme{largest}, a, b, [largest](const Backward& back) {
    const Tensor& first = back.saved[0];
    const Tensor& second = back.saved[1];
    const Tensor share = where(first == second, back.grad / 2, back.grad);
    const auto against = [&](const Tensor& own, const Tensor& other) {
      return share.masked_fill(largest ? own < other : own > other, 0);
    };
    return Tensors{back.needs(0) ? against(first, second) : Tensor(),
                   back.needs(1) ? against(second, first) : Tensor()};
  });
  result.saves_a = result.saves_b = true;
  return result.run();
}

}  // namespace
}  // namespace internal

using namespace internal;

Tensor Tensor::add(const Tensor& other, const Scalar& alpha) const { return adding(*this, other, alpha, 1).run(); }
Tensor Tensor::add(const Scalar& other) const { return adding(*this, other, 1, 1).run(); }
Tensor Tensor::sub(const Tensor& other, const Scalar& alpha) const { return adding(*this, other, alpha, -1).run(); }
Tensor Tensor::sub(const Scalar& other) const { return adding(*this, other, 1, -1).run(); }
Tensor Tensor::mul(const Tensor& other) const { return multiplying(*this, other).run(); }
Tensor Tensor::mul(const Scalar& other) const { return multiplying(*this, other).run(); }
Tensor Tensor::div(const Tensor& other) const { return dividing(*this, other).run(); }
Tensor Tensor::div(const Scalar& other) const { return dividing(*this, other).run(); }
Tensor operator-(const Scalar& a, const Tensor& b) { return adding(a, b, 1, -1).run(); }
Tensor operator/(const Scalar& a, const Tensor& b) { return dividing(a, b).run(); }
Tensor maximum(const Tensor& a, const Tensor& b) { return extreme(a, b, true); }
Tensor minimum(const Tensor& a, const Tensor& b) { return extreme(a, b, false); }

Tensor Tensor::neg() const {
  require(dtype() != kBool, "neg: cannot negate a bool tensor");
  return mul(-1);
}

Tensor Tensor::add_(const Tensor& other, const Scalar& alpha) const {
  return adding(*this, other, alpha, 1).run_in_place();
}
Tensor Tensor::sub_(const Tensor& other, const Scalar& alpha) const {
  return adding(*this, other, alpha, -1).run_in_place();
}
Tensor Tensor::add_(const Scalar& other) const { return adding(*this, other, 1, 1).run_in_place(); }
Tensor Tensor::sub_(const Scalar& other) const { return adding(*this, other, 1, -1).run_in_place(); }
Tensor Tensor::mul_(const Tensor& other) const { return multiplying(*this, other).run_in_place(); }
Tensor Tensor::mul_(const Scalar& other) const { return multiplying(*this, other).run_in_place(); }
Tensor Tensor::div_(const Tensor& other) const { return dividing(*this, other).run_in_place(); }
Tensor Tensor::div_(const Scalar& other) const { return dividing(*this, other).run_in_place(); }
Tensor Tensor::neg_() const { return mul_(-1); }

}  // namespace remat
