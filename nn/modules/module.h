#pragma once

#include <remat/nn/modules/ordered_dict.h>
#include <remat/nn/modules/tensor_slot.h>
#include <remat/runtime/recording/module_call.h>
#include <remat/runtime/tensor/tensor.h>

#include <atomic>
#include <concepts>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace remat {

using NamedTensors = OrderedDict<Tensor>;

struct LoadOptions {
  // If false, what fits is loaded and the rest is reported, as when a model has a new head.
  bool strict = true;
};

struct LoadReport {
  std::vector<std::string> missing_keys;
  std::vector<std::string> unexpected_keys;
  std::vector<std::string> mismatched_keys;  // of another shape than the model's
};

namespace nn {
class Module;
class FunctionalImpl;
template <class Impl>
class ModuleHolder;

using NamedModules = OrderedDict<std::shared_ptr<Module>>;
}  // namespace nn

namespace internal {
// Those of the module and of all below it, in the order of state_dict().
std::vector<NamedSlot> slots_of(const nn::Module& module);

// The class of a module, from that class or from its holder.
template <class Impl>
Impl* class_held_by(const nn::ModuleHolder<Impl>*);
template <std::derived_from<nn::Module> Impl>
Impl* class_held_by(const Impl*);
template <class T>
using ImplOf = std::remove_pointer_t<decltype(class_held_by(std::declval<const T*>()))>;
}  // namespace internal

namespace nn {

// A shared handle to a module, as in libtorch: `nn::Linear fc(4, 2); fc->forward(x);`.
template <class Impl>
class ModuleHolder {
 public:
  ModuleHolder() requires std::is_default_constructible_v<Impl> : impl_(std::make_shared<Impl>()) {}
  ModuleHolder(std::nullptr_t) {}
  ModuleHolder(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}
  template <class First, class... Rest>
  requires std::is_constructible_v<Impl, const First&, const Rest&...>
  explicit ModuleHolder(const First& first, const Rest&... rest) : impl_(std::make_shared<Impl>(first, rest...)) {}
  ModuleHolder(const ModuleHolder&) = default;
  ModuleHolder(ModuleHolder&&) noexcept = default;
  ~ModuleHolder() = default;
  // A parent does not learn of this: see Module::replace_module().
  ModuleHolder& operator=(ModuleHolder other) noexcept {
    if constexpr (requires { impl_->lost_a_holder_; }) {
      if (impl_ != nullptr && impl_ != other.impl_) impl_->lost_a_holder_ = true;
    }
    impl_ = std::move(other.impl_);
    return *this;
  }

  bool is_empty() const { return impl_ == nullptr; }
  const std::shared_ptr<Impl>& ptr() const {
    if (is_empty()) throw Error("the module holder is empty: it was made from nullptr and never assigned");
    return impl_;
  }
  Impl* operator->() const { return ptr().get(); }
  Impl& operator*() const { return *ptr(); }
  // For the containers.
  template <class Key>
  auto operator[](const Key& key) const {
    return (*ptr())[key];
  }
  template <class... Arguments>
  auto operator()(const Arguments&... arguments) const {
    return ptr()->scoped([&] { return ptr()->forward(arguments...); }, arguments...);
  }

 private:
  std::shared_ptr<Impl> impl_;
};

class Module {
 public:
  Module() = default;
  // What name() is to give.
  explicit Module(std::string name) : tag_(std::move(name)) {}
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;
  virtual ~Module() = default;

  // A module with other arguments declares its own forward() instead.
  virtual Tensor forward(const Tensor& input);

  // Its type, as in "Linear".
  std::string name() const;
  // Returns body(). Profiles and errors put its ops down to this module, and give the shapes of `inputs` and of the
  // result. A holder's operator(), Sequential and the built-in modules do this themselves.
  template <class Body, class... Inputs>
  auto scoped(const Body& body, const Inputs&... inputs) const {
    tag_.set_class(typeid(*this));
    return internal::call_module(tag_, body, inputs...);
  }

  // Null if this is another kind of module. `T` is a module's class or its holder.
  template <class T>
  internal::ImplOf<T>* as() {
    return const_cast<internal::ImplOf<T>*>(std::as_const(*this).template as<T>());
  }
  template <class T>
  const internal::ImplOf<T>* as() const {
    using Impl = internal::ImplOf<T>;
    static_assert(
        !std::is_same_v<Impl, FunctionalImpl> || std::is_same_v<T, Impl> || std::is_same_v<T, ModuleHolder<Impl>>,
        "ReLU and the other modules with no weights share one class; compare name() instead");
    return dynamic_cast<const Impl*>(this);
  }

