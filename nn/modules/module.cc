#include <remat/nn/modules/module.h>

#include <remat/base/check.h>
#include <remat/nn/modules/build_guard.h>
#include <remat/ops/common.h>

#include <absl/container/flat_hash_set.h>

namespace remat {

std::vector<internal::NamedSlot> internal::slots_of(const nn::Module& module) {
  std::vector<NamedSlot> slots;
  module.gather("", slots);
  return slots;
}

namespace nn {
namespace {

using namespace internal;

using Kind = TensorSlot::Kind;

NamedTensors without_repeats(const std::vector<NamedSlot>& slots, bool parameters) {
  absl::flat_hash_set<const TensorImpl*> seen;
  NamedTensors unique;
  for (const NamedSlot& slot : slots) {
    if (!slot.tensor.defined() || slot.is_parameter() != parameters) continue;
    if (seen.insert(&impl_of(slot.tensor)).second) unique.insert(slot.name, slot.tensor);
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
  const BuildOptions& wanted = build_options();
  if (wanted.device || wanted.dtype) {
    const bool takes_dtype = role == Role::kParameter && tensor.is_floating_point() && wanted.dtype;
    Conversion conversion;
    conversion.add(tensor, role, owner, [&](const Tensor& given) {
      return given.to(wanted.device.value_or(given.device()), takes_dtype ? *wanted.dtype : given.dtype());
    });
    conversion.apply();
  }
  end_lineage(tensor, role, owner);
}

}  // namespace

Tensor Module::forward(const Tensor& /*input*/) { fail("this module does not override forward(const Tensor&)"); }

std::string Module::name() const {
  tag_.set_class(typeid(*this));
  return tag_.type();
}

void Module::gather(const std::string& prefix, std::vector<NamedSlot>& into) const {
  for (const bool parameters : {true, false}) {
    for (const auto& [name, slot] : slots_) {
      if ((slot.kind() == Kind::kParameter) != parameters) continue;
      const Tensor tensor = slot.tensor(tag_.id());
      if (tensor.defined() || slot.began_defined()) into.push_back({prefix + name, slot.kind(), tensor, slot.first()});
    }
  }
  for (const auto& [name, child] : children_) {
    // Nothing can call it any more, yet it would be trained and saved in place of the module that is called.
    if (child.use_count() == 1 && child->lost_a_holder_.exchange(false)) {
      internal::warn(internal::concat("another module was assigned over \"", prefix, name,
                                      "\", but the old one is still the registered one; use replace_module()"));
    }
    child->gather(prefix + name + ".", into);
  }
}

NamedModules Module::named_modules(const std::string& name_prefix, bool include_self) const {
  NamedModules all;
  // Modules may live on the stack, so this pointer has no owner.
  if (include_self) all.insert(name_prefix, {std::shared_ptr<Module>(), const_cast<Module*>(this)});
  absl::flat_hash_set<const Module*> seen{this};
  const auto add_children = [&](const auto& self, const Module& parent, const std::string& path) -> void {
    for (const auto& [name, child] : parent.children_) {
      if (!seen.insert(child.get()).second) continue;
      const std::string child_path = path.empty() ? name : concat(path, ".", name);
      all.insert(child_path, child);
      self(self, *child, child_path);
    }
  };
  add_children(add_children, *this, name_prefix);
  return all;
}

void Module::apply(const std::function<void(Module&)>& function) {
  for (const std::shared_ptr<Module>& module : modules()) function(*module);
}

void Module::apply(const std::function<void(const std::string&, Module&)>& function, const std::string& name_prefix) {
  for (const auto& [name, module] : named_modules(name_prefix)) function(name, *module);
}

NamedTensors Module::named_parameters() const { return without_repeats(slots_of(*this), true); }
NamedTensors Module::named_buffers() const { return without_repeats(slots_of(*this), false); }

NamedTensors Module::state_dict() const {
  NamedTensors all;
  for (const NamedSlot& slot : slots_of(*this)) {
    if (slot.tensor.defined()) all.insert(slot.name, slot.tensor);
  }
  return all;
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
  add_slot(name, Kind::kParameter, tensor, nullptr);
  return tensor.defined() ? tensor.requires_grad_(requires_grad) : tensor;
}

Tensor Module::register_buffer(const std::string& name, const Tensor& tensor) {
  add_slot(name, Kind::kBuffer, tensor, nullptr);
  return tensor;
}

void Module::bind_parameter(const std::string& name, Tensor& member, const Tensor& tensor, bool requires_grad) {
  add_slot(name, Kind::kParameter, tensor, &member);
  member = tensor.defined() ? tensor.requires_grad_(requires_grad) : tensor;
}

void Module::bind_buffer(const std::string& name, Tensor& member, const Tensor& tensor, bool is_optional) {
  add_slot(name, is_optional ? Kind::kOptionalBuffer : Kind::kBuffer, tensor, &member);
  member = tensor;
}

void Module::add_slot(const std::string& name, Kind kind, const Tensor& tensor, const Tensor* member) {
  require_new_name(name);
  if (tensor.defined()) {
    const bool is_parameter = kind == Kind::kParameter;
    require(!is_parameter || tensor.is_leaf(), "the parameter \"", name, "\" must be a leaf tensor; use detach()");
    adopt(tensor, is_parameter ? Role::kParameter : Role::kBuffer, tag_.id());
  }
  if (tensor.defined() || member != nullptr) slots_.insert_or_assign(name, TensorSlot(kind, tensor, member));
}

void Module::add_child(const std::string& name, std::shared_ptr<Module> child) {
  require_new_name(name);
  become_parent_of(name, child.get());
  children_.insert(name, std::move(child));
}

void Module::replace_child(const std::string& name, const std::shared_ptr<Module>& child) {
  require(children_.contains(name), "replace_module: there is no module \"", name, "\" in this one");
  become_parent_of(name, child.get());
  children_.insert_or_assign(name, child);
  on_child_replaced(name, child);
}

void Module::become_parent_of(const std::string& name, Module* child) {
  require(child != nullptr && child != this, "the module \"", name, "\" is null, or is its own parent");
  child->tag_.set_class(typeid(*child));
  child->tag_.set_parent(tag_, name);
}

void Module::require_new_name(const std::string& name) const {
  require(!name.empty() && name.find('.') == std::string::npos, "the name \"", name, "\" is empty or has a dot");
  // A member that began undefined, such as a bias that was turned off, leaves its name free.
  const TensorSlot* slot = slots_.find(name);
  require((slot == nullptr || !slot->began_defined()) && !children_.contains(name), "the name \"", name,
          "\" is taken already in this module");
}

}  // namespace nn
}  // namespace remat
