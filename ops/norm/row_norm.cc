#include <remat/ops/common.h>
#include <remat/ops/norm/row_norm_kernels.h>

#include <cfloat>

namespace remat {
namespace internal {
namespace {

struct RowNormKind {
  int64_t columns;
  bool centres;
  float eps;
  DType result;  // the input's, or the input is float32

  template <class In>
  NormedRows<In> rows(const Launch& launch, const Operand& spreads) const {
    return {launch.inputs[0].as<In>(), launch.inputs[1].as<float>(), spreads.as<Spread>(), columns, centres};
  }

  // Calls visit(the input's pack, the result's element).
  template <class Visit>
  void visit(DType input, Visit visit) const {
    visit_channel_packs(input, columns, [&](auto pack) {
      using In = typename decltype(pack)::Element;
      if constexpr (std::is_same_v<In, float>) {
        visit_floating(result, [&](auto out) { visit(pack, out); });
      } else {
        visit(pack, In{});
      }
    });
  }
};

// The inputs of all three ops begin with x and the weight. This one then takes the bias, and gives the rows' spreads
// too.
class RowNorm final : public Op {
 public:
  explicit RowNorm(const RowNormKind& kind) : kind_(kind) {}
  const char* name() const override { return kind_.centres ? "layer_norm" : "rms_norm"; }
  Specs outputs(std::span<const Spec> inputs) const override {
    return {contiguous_spec(inputs[0].sizes, kind_.result),
            contiguous_spec({inputs[0].numel() / kind_.columns, 2}, kFloat32)};
  }

  void run(const Launch& launch) const override {
    kind_.visit(launch.inputs[0]->dtype, [&](auto pack, auto result) {
      using In = typename decltype(pack)::Element;
      using Out = decltype(result);
      for_each_row(launch, launch.outputs[1]->sizes[0], kind_.columns,
                   RowNormKernel<In, Out, decltype(pack)::kWidth>{kind_.rows<In>(launch, launch.outputs[1]),
                                                                  launch.inputs[2].as<float>(), kind_.eps,
                                                                  launch.outputs[0].as<Out>()});
    });
  }

 private:
  RowNormKind kind_;
};

// Then the spreads, the result's gradient, and an optional addend.
class RowNormInputGradient final : public Op {
 public:
  explicit RowNormInputGradient(const RowNormKind& kind) : kind_(kind) {}
  const char* name() const override { return kind_.centres ? "layer_norm_input_grad" : "rms_norm_input_grad"; }
  Specs outputs(std::span<const Spec> inputs) const override {
    return {contiguous_spec(inputs[0].sizes, inputs[0].dtype)};
  }

  void run(const Launch& launch) const override {
    kind_.visit(launch.inputs[0]->dtype, [&](auto pack, auto result) {
      using In = typename decltype(pack)::Element;
      using Out = decltype(result);
      for_each_row(launch, launch.inputs[2]->sizes[0], kind_.columns,
                   RowNormInputGradientKernel<In, Out, decltype(pack)::kWidth>{
                       kind_.rows<In>(launch, launch.inputs[2]), launch.inputs[3].as<Out>(), launch.inputs[4].as<In>(),
                       launch.outputs[0].as<In>()});
    });
  }

 private:
  RowNormKind kind_;
};

// Then the spreads and the result's gradient. It gives the gradients of the weight and the bias.
class RowNormParameterGradients final : public Op {
 public:
  RowNormParameterGradients(const RowNormKind& kind, const Dims& sizes) : kind_(kind), sizes_(sizes) {}
  const char* name() const override { return kind_.centres ? "layer_norm_weight_grad" : "rms_norm_weight_grad"; }
  Specs outputs(std::span<const Spec> /*inputs*/) const override { return Specs(2, contiguous_spec(sizes_, kFloat32)); }
  Preparation prepare(const Problem& problem) const override {
    return {grid(problem.inputs[0], problem.on_cuda).partials_bytes()};
  }

