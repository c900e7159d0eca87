// The statistics are an op of their own, with a tiny result. An evicted output is so recomputed in one pass, from the
// statistics that were saved.
#include <remat/ops/batch_norm/batch_norm.h>

#include <remat/ops/batch_norm/kernels.h>
#include <remat/ops/common.h>

namespace remat {
namespace internal {
namespace {

using enum Epilogue;

StripGrid grid_of(const Spec& x, bool on_cuda) { return {x.numel() / x.sizes[1], x.sizes[1], x.dtype, on_cuda}; }

Spec channels_innermost(const Dims& sizes, DType dtype) { return dense_along(sizes, 1, dtype); }

template <Epilogue... kKinds, class Visit>
void visit_kernel_kind(const Spec& x, Epilogue epilogue, Visit visit) {
  visit_channel_packs(x.dtype, x.sizes[1], [&](auto pack) {
    ((epilogue == kKinds ? visit(pack, std::integral_constant<Epilogue, kKinds>{}) : void()), ...);
  });
}

// From the input in training, when its state is the running mean, variance and count; otherwise from the first two.
class Statistics final : public Op {
 public:
  explicit Statistics(const BatchNormCall& call)
      : channels_(call.input.size(1)), momentum_(call.momentum), eps_(call.eps), training_(call.training) {}

  const char* name() const override { return "batch_norm_statistics"; }
  Specs outputs(std::span<const Spec> /*inputs*/) const override { return {contiguous_spec({2, channels_}, kFloat32)}; }
  Preparation prepare(const Problem& problem) const override {
    return {training_ ? grid_of(problem.inputs[0], problem.on_cuda).partials_bytes<double>() : 0};
  }

  void run(const Launch& launch) const override {
    const Operand& x = launch.inputs[0];
    auto* statistics = launch.outputs[0].as<float>();
    if (!training_) {
      return for_each_index(
          launch, channels_, 1,
          FromRunningKernel{x.as<float>(), launch.inputs[1].as<float>(), channels_, eps_, statistics});
    }
    RunningStatistics running{};
    if (!launch.state.empty()) {
      running = {launch.state[0].as<float>(), launch.state[1].as<float>(), launch.state[2].as<int64_t>(), momentum_};
    }
    const StripGrid grid = grid_of(*x.spec, launch.on_cuda);
    auto* partials = reinterpret_cast<double*>(launch.workspace);
    visit_channel_packs(x->dtype, channels_, [&](auto pack) {
      using T = typename decltype(pack)::Element;
      for_each_strip(launch, grid, MomentsKernel<T, decltype(pack)::kWidth>{x.as<T>(), channels_}, partials);
      for_each_row(launch, channels_, grid.parts,
                   FinishMomentsKernel<T>{x.as<T>(), partials, grid, eps_, statistics, running});
    });
  }

 private:
  int64_t channels_;
  double momentum_;
  double eps_;
  bool training_;
};

// Both ops below take the input, the statistics, the weight and the bias first.
NormParameters parameters_of(const Launch& launch, size_t input = 0) {
  return {launch.inputs[input + 1].as<float>(), launch.inputs[input + 2].as<float>(),
          launch.inputs[input + 3].as<float>(), launch.inputs[input]->sizes[1]};
}

// Then the residual, and if that is normalized, its three too. It gives the result and, with a residual, the mask.
class Normalize final : public Op {
 public:
  explicit Normalize(Epilogue epilogue) : epilogue_(epilogue) {}

  const char* name() const override {
    constexpr std::array kNames{"batch_norm", "batch_norm_relu", "batch_norm_add_relu", "batch_norm_add_norm_relu"};
    return kNames.at(static_cast<size_t>(epilogue_));
  }

  Specs outputs(std::span<const Spec> inputs) const override {
    const Spec& x = inputs[0];
    Specs specs{channels_innermost(x.sizes, x.dtype)};
    if (adds(epilogue_)) {
      specs.push_back(contiguous_spec(x.numel() / channel_pack_width(x.dtype, x.sizes[1]), kUInt8));
    }
    return specs;
  }

  void run(const Launch& launch) const override {
    const Operand& x = launch.inputs[0];
    uint8_t* mask = adds(epilogue_) ? launch.outputs[1].as<uint8_t>() : nullptr;
    const NormParameters of_residual = parameters_of(launch, epilogue_ == kAddNormRelu ? 4 : 0);
    visit_kernel_kind<kNone, kRelu, kAddRelu, kAddNormRelu>(*x.spec, epilogue_, [&](auto pack, auto epilogue) {
      using T = typename decltype(pack)::Element;
      for_each_strip(launch, grid_of(*x.spec, launch.on_cuda),
                     NormalizeKernel<T, decltype(pack)::kWidth, decltype(epilogue)::value>{
                         parameters_of(launch), of_residual, x.as<T>(), launch.inputs[4].as<T>(),
                         launch.outputs[0].as<T>(), mask});
    });
  }

