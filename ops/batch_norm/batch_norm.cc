// The statistics are an op of their own, with a tiny result. An evicted output is so recomputed in one pass, from the
// statistics that were saved.
#include <remat/ops/batch_norm/batch_norm.h>

#include <remat/ops/batch_norm/kernels.h>
#include <remat/ops/common.h>

namespace remat {
namespace internal {
namespace {

StripGrid grid_of(const Spec& x, bool on_cuda) { return {x.numel() / x.sizes[1], x.sizes[1], x.dtype, on_cuda}; }

Spec channels_innermost(const Dims& sizes, DType dtype) { return dense_along(sizes, 1, dtype); }

template <class Visit>
void visit_kernel_kind(const Spec& x, Epilogue epilogue, Visit visit) {
  visit_channel_packs(x.dtype, x.sizes[1], [&](auto pack) {
    if (epilogue == Epilogue::kNone) visit(pack, std::integral_constant<Epilogue, Epilogue::kNone>{});
    if (epilogue == Epilogue::kRelu) visit(pack, std::integral_constant<Epilogue, Epilogue::kRelu>{});
    if (epilogue == Epilogue::kAddRelu) visit(pack, std::integral_constant<Epilogue, Epilogue::kAddRelu>{});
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
NormParameters parameters_of(const Launch& launch) {
  return {launch.inputs[1].as<float>(), launch.inputs[2].as<float>(), launch.inputs[3].as<float>(),
          launch.inputs[0]->sizes[1]};
}

// Then the residual. It gives the result and, with a residual, the mask.
class Normalize final : public Op {
 public:
  explicit Normalize(Epilogue epilogue) : epilogue_(epilogue) {}

  const char* name() const override {
    return epilogue_ == Epilogue::kNone   ? "batch_norm"
           : epilogue_ == Epilogue::kRelu ? "batch_norm_relu"
                                          : "batch_norm_add_relu";
  }

  Specs outputs(std::span<const Spec> inputs) const override {
    const Spec& x = inputs[0];
    Specs specs{channels_innermost(x.sizes, x.dtype)};
    if (epilogue_ == Epilogue::kAddRelu) {
      specs.push_back(contiguous_spec(x.numel() / channel_pack_width(x.dtype, x.sizes[1]), kUInt8));
    }
    return specs;
  }

  void run(const Launch& launch) const override {
    const Operand& x = launch.inputs[0];
    uint8_t* mask = epilogue_ == Epilogue::kAddRelu ? launch.outputs[1].as<uint8_t>() : nullptr;
    visit_kernel_kind(*x.spec, epilogue_, [&](auto pack, auto epilogue) {
      using T = typename decltype(pack)::Element;
      for_each_strip(launch, grid_of(*x.spec, launch.on_cuda),
                     NormalizeKernel<T, decltype(pack)::kWidth, decltype(epilogue)::value>{
                         parameters_of(launch), x.as<T>(), launch.inputs[4].as<T>(), launch.outputs[0].as<T>(), mask});
    });
  }

 private:
  Epilogue epilogue_;
};

// Then the result's gradient and the mask. It gives the gradients of the weight and the bias and, if either is wanted,
// those of the input and the residual.
class NormalizeBackward final : public Op {
 public:
  NormalizeBackward(Epilogue epilogue, bool training, bool reaches_inputs)
      : epilogue_(epilogue), training_(training), reaches_inputs_(reaches_inputs) {}

  const char* name() const override { return "batch_norm_backward"; }
  uint64_t variant() const override { return static_cast<uint64_t>(epilogue_); }

  Specs outputs(std::span<const Spec> inputs) const override {
    Specs specs(2, contiguous_spec(inputs[0].sizes[1], kFloat32));
    const size_t large = !reaches_inputs_ ? 0 : epilogue_ == Epilogue::kAddRelu ? 2 : 1;
    specs.insert(specs.end(), large, channels_innermost(inputs[0].sizes, inputs[0].dtype));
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
    visit_kernel_kind(*x.spec, epilogue_, [&](auto pack, auto epilogue) {
      using T = typename decltype(pack)::Element;
      constexpr int kWidth = decltype(pack)::kWidth;
      constexpr Epilogue kEpilogue = decltype(epilogue)::value;
      const GradientSource<T, kWidth, kEpilogue> source{parameters_of(launch), x.as<T>(), launch.inputs[4].as<T>(),
                                                        launch.inputs[5].as<uint8_t>()};
      for_each_strip(launch, grid, GradientSumsKernel<T, kWidth, kEpilogue>{source}, partials);
      for_each_row(launch, grid.channels, grid.parts,
                   FinishGradientSumsKernel{partials, grid, source.parameters.statistics, weight_grad, bias_grad});
      if (!reaches_inputs_) return;
      for_each_strip(
          launch, grid,
          InputGradientKernel<T, kWidth, kEpilogue>{source, weight_grad, bias_grad, row_share,
                                                    launch.outputs[2].as<T>(), launch.outputs.back().as<T>()});
    });
  }

 private:
  Epilogue epilogue_;
  bool training_;
  bool reaches_inputs_;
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

}  // namespace

Tensor run_batch_norm(const BatchNormCall& call) {
  validate(call);
  const Spec layout = channels_innermost(call.input.sizes(), call.input.dtype());
  const Tensor x = with_spec(call.input, layout);
  const Tensor residual = call.residual.defined() ? with_spec(call.residual, layout) : Tensor();
  const Tensor weight = as_float_vector(call.weight);
  const Tensor bias = as_float_vector(call.bias);

  const OpPtr measure = std::make_shared<Statistics>(call);
  const Tensor statistics =
      x.numel() == 0  ? zeros({2, x.size(1)}, {.device = x.device()})
      : call.training ? execute(measure, {x}, {call.running_mean, call.running_var, call.num_batches_tracked})[0]
                      : execute(measure, {call.running_mean, call.running_var})[0];
  const Epilogue epilogue = residual.defined() ? Epilogue::kAddRelu : call.relu ? Epilogue::kRelu : Epilogue::kNone;
  const Results results = execute(std::make_shared<Normalize>(epilogue), {x, statistics, weight, bias, residual});
  if (!wants_gradient({weight, bias, x, residual})) return results[0];

  const Tensor mask = residual.defined() ? results[1] : Tensor();
  attach_gradient(
      results[0], "batch_norm", {weight, bias, x, residual},
      {x, statistics, weight, epilogue == Epilogue::kRelu ? bias : Tensor(), mask},
      [epilogue, training = call.training](const Backward& b) {
        const Tensor grad = with_spec(b.grad, channels_innermost(b.grad.sizes(), b.grad.dtype()));
        const OpPtr op = std::make_shared<NormalizeBackward>(epilogue, training, b.needs(2) || b.needs(3));
        const Results made = execute(op, {b.saved[0], b.saved[1], b.saved[2], b.saved[3], grad, b.saved[4]});
        Tensors grads(made.begin(), made.end());
        grads.resize(4);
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
