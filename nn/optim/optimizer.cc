#include <remat/nn/optim/optimizer.h>

#include <remat/nn/optim/rate_chain.h>
#include <remat/nn/optim/sharding.h>
#include <remat/ops/common.h>

#include <absl/container/flat_hash_set.h>
#include <absl/strings/str_join.h>

namespace remat::optim {
namespace {

using namespace internal;

constexpr const char* kGroupsKey = "param_groups";

// State of its parameter's shape also has its layout.
Spec state_spec(const Tensor& parameter, const StateShape& shape) {
  return shape.sizes == parameter.sizes() ? dense_like(spec_of(parameter), shape.dtype)
                                          : contiguous_spec(shape.sizes, shape.dtype);
}

// With the device, the layout and the dtype that it now needs. Each may have changed since the last step.
Tensor as_state_of(const Tensor& parameter, const StateShape& shape, const Tensor& tensor) {
  Tensor state = with_spec(tensor.to(parameter.device()), state_spec(parameter, shape));
  end_lineage(state, Role::kOptimizerState, impl_of(parameter).owner);
  return state;
}

bool has_all(const NamedTensors& tensors, const std::vector<StateShape>& shapes) {
  return std::ranges::all_of(shapes, [&](const StateShape& shape) { return tensors.contains(shape.name); });
}

}  // namespace

Optimizer::Optimizer(ParamGroups groups, AnyOptions defaults) : defaults_(std::move(defaults)) {
  for (OptimizerParamGroup& group : groups) add_param_group(std::move(group));
  require(!parameters_.empty(), "an optimizer needs at least one parameter");
}

void Optimizer::add_param_group(OptimizerParamGroup group) {
  if (!group.has_options()) group.options_ = defaults_;
  require(group.options_.has_type_of(defaults_), "the options of parameter group ", groups_.size(),
          " are those of another kind of optimizer");
  absl::flat_hash_set<const TensorImpl*> seen;
  for (const Tensor& parameter : parameters_) seen.insert(&impl_of(parameter));
  for (const Tensor& parameter : group.params()) {
    require(parameter.is_leaf(), "an optimizer can only update leaf tensors; call requires_grad_() after to()");
    require(seen.insert(&impl_of(parameter)).second, "a parameter of shape ", parameter.sizes(),
            " was given to the optimizer twice");
  }
  parameters_.insert(parameters_.end(), group.params().begin(), group.params().end());
  states_.resize(parameters_.size(), {groups_.size()});
  groups_.push_back(std::move(group));
  if (const std::shared_ptr<RateChain> chain = RateChain::find(*this)) chain->follow_groups();
}

std::vector<StateShape> Optimizer::checked_shapes(size_t parameter) const {
  std::vector<StateShape> shapes = state_shapes(parameters_[parameter], groups_[states_[parameter].group]);
  for (const StateShape& shape : shapes) {
    require(shape.name != "step", "an optimizer's state cannot be named \"step\"; ParamUpdate::step has the count");
  }
  return shapes;
}

void Optimizer::prepare_state(size_t parameter) {
  const Tensor& owner = parameters_[parameter];
  State& state = states_[parameter];
  const std::vector<StateShape> shapes = checked_shapes(parameter);
  // As when SGD is given a momentum in mid-run: the count starts again with the state.
  if (!has_all(state.tensors, shapes)) {
    state = {state.group};
    for (const StateShape& shape : shapes) {
      state.tensors.insert(shape.name,
                           as_state_of(owner, shape, full_with_spec(state_spec(owner, shape), owner.device(), 0)));
    }
  }
  for (const StateShape& shape : shapes) {
    const Tensor& tensor = state.tensors[shape.name];
    if (tensor.device() != owner.device() || tensor.dtype() != shape.dtype)
      state.tensors.insert_or_assign(shape.name, as_state_of(owner, shape, tensor));
  }
}

void Optimizer::step() {
  const NoGradGuard no_grad;
  const OriginScope scope({kNoModule, Pass::kUpdate});
  std::vector<ParamUpdate> updates;
  std::vector<State*> stepped;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    const Tensor& parameter = parameters_[i];
    const Tensor grad = parameter.grad();
    if (!grad.defined()) continue;
    require_updatable(parameter);
    require(grad.sizes() == parameter.sizes(), "a gradient of shape ", grad.sizes(),
            " does not go with a parameter of shape ", parameter.sizes());
    require_changeable("Optimizer::step", storage_of(parameter));
    if (!Sharding::keeps(*this, i)) continue;
    prepare_state(i);
    State& state = states_[i];
    updates.push_back({parameter, grad, state.tensors, groups_[state.group], state.step + 1});
    stepped.push_back(&state);
  }
  update(updates);
  for (State* state : stepped) ++state->step;
  if (sharding_) sharding_->share_updates(*this);
}

