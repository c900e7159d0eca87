#include <remat/nn/module.h>

#include <remat/ops/common.h>
#include <remat/runtime/dry_scope.h>
#include <remat/runtime/transfer.h>

#include <absl/container/flat_hash_set.h>
#include <absl/strings/str_join.h>

namespace remat::nn {
namespace {

using namespace internal;

NamedTensors without_repeats(const NamedTensors& tensors) {
  absl::flat_hash_set<const TensorImpl*> seen;
  NamedTensors unique;
  for (const auto& [name, tensor] : tensors) {
    if (seen.insert(&impl_of(tensor)).second) unique.insert(name, tensor);
  }
  return unique;
}

// All the copies are made before any tensor changes.
class Conversion {
 public:
  template <class Convert>
  void add(const Tensor& tensor, Role role, ModuleId owner, Convert convert) {
    require_changeable("Module::to", storage_of(tensor));
    const NoGradGuard no_grad;
    const Tensor converted = convert(tensor);
    if (converted.is_same(tensor)) return;
    end_lineage(converted, role, owner);
    changes_.emplace_back(tensor, converted);
  }

  template <class Convert>
  void add_parameters(const Tensors& parameters, Convert convert) {
    for (const Tensor& parameter : parameters) {
      add(parameter, Role::kParameter, impl_of(parameter).owner, convert);
      if (parameter.grad().defined()) add(parameter.grad(), Role::kGradient, impl_of(parameter).owner, convert);
    }
  }

  void apply() const {
    for (const auto& [tensor, converted] : changes_) set_data(tensor, converted);
  }

 private:
  std::vector<std::pair<Tensor, Tensor>> changes_;
};

// A tensor that is shared belongs to the first module that registers it.
void adopt(const Tensor& tensor, Role role, ModuleId module) {
  ModuleId& owner = impl_of(tensor).owner;
  if (owner == kNoModule) owner = module;
  end_lineage(tensor, role, owner);
}

std::string list_of(const char* heading, std::vector<std::string> keys) {
  constexpr size_t kListed = 5;
  if (keys.empty()) return "";
  const size_t unlisted = keys.size() - std::min(keys.size(), kListed);
  keys.resize(keys.size() - unlisted);
  return concat("; ", heading, ": ", absl::StrJoin(keys, ", "), unlisted > 0 ? concat(" and ", unlisted, " more") : "");
}

}  // namespace

Tensor Module::forward(const Tensor& /*input*/) { fail("this module does not override forward(const Tensor&)"); }

std::string Module::name() const {
  tag_.set_class(typeid(*this));
  return tag_.type();
}

void Module::gather(const std::string& prefix, bool parameters, bool buffers, NamedTensors& into) const {
  for (const auto& [name, tensor] : parameters_) {
    if (parameters) into.insert(prefix + name, tensor);
  }
  for (const auto& [name, tensor] : buffers_) {
    if (buffers) into.insert(prefix + name, tensor);
  }
  for (const auto& [name, child] : children_) child->gather(prefix + name + ".", parameters, buffers, into);
}

NamedTensors Module::named_parameters() const {
  NamedTensors all;
  gather("", true, false, all);
  return without_repeats(all);
}

NamedTensors Module::named_buffers() const {
  NamedTensors all;
  gather("", false, true, all);
  return without_repeats(all);
}

NamedTensors Module::state_dict() const {
  NamedTensors all;
  gather("", true, true, all);
  return all;
}

LoadReport Module::load_state_dict(const NamedTensors& state, const LoadOptions& options) {
  const NamedTensors own = state_dict();
  LoadReport report;
  std::vector<std::string> wrong_shapes;
  NamedTensors fitting;
  absl::flat_hash_set<const TensorImpl*> named;
  for (const auto& [name, source] : state) {
    if (!own.contains(name)) {
      report.unexpected_keys.push_back(name);
      continue;
    }
    named.insert(&impl_of(own[name]));
    if (source.sizes() == own[name].sizes()) {
      fitting.insert(name, own[name]);
    } else {
      report.mismatched_keys.push_back(name);
      wrong_shapes.push_back(concat(name, " has shape ", source.sizes(), ", but the model's has ", own[name].sizes()));
    }
  }
  for (const auto& [name, target] : own) {
    if (!named.contains(&impl_of(target))) report.missing_keys.push_back(name);
  }
  const std::string faults = list_of("missing keys", report.missing_keys) +
                             list_of("unexpected keys", report.unexpected_keys) + list_of("wrong shapes", wrong_shapes);
  require(faults.empty() || !options.strict, "the weights do not fit the model", faults);

  const NoGradGuard no_grad;
  Tensors sources;
  for (const auto& [name, target] : fitting) {
    require(spec_of(target).is_dense(), "cannot load into ", name, ", which is a strided view");
    sources.push_back(with_spec(state[name].to(kCPU), dense_like(spec_of(target), target.dtype())));
  }
  overwrite_all(fitting.values(), sources);
  return report;
}

void Module::to(Device device) {
  tag_.set_class(typeid(*this));
  const auto move = [&](const Tensor& tensor) { return tensor.to(device); };
  Conversion conversion;
  conversion.add_parameters(parameters(), move);
  for (const Tensor& buffer : buffers()) conversion.add(buffer, Role::kBuffer, impl_of(buffer).owner, move);
  conversion.apply();
}

void Module::to(DType dtype) {
  require(is_floating_point(dtype), "Module::to: parameters can only become a floating dtype, got ", dtype);
  Conversion conversion;
  conversion.add_parameters(
      parameters(), [&](const Tensor& tensor) { return tensor.is_floating_point() ? tensor.to(dtype) : tensor; });
  conversion.apply();
}

void Module::train(bool on) {
  training_ = on;
  for (const auto& child : children_) child.value()->train(on);
}

void Module::zero_grad() const {
  for (const Tensor& parameter : parameters()) {
    require_changeable("zero_grad", storage_of(parameter));
    parameter.mutable_grad() = {};
  }
}

void Module::requires_grad_(bool requires_grad) const {
  for (const Tensor& parameter : parameters()) {
    if (parameter.is_floating_point()) parameter.requires_grad_(requires_grad);
  }
}

Tensor Module::register_parameter(const std::string& name, const Tensor& tensor, bool requires_grad) {
  require_new_name(name);
  if (!tensor.defined()) return tensor;
  require(tensor.is_leaf(), "the parameter \"", name, "\" must be a leaf tensor; use detach()");
  adopt(tensor, Role::kParameter, tag_.id());
  return parameters_.insert(name, tensor.requires_grad_(requires_grad));
}

Tensor Module::register_buffer(const std::string& name, const Tensor& tensor) {
  require_new_name(name);
  if (!tensor.defined()) return tensor;
  adopt(tensor, Role::kBuffer, tag_.id());
  return buffers_.insert(name, tensor);
}

void Module::add_child(const std::string& name, std::shared_ptr<Module> child) {
  require_new_name(name);
  require(child != nullptr && child.get() != this, "the module \"", name, "\" is null, or is its own parent");
  const Module& added = *child;
  added.tag_.set_class(typeid(added));
  child->tag_.set_parent(tag_, name);
  children_.insert(name, std::move(child));
}

void Module::require_new_name(const std::string& name) const {
  require(!name.empty() && name.find('.') == std::string::npos, "the name \"", name, "\" is empty or has a dot");
  require(!parameters_.contains(name) && !buffers_.contains(name) && !children_.contains(name), "the name \"", name,
          "\" is taken already in this module");
}

}  // namespace remat::nn
