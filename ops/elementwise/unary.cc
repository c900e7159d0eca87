// A unary op is a struct: its function, its gradient, and which of its input and result the gradient reads.
#include <remat/ops/common.h>
#include <remat/ops/elementwise/silu.h>
#include <remat/ops/kernel/map.h>

namespace remat {
namespace internal {
namespace {

enum class Reads { kInput, kResult };

struct OnFloats {
  static constexpr bool kKeepsIntegers = false;
};
struct OnNumbers {
  static constexpr bool kKeepsIntegers = true;
};

struct Abs : OnNumbers {
  static constexpr const char* kName = "abs";
  static constexpr Reads kReads = Reads::kInput;
  template <class T>
  REMAT_KERNEL T operator()(T x) const {
    return x <= 0 ? T{0} - x : x;
  }
  REMAT_KERNEL static float gradient(float g, float x) { return x > 0 ? g : x < 0 ? -g : 0.F; }
};

// As in PyTorch, the sign of NaN is 0.
struct Sign : OnNumbers {
  static constexpr const char* kName = "sign";
  static constexpr Reads kReads = Reads::kResult;
  template <class T>
  REMAT_KERNEL T operator()(T x) const {
    return x > 0 ? T{1} : x < 0 ? T{-1} : T{0};
  }
  REMAT_KERNEL static float gradient(float /*g*/, float /*y*/) { return 0; }
};

struct Relu : OnNumbers {
  static constexpr const char* kName = "relu";
  static constexpr Reads kReads = Reads::kResult;
  template <class T>
  REMAT_KERNEL T operator()(T x) const {
    return x < 0 ? T{0} : x;
  }
  REMAT_KERNEL static float gradient(float g, float y) { return y <= 0 ? 0.F : g; }
};

struct Clamp : OnNumbers {
  static constexpr const char* kName = "clamp";
  static constexpr Reads kReads = Reads::kInput;
  float low, high;
  int64_t integer_low, integer_high;
  REMAT_KERNEL float operator()(float x) const { return lesser(greater(x, low), high); }
  REMAT_KERNEL int64_t operator()(int64_t x) const { return lesser(greater(x, integer_low), integer_high); }
  REMAT_KERNEL float gradient(float g, float x) const { return x >= low && x <= high ? g : 0.F; }
};

struct Pow : OnNumbers {
  static constexpr const char* kName = "pow";
  static constexpr Reads kReads = Reads::kInput;
  float exponent;
  REMAT_KERNEL static float power(float x, float n) { return n == 1 ? x : n == 2 ? x * x : powf(x, n); }
  REMAT_KERNEL float operator()(float x) const { return power(x, exponent); }
  REMAT_KERNEL int64_t operator()(int64_t x) const {
    int64_t result = 1;
    for (auto n = static_cast<int64_t>(exponent); n > 0; n /= 2, x *= x) result *= n % 2 == 1 ? x : 1;
    return result;
  }
  REMAT_KERNEL float gradient(float g, float x) const {
    return exponent == 0 ? 0.F : g * exponent * power(x, exponent - 1);
  }
};

struct Exp : OnFloats {
  static constexpr const char* kName = "exp";
  static constexpr Reads kReads = Reads::kResult;
  REMAT_KERNEL float operator()(float x) const { return expf(x); }
  REMAT_KERNEL static float gradient(float g, float y) { return g * y; }
};

struct Log : OnFloats {
  static constexpr const char* kName = "log";
  static constexpr Reads kReads = Reads::kInput;
  REMAT_KERNEL float operator()(float x) const { return logf(x); }
  REMAT_KERNEL static float gradient(float g, float x) { return g / x; }
};

struct Sin : OnFloats {
  static constexpr const char* kName = "sin";
  static constexpr Reads kReads = Reads::kInput;
  REMAT_KERNEL float operator()(float x) const { return sinf(x); }
  REMAT_KERNEL static float gradient(float g, float x) { return g * cosf(x); }
};

struct Cos : OnFloats {
  static constexpr const char* kName = "cos";
  static constexpr Reads kReads = Reads::kInput;
  REMAT_KERNEL float operator()(float x) const { return cosf(x); }
  REMAT_KERNEL static float gradient(float g, float x) { return -g * sinf(x); }
};

struct Sqrt : OnFloats {
  static constexpr const char* kName = "sqrt";
  static constexpr Reads kReads = Reads::kResult;
  REMAT_KERNEL float operator()(float x) const { return sqrtf(x); }
  REMAT_KERNEL static float gradient(float g, float y) { return g / (2 * y); }
};

struct Rsqrt : OnFloats {
  static constexpr const char* kName = "rsqrt";
  static constexpr Reads kReads = Reads::kResult;
  REMAT_KERNEL float operator()(float x) const { return 1 / sqrtf(x); }
  REMAT_KERNEL static float gradient(float g, float y) { return -0.5F * g * y * y * y; }
};

struct Sigmoid : OnFloats {
  static constexpr const char* kName = "sigmoid";
  static constexpr Reads kReads = Reads::kResult;
  REMAT_KERNEL float operator()(float x) const { return sigmoid_of(x); }
  REMAT_KERNEL static float gradient(float g, float y) { return g * y * (1 - y); }
};

struct LogSigmoid : OnFloats {
  static constexpr const char* kName = "log_sigmoid";
  static constexpr Reads kReads = Reads::kInput;
  REMAT_KERNEL float operator()(float x) const { return x > 0 ? -log1pf(expf(-x)) : x - log1pf(expf(x)); }
  REMAT_KERNEL static float gradient(float g, float x) { return g * Sigmoid{}(-x); }
};

struct Tanh : OnFloats {
  static constexpr const char* kName = "tanh";
  static constexpr Reads kReads = Reads::kResult;
  REMAT_KERNEL float operator()(float x) const { return tanhf(x); }
  REMAT_KERNEL static float gradient(float g, float y) { return g * (1 - y * y); }
};

struct LeakyRelu : OnFloats {
  static constexpr const char* kName = "leaky_relu";
  static constexpr Reads kReads = Reads::kInput;
  float slope;
  REMAT_KERNEL float operator()(float x) const { return x > 0 ? x : x * slope; }
  REMAT_KERNEL float gradient(float g, float x) const { return x > 0 ? g : g * slope; }
};

struct Gelu : OnFloats {
  static constexpr const char* kName = "gelu";
  static constexpr Reads kReads = Reads::kInput;
  REMAT_KERNEL static float normal_cdf(float x) { return 0.5F * (1 + erff(x * 0.70710678F)); }
  REMAT_KERNEL static float normal_pdf(float x) { return 0.39894228F * expf(-0.5F * x * x); }
  REMAT_KERNEL float operator()(float x) const { return x * normal_cdf(x); }
  REMAT_KERNEL static float gradient(float g, float x) { return g * (normal_cdf(x) + x * normal_pdf(x)); }
};

// 0.5 (1 + tanh z) is sigmoid(2 z), which a GPU computes as fast as it moves the bytes.
struct TanhGelu : OnFloats {
  static constexpr const char* kName = "gelu_tanh";
  static constexpr Reads kReads = Reads::kInput;
  static constexpr float kLinear = 1.59576912F;
  static constexpr float kCubic = kLinear * 0.044715F;