 private:
  Epilogue epilogue_;
};

// Then the result's gradient and the mask. It gives the gradients of the weight and the bias, and the first
// `large_results` of those of the input and the residual.
class NormalizeBackward final : public Op {
 public:
  NormalizeBackward(Epilogue epilogue, bool training, size_t large_results)
      : epilogue_(epilogue), training_(training), large_results_(large_results) {}

  const char* name() const override { return "batch_norm_backward"; }
  uint64_t variant() const override { return static_cast<uint64_t>(epilogue_); }

  Specs outputs(std::span<const Spec> inputs) const override {
    Specs specs(2, contiguous_spec(inputs[0].sizes[1], kFloat32));
    specs.insert(specs.end(), large_results_, channels_innermost(inputs[0].sizes, inputs[0].dtype));
    return specs;
  }

  Preparation prepare(const Problem& problem) const override {
    return {grid_of(problem.inputs[0], problem.on_cuda).partials_bytes()};
  }

  void run(const Launch& launch) const override {
    const Operand& x = launch.inputs[0];
    const StripGrid grid = grid_of(*x.spec, launch.on_cuda);
    auto* partials = reinterpret_cast<float*>(launch.workspace);
    auto* weight_grad = launch.outputs[0].as<float>();
    auto* bias_grad = launch.outputs[1].as<float>();
    const float row_share = training_ ? 1 / static_cast<float>(grid.rows) : 0;
    visit_kernel_kind<kNone, kRelu, kAddRelu>(*x.spec, epilogue_, [&](auto pack, auto epilogue) {
      using T = typename decltype(pack)::Element;
      constexpr int kWidth = decltype(pack)::kWidth;
      constexpr Epilogue kEpilogue = decltype(epilogue)::value;
      const GradientSource<T, kWidth, kEpilogue> source{parameters_of(launch), x.as<T>(), launch.inputs[4].as<T>(),
                                                        launch.inputs[5].as<uint8_t>()};
      for_each_strip(launch, grid, GradientSumsKernel<T, kWidth, kEpilogue>{source}, partials);
      for_each_row(launch, grid.channels, grid.parts,
                   FinishGradientSumsKernel{partials, grid, source.parameters.statistics, weight_grad, bias_grad});
      if (large_results_ == 0) return;
      T* residual_grad = large_results_ == 2 ? launch.outputs[3].as<T>() : nullptr;
      for_each_strip(launch, grid,
                     InputGradientKernel<T, kWidth, kEpilogue>{source, weight_grad, bias_grad, row_share,
                                                               launch.outputs[2].as<T>(), residual_grad});
    });
  }

