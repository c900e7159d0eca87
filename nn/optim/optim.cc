#include <remat/nn/optim/optim.h>

#include <remat/nn/optim/hyperparameters.h>
#include <remat/ops/common.h>
#include <remat/ops/optimizer/update.h>

#include <absl/container/flat_hash_set.h>

namespace remat::optim {
namespace {

using namespace internal;

// With the parameter's device and layout, which both may have changed since the last step.
Tensor as_state_of(const Tensor& parameter, const Tensor& tensor) {
  Tensor state = with_spec(tensor.to(parameter.device()), dense_like(spec_of(parameter), kFloat32));
  end_lineage(state, Role::kOptimizerState, impl_of(parameter).owner);
  return state;
}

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
  return {options.lr, beta1, beta2, options.eps, options.weight_decay, kDecoupled};
}

}  // namespace

Optimizer::Optimizer(std::vector<Tensor> parameters) : parameters_(std::move(parameters)), states_(parameters_.size()) {
  require(!parameters_.empty(), "an optimizer needs at least one parameter");
  absl::flat_hash_set<const TensorImpl*> seen;
  for (const Tensor& parameter : parameters_) {
    require(parameter.is_leaf(), "an optimizer can only update leaf tensors; call requires_grad_() after to()");
    require(seen.insert(&impl_of(parameter)).second, "a parameter of shape ", parameter.sizes(),
            " was given to the optimizer twice");
  }
}

void Optimizer::step() {
  const NoGradGuard no_grad;
  const OriginScope scope({kNoModule, Pass::kUpdate});
  const size_t moments = moment_names().size();
  std::vector<UpdateItem> items;
  std::vector<State*> stepped;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const Tensor& parameter = parameters_[i];
    const Tensor grad = parameter.grad();
    if (!grad.defined()) continue;
    require(parameter.dtype() == kFloat32 && spec_of(parameter).is_dense(),
            "an optimizer needs dense float32 parameters, got ", parameter.dtype(), " with shape ", parameter.sizes(),
            " and strides ", parameter.strides(), "; for bfloat16, use AutocastGuard");
    require(grad.sizes() == parameter.sizes(), "a gradient of shape ", grad.sizes(),
            " does not go with a parameter of shape ", parameter.sizes());
    require_changeable("Optimizer::step", storage_of(parameter));
    State& state = states_[i];
    if (state.moments.size() < moments) state = {};
    while (state.moments.size() < moments) state.moments.push_back(as_state_of(parameter, zeros_like(parameter)));
    for (Tensor& moment : state.moments) {
      if (moment.device() != parameter.device()) moment = as_state_of(parameter, moment);
    }
    items.push_back({parameter, with_spec(grad, dense_like(spec_of(parameter), kFloat32)),
                     moments > 0 ? state.moments[0] : Tensor(), moments > 1 ? state.moments[1] : Tensor(),
                     state.step + 1});
    stepped.push_back(&state);
  }
  update(items);
  for (State* state : stepped) ++state->step;
}

void Optimizer::zero_grad(bool set_to_none) const {
  for (const Tensor& parameter : parameters_) {
    require_changeable("zero_grad", storage_of(parameter));
    Tensor& grad = parameter.mutable_grad();
    grad = set_to_none || !grad.defined() ? Tensor() : grad.zero_();
  }
}

NamedTensors Optimizer::state_dict() const {
  const std::vector<const char*> names = moment_names();
  NamedTensors all;
  for (size_t i = 0; i < states_.size(); ++i) {
    const State& state = states_[i];
    if (state.step == 0 || state.moments.size() < names.size()) continue;
    all.insert(concat(i, ".step"), full({}, state.step));
    for (size_t k = 0; k < names.size(); ++k) all.insert(concat(i, ".", names[k]), state.moments[k]);
  }
  return all;
}

void Optimizer::load_state_dict(const NamedTensors& state) {
  const NoGradGuard no_grad;
  std::vector<State> loaded(parameters_.size());
  absl::flat_hash_set<std::string> used;
  const auto take = [&](const std::string& key, const Dims& sizes) {
    require(state.contains(key), "the state does not fit the optimizer: it lacks ", key);
    require(state[key].sizes() == sizes, "the state does not fit the optimizer: ", key, " has shape ",
            state[key].sizes(), ", not ", sizes);
    used.insert(key);
    return state[key];
  };
  for (size_t i = 0; i < loaded.size(); ++i) {
    if (!state.contains(concat(i, ".step"))) continue;
    loaded[i].step = take(concat(i, ".step"), {}).to(kInt64).item<int64_t>();
    require(loaded[i].step > 0, "the optimizer's state has the step ", loaded[i].step, " for parameter ", i);
    // They wait on the host until the next step, so that old and new state never share the budget.
    for (const char* name : moment_names()) {
      const Tensor moment = take(concat(i, ".", name), parameters_[i].sizes()).to(kCPU);
      loaded[i].moments.push_back(copy_with_spec(moment, dense_like(spec_of(parameters_[i]), kFloat32)));
    }
  }
  for (const auto& item : state) {
    require(used.contains(item.key()), "the state does not fit the optimizer: it has the unexpected key ", item.key());
  }
  states_ = std::move(loaded);
}

SGD::SGD(std::vector<Tensor> parameters, const SGDOptions& options)
    : Optimizer(std::move(parameters)), options_(options) {
  rule_of(options);
}
std::vector<const char*> SGD::moment_names() const {
  return options_.momentum == 0 ? std::vector<const char*>{} : std::vector{"momentum_buffer"};
}
void SGD::update(const std::vector<UpdateItem>& items) const { sgd_update(items, rule_of(options_)); }

Adam::Adam(std::vector<Tensor> parameters, const AdamOptions& options)
    : Optimizer(std::move(parameters)), options_(options) {
  rule_of(options);
}
std::vector<const char*> Adam::moment_names() const { return {"exp_avg", "exp_avg_sq"}; }
void Adam::update(const std::vector<UpdateItem>& items) const { adam_update(items, rule_of(options_)); }

AdamW::AdamW(std::vector<Tensor> parameters, const AdamWOptions& options)
    : Optimizer(std::move(parameters)), options_(options) {
  rule_of(options);
}
std::vector<const char*> AdamW::moment_names() const { return {"exp_avg", "exp_avg_sq"}; }
void AdamW::update(const std::vector<UpdateItem>& items) const { adam_update(items, rule_of(options_)); }

}  // namespace remat::optim