  REMAT_KERNEL static float gate(float x) {
#ifdef __CUDA_ARCH__
    return __fdividef(1, 1 + __expf(-x * (kLinear + kCubic * x * x)));
#else
    return Sigmoid{}(x * (kLinear + kCubic * x * x));
#endif
  }
  REMAT_KERNEL float operator()(float x) const { return x * gate(x); }
  REMAT_KERNEL static float gradient(float g, float x) {
    const float s = gate(x);
    return g * (s + x * s * (1 - s) * (kLinear + 3 * kCubic * x * x));
  }
};

struct Silu : OnFloats {
  static constexpr const char* kName = "silu";
  static constexpr Reads kReads = Reads::kInput;
  REMAT_KERNEL float operator()(float x) const { return silu_of(x); }
  REMAT_KERNEL static float gradient(float g, float x) { return silu_gradient(g, x); }
};

template <class Function>
class Unary final : public Op {
 public:
  explicit Unary(Function function) : function_(function) {}
  const char* name() const override { return Function::kName; }
  Specs outputs(std::span<const Spec> inputs) const override { return {dense_like(inputs[0], inputs[0].dtype)}; }
  void run(const Launch& launch) const override {
    const auto run_as = [&](auto type) {
      map<decltype(type), decltype(type), 1>(launch, launch.outputs[0], {MapInput{launch.inputs[0]}}, function_);
    };
    if constexpr (Function::kKeepsIntegers) {
      visit_arithmetic(launch.inputs[0]->dtype, run_as);
    } else {
      visit_floating(launch.inputs[0]->dtype, run_as);
    }
  }

