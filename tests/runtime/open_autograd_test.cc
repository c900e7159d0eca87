// autograd::grad, hooks and autograd::Function.
#include "support/device_test.h"

namespace remat::testing {
namespace {

using autograd::AutogradContext;

class OpenAutograd : public DeviceTest {
 protected:
  Tensor leaf(const Floats& values) const { return on_remat(values).requires_grad_(); }
};
ON_BOTH_DEVICES(OpenAutograd);

TEST_P(OpenAutograd, GradGivesLeavesAndResultsAndChangesNoGrad) {
  const Tensor x = leaf({1, 2});
  const Tensor w = leaf({3, 4});
  const Tensor y = x * w;
  y.retain_grad();
  const Tensors grads = autograd::grad({(y * y).sum(), y}, {y, x, x}, {{}, on_remat({10, 100})});
  EXPECT_EQ(floats(grads[0]), (Floats{16, 116}));
  EXPECT_EQ(floats(grads[1]), (Floats{48, 464}));
  EXPECT_EQ(floats(grads[2]), floats(grads[1]));
  EXPECT_FALSE(x.grad().defined() || w.grad().defined() || y.grad().defined());
  EXPECT_EQ(floats(autograd::grad({x}, {x}, {w})[0]), floats(w));
}

TEST_P(OpenAutograd, GradLeavesTheRestOfTheGraphAlone) {
  const Tensor x = leaf({1, 2});
  const Tensor middle = x * x;
  const Tensor other = leaf({5});
  int calls = 0;
  other.register_hook([&](const Tensor& /*grad*/) { ++calls; });
  const Tensor grad = autograd::grad({(middle * other).sum()}, {middle})[0];
  EXPECT_EQ(calls, 0);
  middle.backward(grad);
  EXPECT_EQ(floats(x.grad()), (Floats{10, 20}));
}

TEST_P(OpenAutograd, GradNamesItsMistakesBeforeItFreesAnything) {
  const Tensor x = leaf({1, 2});
  const Tensor unused = leaf({1});
  const Tensor loss = (x * x).sum();
  EXPECT_ERROR(autograd::grad({loss}, {x, unused}), "input 1", "allow_unused");
  EXPECT_ERROR(autograd::grad({loss}, {x.detach()}), "input 0 does not require grad");
  EXPECT_ERROR(autograd::grad({loss}, {}), "no inputs");
  EXPECT_ERROR(autograd::grad({loss}, {x}, {loss, loss}), "2 gradients for 1");
  EXPECT_ERROR(autograd::grad({loss}, {x}, {}, {}, true), "create_graph");
  EXPECT_FALSE(autograd::grad({loss}, {x, unused}, {}, true, false, true)[1].defined());
  EXPECT_EQ(floats(autograd::grad({loss}, {x})[0]), (Floats{2, 4}));
  EXPECT_ERROR(autograd::grad({loss}, {x}), "retain_graph");
}

TEST_P(OpenAutograd, HooksSeeTheWholeGradientInTheirOrder) {
  const Tensor x = leaf({1, 2});
  std::vector<Floats> seen;
  const unsigned doubling = x.register_hook([](const Tensor& grad) { return grad * 2; });
  x.register_hook([&](const Tensor& grad) { seen.push_back(floats(grad)); });
  const auto pass = [&] {
    const Tensor y = x * 3;
    y.retain_grad();
    y.register_hook([](const Tensor& grad) { return grad + 1; });
    autograd::backward({y.sum(), (y + x).sum()});
    return floats(y.grad());
  };
  EXPECT_EQ(pass(), (Floats{3, 3}));
  x.remove_hook(doubling);
  pass();
  EXPECT_EQ(seen, (std::vector<Floats>{{20, 20}, {10, 10}}));
  EXPECT_EQ(floats(x.grad()), (Floats{30, 30}));
}

TEST_P(OpenAutograd, AHookOutlivesItsTensorAndBelongsToTheValueThatItHad) {
  const Tensor x = leaf({1});
  Tensor kept;
  Tensor y = x * 1;
  y.register_hook([&](const Tensor& grad) { kept = grad; });
  y.mul_(5);
  const Tensor loss = y.sum() + x.sum();
  y = {};
  loss.backward();
  (x * 7).sum().backward();
  EXPECT_EQ(floats(kept), Floats{5});
  EXPECT_EQ(floats(x.grad()), Floats{13});
}

TEST_P(OpenAutograd, HookMistakesAreNamed) {
  const Tensor x = leaf({1, 2});
  EXPECT_ERROR(x.detach().register_hook([](const Tensor& /*grad*/) {}), "does not require grad");
  EXPECT_ERROR(x.remove_hook(0), "no hook 0");
  x.register_hook([](const Tensor& grad) { return grad.sum(); });
  EXPECT_ERROR(x.sum().backward(), "hook", "float32[2]", "float32[]");
}

// (a * b * scale, a + b, where a is positive)
struct ProductAndSum : autograd::Function<ProductAndSum> {
  static Tensors forward(AutogradContext* ctx, const Tensor& a, double scale, const Tensor& b, int* calls) {
    ++*calls;
    ctx->save_for_backward({a, b});
    ctx->saved_data["scale"] = scale;
    const Tensor mask = (a > 0).to(kFloat32);
    ctx->mark_non_differentiable({mask});
    return {a * b * scale, a + b, mask};
  }
  static Tensors backward(AutogradContext* ctx, const Tensors& grads) {
    const Tensors saved = ctx->get_saved_variables();
    const Tensor scaled = grads[0] * ctx->saved_data["scale"].toDouble();
    return {scaled * saved[1] + grads[1], {}, ctx->needs_input_grad(1) ? scaled * saved[0] + grads[1] : Tensor(), {}};
  }
};

TEST_P(OpenAutograd, AFunctionWithSeveralOutputsRunsOnceWhileEverythingIsEvicted) {
  remat_context.value()->debug().evict_after_each_op = true;
  const Tensor a = leaf({1, -2});
  const Tensor b = leaf({3});
  int calls = 0;
  const Tensors out = ProductAndSum::apply(a * 1, 10.0, b * 1, &calls);
  EXPECT_FALSE(out[2].requires_grad());
  EXPECT_EQ(floats(autograd::grad({out[1].sum()}, {a}, {}, true)[0]), (Floats{1, 1}));
  (out[0] + out[1] * 2).sum().backward();
  EXPECT_EQ(floats(a.grad()), (Floats{32, 32}));
  EXPECT_EQ(floats(b.grad()), Floats{-6});
  EXPECT_EQ(calls, 1);
  EXPECT_GT(recomputations(), 0U);
  EXPECT_ERROR(out[0].sum().backward(), "ProductAndSum", "retain_graph");

  const Tensor written = a * 1;
  const Tensor product = ProductAndSum::apply(written, 1.0, b, &calls)[0];
  written.add_(1);
  EXPECT_ERROR(product.sum().backward(), "ProductAndSum", "in-place");
}

struct Reversed : autograd::Function<Reversed> {
  static Tensor forward(AutogradContext* /*ctx*/, const Tensor& x) { return x; }
  static Tensors backward(AutogradContext* /*ctx*/, const Tensors& grads) { return {-grads[0]}; }
};

TEST_P(OpenAutograd, AFunctionMayReturnItsInput) {
  const Tensor x = leaf({1, 2});
  const Tensor y = Reversed::apply(x).mul_(3);
  (y + x).sum().backward();
  EXPECT_TRUE(x.is_leaf());
  EXPECT_EQ(floats(x), (Floats{1, 2}));
  EXPECT_EQ(floats(x.grad()), (Floats{-2, -2}));
}

struct ExpInPlace : autograd::Function<ExpInPlace> {
  static Tensor forward(AutogradContext* ctx, const Tensor& x) {
    ctx->mark_dirty({x});
    ctx->save_for_backward({x.exp_()});
    return x;
  }
  static Tensors backward(AutogradContext* ctx, const Tensors& grads) {
    return {grads[0] * ctx->get_saved_variables()[0]};
  }
};

TEST_P(OpenAutograd, AFunctionMayWriteItsInputOrAViewOfIt) {
  for (const bool through_view : {false, true}) {
    const auto gradient = [&](const auto& write) {
      const Tensor x = leaf({0.5, 1, 2});
      const Tensor y = x * 2;
      write(through_view ? y.slice(0, 1) : y);
      return floats(autograd::grad({(y * x).sum()}, {x})[0]);
    };
    EXPECT_EQ(gradient([](const Tensor& y) { ExpInPlace::apply(y); }), gradient([](const Tensor& y) { y.exp_(); }));
  }
  EXPECT_ERROR(ExpInPlace::apply(leaf({1})), "ExpInPlace", "leaf");
}

// Runs a backward pass within one.
struct RerunTanh : autograd::Function<RerunTanh> {
  static Tensor forward(AutogradContext* ctx, const Tensors& parts) {
    ctx->save_for_backward(parts);
    return cat(parts).tanh();
  }
  static Tensors backward(AutogradContext* ctx, const Tensors& grads) {
    const AutoGradMode recording(true);
    Tensors parts;
    for (const Tensor& saved : ctx->get_saved_variables()) parts.push_back(saved.detach().requires_grad_());
    return autograd::grad({cat(parts).tanh()}, parts, grads);
  }
};

TEST_P(OpenAutograd, AFunctionMayTakeAListAndDifferentiateWithinItsBackward) {
  const Tensors parts{leaf({0.5, 1}), leaf({2})};
  EXPECT_EQ(bits(autograd::grad({RerunTanh::apply(parts).sum()}, parts)),
            bits(autograd::grad({cat(parts).tanh().sum()}, parts)));
}

struct Faulty : autograd::Function<Faulty> {
  static Tensors forward(AutogradContext* ctx, const Tensor& x, const std::string& fault) {
    ctx->saved_data["fault"] = fault;
    ctx->set_materialize_grads(false);
    return {x * 1, x * 2};
  }
  static Tensors backward(AutogradContext* ctx, const Tensors& grads) {
    const std::string fault = ctx->saved_data["fault"].toStringRef();
    if (fault == "count") return {grads[0]};
    if (fault == "position") return {{}, grads[0]};
    if (fault == "shape") return {grads[0].sum(), {}};
    return {fault == "key" ? grads[0] * ctx->saved_data["other"].toInt() : grads[1] * 1, {}};
  }
};

TEST_P(OpenAutograd, FunctionMistakesAreNamed) {
  const auto run = [&](const char* fault) { Faulty::apply(leaf({1, 2}), fault)[0].sum().backward(); };
  EXPECT_ERROR(run("count"), "Faulty", "1 gradients for 2 arguments");
  EXPECT_ERROR(run("position"), "Faulty", "position 1");
  EXPECT_ERROR(run("shape"), "Faulty", "shape []", "[2]");
  EXPECT_ERROR(run("key"), "nothing was saved");
  EXPECT_ERROR(run("reads the gradient that never came"), "undefined");
}

}  // namespace
}  // namespace remat::testing