void Optimizer::zero_grad(bool set_to_none) const {
  for (const Tensor& parameter : parameters_) {
    require_changeable("zero_grad", storage_of(parameter));
    Tensor& grad = parameter.mutable_grad();
    grad = set_to_none || !grad.defined() ? Tensor() : grad.zero_();
  }
}

std::vector<int64_t> Optimizer::group_sizes() const {
  std::vector<int64_t> sizes(groups_.size());
  for (const State& state : states_) ++sizes[state.group];
  return sizes;
}

NamedTensors Optimizer::state_dict() const {
  NamedTensors all;
  if (groups_.size() > 1) all.insert(kGroupsKey, tensor(group_sizes()));
  for (size_t i = 0; i < states_.size(); ++i) {
    const State& state = states_[i];
    const std::vector<StateShape> shapes = checked_shapes(i);
    if (state.step == 0 || !has_all(state.tensors, shapes)) continue;
    all.insert(concat(i, ".step"), full({}, state.step));
    for (const StateShape& shape : shapes) all.insert(concat(i, ".", shape.name), state.tensors[shape.name]);
  }
  return all;
}

void Optimizer::load_state_dict(const NamedTensors& state) {
  const NoGradGuard no_grad;
  // State goes by position, so other groups would hand it to the wrong parameters.
  if (const Tensor* saved = state.find(kGroupsKey)) {
    const std::vector<int64_t> sizes = saved->to_vector<int64_t>();
    require(sizes == group_sizes(), "the state does not fit the optimizer: its groups have ",
            absl::StrJoin(sizes, ", ").substr(0, 200), " parameters, not ", absl::StrJoin(group_sizes(), ", "));
  } else {
    require(groups_.size() == 1 || state.size() == 0,
            "the state does not fit the optimizer: it has one parameter group, not ", groups_.size());
  }
  absl::flat_hash_set<std::string> used{kGroupsKey};
  const auto take = [&](const std::string& key, const Dims& sizes) {
    require(state.contains(key), "the state does not fit the optimizer: it lacks ", key);
    require(state[key].sizes() == sizes, "the state does not fit the optimizer: ", key, " has shape ",
            state[key].sizes(), ", not ", sizes);
    used.insert(key);
    return state[key];
  };
  std::vector<State> loaded(parameters_.size());
  for (size_t i = 0; i < loaded.size(); ++i) {
    loaded[i].group = states_[i].group;
    if (!state.contains(concat(i, ".step")) || !Sharding::keeps(*this, i)) continue;
    loaded[i].step = take(concat(i, ".step"), {}).to(kInt64).item<int64_t>();
    require(loaded[i].step > 0, "the optimizer's state has the step ", loaded[i].step, " for parameter ", i);
    // They wait on the host until the next step, so that old and new state never share the budget.
    for (const StateShape& shape : checked_shapes(i)) {
      const Tensor on_host = take(concat(i, ".", shape.name), shape.sizes).to(kCPU);
      loaded[i].tensors.insert(shape.name, copy_with_spec(on_host, state_spec(parameters_[i], shape)));
    }
  }
  for (const auto& item : state) {
    require(used.contains(item.key()) || !Sharding::keeps(*this, item.key()),
            "the state does not fit the optimizer: it has the unexpected key ", item.key());
  }
  states_ = std::move(loaded);
}

}  // namespace remat::optim