 private:
  Function function_;
};

template <class Function>
struct GradientOf {
  Function function;
  REMAT_KERNEL float operator()(float g, float saved) const { return function.gradient(g, saved); }
};

template <class Function>
class UnaryBackward final : public Op {
 public:
  explicit UnaryBackward(Function function) : gradient_{function} {}
  const char* name() const override {
    static const auto* const text = new std::string(concat(Function::kName, "_backward"));
    return text->c_str();
  }
  Specs outputs(std::span<const Spec> inputs) const override { return {dense_like(inputs[1], inputs[1].dtype)}; }
  void run(const Launch& launch) const override {
    visit_floating(launch.inputs[0]->dtype, [&](auto type) {
      map<decltype(type), decltype(type), 2>(launch, launch.outputs[0],
                                             {MapInput{launch.inputs[0]}, MapInput{launch.inputs[1]}}, gradient_);
    });
  }

 private:
  GradientOf<Function> gradient_;
};

// One unary op with its function's type erased, so that the logic below is compiled once.
struct UnaryRule {
  OpPtr forward;
  OpPtr backward;
  Reads reads;
  bool keeps_integers;

  template <class Function>
  UnaryRule(Function function)
      : forward(std::make_shared<Unary<Function>>(function)),
        backward(std::make_shared<UnaryBackward<Function>>(function)),
        reads(Function::kReads),
        keeps_integers(Function::kKeepsIntegers) {}

