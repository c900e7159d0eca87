// Modules that only hold others, so that those are registered. They have no forward().
#pragma once

#include <remat/nn/modules/module.h>

namespace remat {
namespace internal {

template <class T>
auto child_as(const std::shared_ptr<nn::Module>& child, const std::string& name) {
  auto* typed = child->as<T>();
  if (typed == nullptr) throw Error("the module \"" + name + "\" is a " + child->name() + ", not the type asked for");
  return std::shared_ptr<std::remove_pointer_t<decltype(typed)>>(child, typed);
}

}  // namespace internal

namespace nn {

// Its children are named "0", "1", ... Where a function takes a type `T`, that is a module's class or its holder.
class ModuleListImpl : public Module {
 public:
  template <class... Modules>
  explicit ModuleListImpl(const Modules&... modules) {
    (push_back(modules), ...);
  }

  template <class Child>
  void push_back(const Child& child) {
    modules_.push_back(register_module(std::to_string(size()), child));
  }
  template <class Container>
  void extend(const Container& children) {
    // A copy, since the container may be this list.
    for (const auto& child : std::vector(children.begin(), children.end())) push_back(child);
  }

  size_t size() const { return modules_.size(); }
  bool is_empty() const { return modules_.empty(); }
  auto begin() const { return modules_.begin(); }
  auto end() const { return modules_.end(); }

  std::shared_ptr<Module> operator[](size_t index) const { return ptr(index); }
  template <class T = Module>
  std::shared_ptr<internal::ImplOf<T>> ptr(size_t index) const {
    const std::string name = std::to_string(index);
    if (index >= size()) throw Error("ModuleList: there is no module " + name + " among " + std::to_string(size()));
    return internal::child_as<T>(modules_[index], name);
  }
  template <class T>
  internal::ImplOf<T>& at(size_t index) const {
    return *ptr<T>(index);
  }
  // Calls through a holder are put down to the child in profiles: `layers->holder<Block>(i)(x, mask)`.
  template <class T = Module>
  ModuleHolder<internal::ImplOf<T>> holder(size_t index) const {
    return ptr<T>(index);
  }

 private:
  void on_child_replaced(const std::string& name, const std::shared_ptr<Module>& child) override {
    for (size_t i = 0; i < size(); ++i) {
      if (name == std::to_string(i)) modules_[i] = child;
    }
  }

  std::vector<std::shared_ptr<Module>> modules_;
};
using ModuleList = ModuleHolder<ModuleListImpl>;

// Its children go by their keys, in the order of insertion.
class ModuleDictImpl : public Module {
 public:
  using Items = std::vector<std::pair<std::string, std::shared_ptr<Module>>>;

  ModuleDictImpl() = default;
  explicit ModuleDictImpl(const Items& items) { update(items); }

  // Replaces the module that has this key, if there is one.
  template <class Child>
  void insert(const std::string& key, const Child& child) {
    contains(key) ? replace_module(key, child) : register_module(key, child);
  }
  void update(const Items& items) {
    for (const auto& [key, child] : items) insert(key, child);
  }

  size_t size() const { return children_.size(); }
  bool empty() const { return size() == 0; }
  bool contains(const std::string& key) const { return children_.contains(key); }
  std::vector<std::string> keys() const { return children_.keys(); }
  std::vector<std::shared_ptr<Module>> values() const { return children_.values(); }
  Items items() const { return {begin(), end()}; }
  NamedModules::ConstIterator begin() const { return children_.begin(); }
  NamedModules::ConstIterator end() const { return children_.end(); }

  std::shared_ptr<Module> operator[](const std::string& key) const { return children_[key]; }
  template <class T>
  internal::ImplOf<T>& at(const std::string& key) const {
    return *holder<T>(key);
  }
  template <class T = Module>
  ModuleHolder<internal::ImplOf<T>> holder(const std::string& key) const {
    return internal::child_as<T>(children_[key], key);
  }
};

class ModuleDict : public ModuleHolder<ModuleDictImpl> {
 public:
  using ModuleHolder::ModuleHolder;
  ModuleDict() = default;
  explicit ModuleDict(std::initializer_list<ModuleDictImpl::Items::value_type> items)
      : ModuleHolder(ModuleDictImpl::Items(items)) {}
};

}  // namespace nn
}  // namespace remat