  void run(const Launch& launch) const override {
    const StripGrid strips = grid(*launch.inputs[0].spec, launch.on_cuda);
    auto* partials = reinterpret_cast<float*>(launch.workspace);
    kind_.visit(launch.inputs[0]->dtype, [&](auto pack, auto result) {
      using In = typename decltype(pack)::Element;
      using Out = decltype(result);
      for_each_strip(launch, strips,
                     RowNormParameterSumsKernel<In, Out, decltype(pack)::kWidth>{
                         kind_.rows<In>(launch, launch.inputs[2]), launch.inputs[3].as<Out>(), kind_.columns},
                     partials);
    });
    finish_strip_sums(launch, strips, partials, launch.outputs[0].as<float>(), launch.outputs[1].as<float>());
  }

 private:
  StripGrid grid(const Spec& x, bool on_cuda) const {
    return {x.numel() / kind_.columns, kind_.columns, x.dtype, on_cuda};
  }

  RowNormKind kind_;
  Dims sizes_;
};

Tensor row_norm(const Tensor& input, const Dims& shape, const Tensor& weight, const Tensor& bias, bool centres,
                double eps, std::optional<DType> dtype) {
  const char* name = centres ? "layer_norm" : "rms_norm";
  require_same_device(name, {input, weight, bias});
  require_floating(name, input);
  const Dims& sizes = input.sizes();
  require(!shape.empty() && shape.size() <= sizes.size() &&
              std::equal(shape.begin(), shape.end(), sizes.end() - shape.size()) &&
              contiguous_spec(shape, kFloat32).numel() > 0,
          name, ": normalized_shape ", shape, " is empty, or is not the end of the input's shape ", sizes);
  for (const Tensor& parameter : {weight, bias}) {
    if (!parameter.defined()) continue;
    require(parameter.sizes() == shape, name, ": a parameter of shape ", parameter.sizes(),
            " does not go with normalized_shape ", shape);
  }
  const RowNormKind kind{contiguous_spec(shape, kFloat32).numel(), centres, static_cast<float>(eps),
                         dtype.value_or(input.dtype())};
  require(is_floating_point(kind.result), name, ": the result must be floating, got ", kind.result);

  const Tensor x = as_contiguous(kind.result == input.dtype() ? input : input.to(kFloat32));
  const Tensor scale = as_float_vector(weight);
  const Tensor shift = as_float_vector(bias);
  const Results results = execute(std::make_shared<RowNorm>(kind), {x, scale, shift});
  if (!wants_gradient({x, scale, shift})) return results[0];
  attach_gradient(results[0], name, {x, scale, shift}, {x, scale, results[1]}, [kind, shape](const Backward& b) {
    const Tensor grad = as_contiguous(b.grad);
    Tensors grads(3);
    if (b.needs(1) || b.needs(2)) {
      const Results sums =
          execute(std::make_shared<RowNormParameterGradients>(kind, shape), {b.saved[0], {}, b.saved[2], grad});
      std::copy(sums.begin(), sums.end(), grads.begin() + 1);
    }
    if (b.needs(0)) {
      const Tensor gathered = b.take_gathered(0);
      grads[0] = execute(
          std::make_shared<RowNormInputGradient>(kind),
          {b.saved[0], b.saved[1], b.saved[2], grad, gathered.defined() ? as_contiguous(gathered) : gathered})[0];
    }
    return grads;
  });
  return results[0];
}

}  // namespace
}  // namespace internal

Tensor layer_norm(const Tensor& input, const Dims& normalized_shape, const Tensor& weight, const Tensor& bias,
                  double eps, std::optional<DType> dtype) {
  return internal::row_norm(input, normalized_shape, weight, bias, true, eps, dtype);
}

Tensor rms_norm(const Tensor& input, const Dims& normalized_shape, const Tensor& weight, std::optional<double> eps,
                std::optional<DType> dtype) {
  return internal::row_norm(input, normalized_shape, weight, {}, false, eps.value_or(FLT_EPSILON), dtype);
}

}  // namespace remat
