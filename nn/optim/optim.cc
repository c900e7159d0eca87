#include <remat/nn/optim/optim.h>

#include <remat/nn/optim/hyperparameters.h>
#include <remat/ops/common.h>
#include <remat/ops/optimizer/update.h>

namespace remat::optim {
namespace {

using namespace internal;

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

template <class Options>
auto rules_of(const Optimizer& optimizer) {
  std::vector<decltype(rule_of(Options{}))> rules;
  for (const OptimizerParamGroup& group : optimizer.param_groups()) rules.push_back(rule_of(group.options<Options>()));
  return rules;
}

constexpr const char* kMomentum = "momentum_buffer";
constexpr const char* kMean = "exp_avg";
constexpr const char* kMeanSquare = "exp_avg_sq";

std::vector<StateShape> adam_state(const Tensor& parameter) {
  return {{kMean, parameter.sizes()}, {kMeanSquare, parameter.sizes()}};
}

void require_dense_float32(const Tensor& parameter) {
  require(parameter.dtype() == kFloat32 && spec_of(parameter).is_dense(),
          "an optimizer needs dense float32 parameters, got ", parameter.dtype(), " with shape ", parameter.sizes(),
          " and strides ", parameter.strides(), "; for bfloat16, use AutocastGuard");
}

// With no moments yet.
UpdateItem item_of(const Optimizer& optimizer, const ParamUpdate& update) {
  return {.parameter = update.parameter,
          .grad = with_spec(update.grad, dense_like(spec_of(update.parameter), kFloat32)),
          .step = update.step,
          .rule = static_cast<size_t>(&update.group - optimizer.param_groups().data())};
}

template <class Options>
void update_by_adam(const Optimizer& optimizer, std::span<const ParamUpdate> updates) {
  std::vector<UpdateItem> items;
  for (const ParamUpdate& update : updates) {
    UpdateItem& item = items.emplace_back(item_of(optimizer, update));
    item.first_moment = update.state[kMean];
    item.second_moment = update.state[kMeanSquare];
  }
  adam_update(items, rules_of<Options>(optimizer));
}

}  // namespace

SGD::SGD(std::vector<Tensor> parameters, const SGDOptions& options)
    : SGD(ParamGroups{std::move(parameters)}, options) {}
void SGD::require_valid_options() const { rules_of<SGDOptions>(*this); }
void SGD::require_updatable(const Tensor& parameter) const { require_dense_float32(parameter); }

std::vector<StateShape> SGD::state_shapes(const Tensor& parameter, const OptimizerParamGroup& group) const {
  if (group.options<SGDOptions>().momentum == 0) return {};
  return {{kMomentum, parameter.sizes()}};
}

void SGD::update(std::span<const ParamUpdate> updates) {
  std::vector<UpdateItem> items;
  for (const ParamUpdate& update : updates) {
    UpdateItem& item = items.emplace_back(item_of(*this, update));
    if (update.group.options<SGDOptions>().momentum != 0) item.first_moment = update.state[kMomentum];
  }
  sgd_update(items, rules_of<SGDOptions>(*this));
}

Adam::Adam(std::vector<Tensor> parameters, const AdamOptions& options)
    : Adam(ParamGroups{std::move(parameters)}, options) {}
void Adam::require_valid_options() const { rules_of<AdamOptions>(*this); }
void Adam::require_updatable(const Tensor& parameter) const { require_dense_float32(parameter); }
std::vector<StateShape> Adam::state_shapes(const Tensor& parameter, const OptimizerParamGroup& /*group*/) const {
  return adam_state(parameter);
}
void Adam::update(std::span<const ParamUpdate> updates) { update_by_adam<AdamOptions>(*this, updates); }

AdamW::AdamW(std::vector<Tensor> parameters, const AdamWOptions& options)
    : AdamW(ParamGroups{std::move(parameters)}, options) {}
void AdamW::require_valid_options() const { rules_of<AdamWOptions>(*this); }
void AdamW::require_updatable(const Tensor& parameter) const { require_dense_float32(parameter); }
std::vector<StateShape> AdamW::state_shapes(const Tensor& parameter, const OptimizerParamGroup& /*group*/) const {
  return adam_state(parameter);
}
void AdamW::update(std::span<const ParamUpdate> updates) { update_by_adam<AdamWOptions>(*this, updates); }

}  // namespace remat::optim