 private:
  Epilogue epilogue_;
  bool training_;
  size_t large_results_;
};

void validate(const BatchNormCall& call) {
  const Tensor& input = call.input;
  require_same_device("batch_norm",
                      {input, call.residual, call.weight, call.bias, call.running_mean, call.running_var});
  require_floating("batch_norm", input);
  require(input.dim() >= 2 && input.size(1) > 0, "batch_norm: needs an input [N, C, ...], got ", input.sizes());
  for (const Tensor* vector : {&call.weight, &call.bias, &call.running_mean, &call.running_var}) {
    if (!vector->defined()) continue;
    require(vector->sizes() == input.size(1), "batch_norm: an input of shape ", input.sizes(),
            " does not go with parameters of shape ", vector->sizes());
  }
  require(call.running_mean.defined() == call.running_var.defined() && (call.training || call.running_mean.defined()),
          "batch_norm: needs both running statistics, or in training neither");
  for (const Tensor* running : {&call.running_mean, &call.running_var}) {
    require(!running->defined() || (running->dtype() == kFloat32 && running->is_contiguous()),
            "batch_norm: the running statistics must be contiguous float32");
  }
  require(!call.training || input.numel() != input.size(1),
          "batch_norm: training needs more than one value for each channel, got shape ", input.sizes());
  if (call.residual.defined()) {
    require(call.residual.sizes() == input.sizes(), "batch_norm_add_relu: the residual has shape ",
            call.residual.sizes(), ", the input ", input.sizes());
  }
}

// What Normalize and NormalizeBackward take first.
struct Measured {
  Tensor x, statistics, weight, bias;
};

Tensor with_channels_innermost(const Tensor& tensor, DType dtype) {
  return tensor.defined() ? with_spec(tensor, channels_innermost(tensor.sizes(), dtype)) : tensor;
}

Measured measure(const BatchNormCall& call) {
  const Tensor x = with_channels_innermost(call.input, call.input.dtype());
  const Tensor weight = as_float_vector(call.weight);
  const Tensor bias = as_float_vector(call.bias);
  const OpPtr op = std::make_shared<Statistics>(call);
  const Tensor statistics = x.numel() == 0 ? zeros({2, x.size(1)}, {.device = x.device()})
                            : call.training
                                ? execute(op, {x}, {call.running_mean, call.running_var, call.num_batches_tracked})[0]
                                : execute(op, {call.running_mean, call.running_var})[0];
  return {x, statistics, weight, bias};
}

// The gradients of the weight, the bias, the input and the residual. Those that it does not make are undefined.
Tensors differentiate(const NormalizeBackward& op, const Measured& norm, const Tensor& grad, const Tensor& mask) {
  const Results made =
      execute(std::make_shared<NormalizeBackward>(op), {norm.x, norm.statistics, norm.weight, norm.bias, grad, mask});
  Tensors grads(made.begin(), made.end());
  grads.resize(4);
  return grads;
}

}  // namespace

Tensor run_batch_norm(const BatchNormCall& call) {
  validate(call);
  const Tensor residual = with_channels_innermost(call.residual, call.input.dtype());
  const auto [x, statistics, weight, bias] = measure(call);
  const Epilogue epilogue = residual.defined() ? kAddRelu : call.relu ? kRelu : kNone;
  const Results results = execute(std::make_shared<Normalize>(epilogue), {x, statistics, weight, bias, residual});
  if (!wants_gradient({weight, bias, x, residual})) return results[0];

  const Tensor mask = residual.defined() ? results[1] : Tensor();
  attach_gradient(results[0], "batch_norm", {weight, bias, x, residual},
                  {x, statistics, weight, epilogue == kRelu ? bias : Tensor(), mask},
                  [epilogue, training = call.training](const Backward& b) {
                    const size_t large_results = b.needs(3) ? 2 : b.needs(2) ? 1 : 0;
                    return differentiate({epilogue, training, large_results},
                                         {b.saved[0], b.saved[1], b.saved[2], b.saved[3]},
                                         with_channels_innermost(b.grad, b.grad.dtype()), b.saved[4]);
                  });
  return results[0];
}

Tensor run_batch_norms_and_relu(BatchNormCall call, const BatchNormCall& shortcut) {
  // Both are checked before either changes its running statistics.
  validate(shortcut);
  call.residual = shortcut.input;
  validate(call);
  if (shortcut.input.dtype() != call.input.dtype()) {
    call.residual = run_batch_norm(shortcut);
    return run_batch_norm(call);
  }
  const Measured added = measure(shortcut);
  const Measured own = measure(call);
  const Results results =
      execute(std::make_shared<Normalize>(kAddNormRelu),
              {own.x, own.statistics, own.weight, own.bias, added.x, added.statistics, added.weight, added.bias});
  const Tensors operands{own.weight, own.bias, own.x, added.weight, added.bias, added.x};
  if (!wants_gradient(operands)) return results[0];

  attach_gradient(results[0], "batch_norm", operands,
                  {own.x, own.statistics, own.weight, added.x, added.statistics, added.weight, results[1]},
                  [training = std::array{call.training, shortcut.training}](const Backward& b) {
                    const Tensor grad = with_channels_innermost(b.grad, b.grad.dtype());
                    Tensors grads;
                    for (const size_t first : {0, 3}) {
                      const Tensors made =
                          differentiate({kAddRelu, training[first / 3], b.needs(first + 2) ? 1U : 0U},
                                        {b.saved[first], b.saved[first + 1], b.saved[first + 2], {}}, grad, b.saved[6]);
                      grads.insert(grads.end(), made.begin(), made.begin() + 3);
                    }
                    return grads;
                  });
  return results[0];
}

}  // namespace internal

Tensor batch_norm(const Tensor& input, const Tensor& weight, const Tensor& bias, const Tensor& running_mean,
                  const Tensor& running_var, bool training, double momentum, double eps) {
  return internal::run_batch_norm(
      {input, {}, weight, bias, running_mean, running_var, {}, training, momentum, eps, false});
}

Tensor batch_norm_add_relu(const Tensor& input, const Tensor& residual, const Tensor& weight, const Tensor& bias,
                           const Tensor& running_mean, const Tensor& running_var, bool training, double momentum,
                           double eps) {
  return internal::run_batch_norm(
      {input, residual, weight, bias, running_mean, running_var, {}, training, momentum, eps, true});
}

}  // namespace remat