  // Parents come before their children, and a module that is shared appears once. The pointer to this module itself
  // does not own it.
  NamedModules named_modules(const std::string& name_prefix = "", bool include_self = true) const;
  std::vector<std::shared_ptr<Module>> modules(bool include_self = true) const {
    return named_modules("", include_self).values();
  }
  NamedModules named_children() const { return children_; }
  std::vector<std::shared_ptr<Module>> children() const { return children_.values(); }
  // Each visits named_modules() as it is at the call, so the function may add and replace modules.
  void apply(const std::function<void(Module&)>& function);
  void apply(const std::function<void(const std::string&, Module&)>& function, const std::string& name_prefix = "");

  // Names are dotted paths, as in PyTorch. A tensor that is shared appears once, but in state_dict() under each name.
  std::vector<Tensor> parameters() const { return named_parameters().values(); }
  std::vector<Tensor> buffers() const { return named_buffers().values(); }
  NamedTensors named_parameters() const;
  NamedTensors named_buffers() const;
  NamedTensors state_dict() const;
  // Copies the values in, converting dtypes. If strict, a missing key, an extra key or a wrong shape is an error. A
  // shared tensor needs only one of its names, and different values under two are always an error. Any error leaves the
  // module as it was.
  LoadReport load_state_dict(const NamedTensors& state, const LoadOptions& options = {});

  // Both keep the tensors' identity, so an optimizer made earlier still works. If either throws, nothing has moved.
  void to(Device device);
  // Converts the parameters. Buffers keep their dtype.
  void to(DType dtype);

  virtual void train(bool on = true);
  void eval() { train(false); }
  bool is_training() const { return training_; }
  void zero_grad() const;
  // False freezes all the parameters: they get no gradient, and so no optimizer state.
  void requires_grad_(bool requires_grad = true) const;

  Tensor register_parameter(const std::string& name, const Tensor& tensor, bool requires_grad = true);
  Tensor register_buffer(const std::string& name, const Tensor& tensor);
  template <class Impl>
  std::shared_ptr<Impl> register_module(const std::string& name, std::shared_ptr<Impl> module) {
    add_child(name, module);
    return module;
  }
  template <class Impl>
  std::shared_ptr<Impl> register_module(const std::string& name, const ModuleHolder<Impl>& holder) {
    return register_module(name, holder.ptr());
  }
  // Puts another module under a child's name, as in `fc = replace_module("fc", nn::Linear(512, 10))`.
  template <class Impl>
  std::shared_ptr<Impl> replace_module(const std::string& name, std::shared_ptr<Impl> module) {
    replace_child(name, module);
    return module;
  }
  template <class Impl>
  std::shared_ptr<Impl> replace_module(const std::string& name, const ModuleHolder<Impl>& holder) {
    return replace_module(name, holder.ptr());
  }

 protected:
  // These register a member of this module, and set it to `tensor`, which may be undefined. The name then follows
  // assignments to the member, so `head->weight = embed->weight` leaves one parameter.
  void bind_parameter(const std::string& name, Tensor& member, const Tensor& tensor, bool requires_grad = true);
  // A buffer that is optional keeps its value if a file lacks it.
  void bind_buffer(const std::string& name, Tensor& member, const Tensor& tensor, bool is_optional = false);

  // For a container, which calls its children through handles of its own.
  virtual void on_child_replaced(const std::string& /*name*/, const std::shared_ptr<Module>& /*child*/) {}

 private:
  template <class Impl>
  friend class ModuleHolder;
  friend class ModuleDictImpl;
  friend std::vector<internal::NamedSlot> internal::slots_of(const Module& module);

  void add_slot(const std::string& name, internal::TensorSlot::Kind kind, const Tensor& tensor, const Tensor* member);
  void add_child(const std::string& name, std::shared_ptr<Module> child);
  void replace_child(const std::string& name, const std::shared_ptr<Module>& child);
  void become_parent_of(const std::string& name, Module* child);
  void require_new_name(const std::string& name) const;
  void gather(const std::string& prefix, std::vector<internal::NamedSlot>& into) const;

  internal::ModuleTag tag_;
  OrderedDict<internal::TensorSlot> slots_;
  NamedModules children_;
  std::atomic<bool> lost_a_holder_ = false;  // to an assignment
  bool training_ = true;
};

}  // namespace nn
}  // namespace remat
