#include <remat/nn/optim/optim.h>

#include <remat/nn/optim/hyperparameters.h>
#include <remat/ops/common.h>
#include <remat/ops/optimizer/update.h>

namespace remat::internal {
namespace {

using optim::AdamOptions;
using optim::AdamWOptions;
using optim::OptimizerParamGroup;
using optim::SGDOptions;

SgdRule rule_of(const SGDOptions& options) {
  finite_and_not_negative("SGD", "lr", options.lr);
  finite_and_not_negative("SGD", "momentum", options.momentum);
  finite_and_not_negative("SGD", "weight_decay", options.weight_decay);
  require_finite("SGD", "dampening", options.dampening);
  require(!options.nesterov || (options.momentum > 0 && options.dampening == 0),
          "SGD: nesterov needs a momentum and no dampening");
  return {static_cast<float>(options.lr), static_cast<float>(options.momentum), static_cast<float>(options.dampening),
          static_cast<float>(options.weight_decay), options.nesterov};
}

template <class Options>
AdamRule rule_of(const Options& options) {
  constexpr bool kDecoupled = std::is_same_v<Options, AdamWOptions>;
  const char* name = kDecoupled ? "AdamW" : "Adam";
  const auto [beta1, beta2] = options.betas;
  finite_and_not_negative(name, "lr", options.lr);
  finite_and_not_negative(name, "eps", options.eps);
  finite_and_not_negative(name, "weight_decay", options.weight_decay);
  require(beta1 >= 0 && beta1 < 1 && beta2 >= 0 && beta2 < 1, name, ": betas must be in [0, 1), got ", beta1, " and ",
          beta2);
  const DType moments = options.moment_dtype.value_or(kFloat32);
  require(moments == kFloat32 || moments == kBFloat16, name, ": moment_dtype must be float32 or bfloat16, got ",
          moments);
  return {options.lr, beta1, beta2, options.eps, options.weight_decay, kDecoupled};
}

template <class Options>
auto rules_of(const optim::Optimizer& optimizer) {
  std::vector<decltype(rule_of(Options{}))> rules;
  for (const OptimizerParamGroup& group : optimizer.param_groups()) rules.push_back(rule_of(group.options<Options>()));
  return rules;
}

// In the order of UpdateItem's moments.
std::vector<const char*> moment_names(const SGDOptions& options) {
  return options.momentum == 0 ? std::vector<const char*>{} : std::vector{"momentum_buffer"};
}

template <class Options>
std::vector<const char*> moment_names(const Options& /*adams*/) {
  return {"exp_avg", "exp_avg_sq"};
}

DType moment_dtype(const SGDOptions& /*options*/, const Tensor& /*parameter*/) { return kFloat32; }

template <class Options>
DType moment_dtype(const Options& options, const Tensor& parameter) {
  return options.moment_dtype.value_or(parameter.dtype());
}

}  // namespace

template <class Options>
void FusedOptimizer<Options>::require_valid_options() const {
  rules_of<Options>(*this);
}

template <class Options>
std::vector<optim::StateShape> FusedOptimizer<Options>::state_shapes(const Tensor& parameter,
                                                                     const OptimizerParamGroup& group) const {
  std::vector<optim::StateShape> shapes;
  const auto& options = group.options<Options>();
  for (const char* name : moment_names(options))
    shapes.push_back({name, parameter.sizes(), moment_dtype(options, parameter)});
  return shapes;
}

template <class Options>
void FusedOptimizer<Options>::require_updatable(const Tensor& parameter) const {
  constexpr bool kTakesBFloat16 = !std::is_same_v<Options, SGDOptions>;
  require((parameter.dtype() == kFloat32 || (kTakesBFloat16 && parameter.dtype() == kBFloat16)) &&
              spec_of(parameter).is_dense(),
          "this optimizer needs dense float32", kTakesBFloat16 ? " or bfloat16" : "", " parameters, got ",
          parameter.dtype(), " with shape ", parameter.sizes(), " and strides ", parameter.strides(),
          "; to compute in fewer bits, use AutocastGuard");
}

template <class Options>
void FusedOptimizer<Options>::update(std::span<const optim::ParamUpdate> updates) {
  std::vector<UpdateItem> items;
  size_t number = 0;
  for (const optim::ParamUpdate& each : updates) {
    while (!parameters()[number].is_same(each.parameter)) ++number;
    const std::vector<const char*> names = moment_names(each.group.options<Options>());
    const auto moment = [&](size_t i) { return i < names.size() ? each.state[names[i]] : Tensor(); };
    items.push_back({each.parameter, with_spec(each.grad, dense_like(spec_of(each.parameter), each.parameter.dtype())),
                     moment(0), moment(1), each.step, static_cast<size_t>(&each.group - param_groups().data()),
                     number});
  }
  if constexpr (std::is_same_v<Options, SGDOptions>) {
    sgd_update(items, rules_of<Options>(*this));
  } else {
    adam_update(items, rules_of<Options>(*this));
  }
}

template class FusedOptimizer<SGDOptions>;
template class FusedOptimizer<AdamOptions>;
template class FusedOptimizer<AdamWOptions>;

}  // namespace remat::internal