  GradientFunction gradient() const {
    return [op = backward](const Backward& b) { return Tensors{execute(op, {b.grad, b.saved[0]})[0]}; };
  }
};

Tensor unary(const UnaryRule& rule, const Tensor& input) {
  if (!input.is_floating_point()) {
    if (!rule.keeps_integers) return unary(rule, input.to(kFloat32));
    return execute(rule.forward, {input.to(kInt64)})[0].to(input.dtype());
  }
  Tensor result = execute(rule.forward, {input})[0];
  if (wants_gradient({input})) {
    attach_gradient(result, rule.forward->name(), {input}, {rule.reads == Reads::kInput ? input : result},
                    rule.gradient());
  }
  return result;
}

Tensor unary_in_place(const UnaryRule& rule, const Tensor& target) {
  const char* name = rule.forward->name();
  require_writable(name, target, {});
  if (!target.is_floating_point()) {
    require(rule.keeps_integers, name, "_: the result is floating, and cannot be written to ", target.dtype());
    return target.copy_(unary(rule, target));
  }
  const bool records = wants_gradient({target});
  const Tensor saved = records && rule.reads == Reads::kInput ? target.detach().clone() : target;
  execute_in_place(rule.forward, {target}, target);
  if (records) attach_gradient_in_place(target, name, {}, {saved}, rule.gradient());
  return target;
}

bool is_fractional(const std::optional<Scalar>& bound) { return bound && is_floating_point(bound->dtype()); }

Clamp clamp_between(const std::optional<Scalar>& min, const std::optional<Scalar>& max) {
  require(min || max, "clamp: needs a minimum or a maximum");
  return {{},
          min ? min->to<float>() : -INFINITY,
          max ? max->to<float>() : INFINITY,
          min && !is_fractional(min) ? min->to<int64_t>() : INT64_MIN,
          max && !is_fractional(max) ? max->to<int64_t>() : INT64_MAX};
}

}  // namespace
}  // namespace internal

using namespace internal;

Tensor Tensor::abs() const { return unary(Abs{}, *this); }
Tensor Tensor::sign() const { return unary(Sign{}, *this); }
Tensor Tensor::sin() const { return unary(Sin{}, *this); }
Tensor Tensor::cos() const { return unary(Cos{}, *this); }
Tensor Tensor::relu() const { return unary(Relu{}, *this); }
Tensor Tensor::exp() const { return unary(Exp{}, autocast(*this, kFloat32)); }
Tensor Tensor::log() const { return unary(Log{}, autocast(*this, kFloat32)); }
Tensor Tensor::sqrt() const { return unary(Sqrt{}, *this); }
Tensor Tensor::rsqrt() const { return unary(Rsqrt{}, autocast(*this, kFloat32)); }
Tensor Tensor::sigmoid() const { return unary(Sigmoid{}, *this); }
Tensor Tensor::tanh() const { return unary(Tanh{}, *this); }
Tensor gelu(const Tensor& input) { return unary(Gelu{}, input); }
Tensor log_sigmoid(const Tensor& input) { return unary(LogSigmoid{}, input); }
Tensor silu(const Tensor& input) { return unary(Silu{}, input); }

Tensor gelu(const Tensor& input, std::string_view approximate) {
  require(approximate == "none" || approximate == "tanh", "gelu: approximate must be \"none\" or \"tanh\", got \"",
          approximate, '"');
  return approximate == "tanh" ? unary(TanhGelu{}, input) : gelu(input);
}

Tensor leaky_relu(const Tensor& input, const Scalar& negative_slope) {
  return unary(LeakyRelu{{}, negative_slope.to<float>()}, input);
}

Tensor Tensor::pow(const Scalar& exponent) const {
  const bool on_integers = !is_floating_point() && !is_fractional(exponent);
  require(!on_integers || exponent.to<int64_t>() >= 0, "pow: integers cannot have a negative exponent");
  return unary(Pow{{}, exponent.to<float>()},
               on_integers || is_floating_point() ? autocast(*this, kFloat32) : to(kFloat32));
}

Tensor Tensor::clamp(const std::optional<Scalar>& min, const std::optional<Scalar>& max) const {
  const bool promotes = !is_floating_point() && (is_fractional(min) || is_fractional(max));
  return unary(clamp_between(min, max), promotes ? to(kFloat32) : *this);
}

Tensor Tensor::relu_() const { return unary_in_place(Relu{}, *this); }
Tensor Tensor::exp_() const { return unary_in_place(Exp{}, *this); }
Tensor Tensor::sqrt_() const { return unary_in_place(Sqrt{}, *this); }
Tensor Tensor::sigmoid_() const { return unary_in_place(Sigmoid{}, *this); }
Tensor Tensor::tanh_() const { return unary_in_place(Tanh{}, *this); }

Tensor Tensor::clamp_(const std::optional<Scalar>& min, const std::optional<Scalar>& max) const {
  require(is_floating_point() || !(is_fractional(min) || is_fractional(max)),
          "clamp_: the result is floating, and cannot be written to ", dtype());
  return unary_in_place(clamp_between(min, max), *this);
}

}  // namespace remat
