#pragma once

#include <remat/nn/modules/layers.h>
#include <remat/nn/modules/norm_layers.h>

#include <typeinfo>

namespace remat::nn {

// Its children are named "0", "1", ... A BatchNorm2d followed by a ReLU runs as one op.
class SequentialImpl : public Module {
 public:
  template <class... Modules>
  explicit SequentialImpl(const Modules&... modules) {
    (push_back(modules), ...);
  }

  template <class Child>
  void push_back(const Child& child) {
    steps_.push_back(step_of(register_module(std::to_string(size()), child)));
    steps_.back().is_relu = std::is_same_v<Child, ReLU>;
    if constexpr (std::is_same_v<Child, BatchNorm2d>) {
      const BatchNorm2dImpl& norm = *child;
      if (typeid(norm) == typeid(BatchNorm2dImpl)) steps_.back().norm = child.ptr();
    }
  }

  size_t size() const { return steps_.size(); }
  Tensor forward(const Tensor& input) override {
    const auto run_steps = [&] {
      Tensor current = input;
      for (size_t i = 0; i < size(); ++i) {
        const bool fuses = steps_[i].norm != nullptr && i + 1 < size() && steps_[i + 1].is_relu;
        current = fuses ? steps_[i++].norm->forward_add_relu(current) : steps_[i].run(current);
      }
      return current;
    };
    return scoped(run_steps, input);
  }

 private:
  struct Step {
    std::function<Tensor(const Tensor&)> run;
    std::shared_ptr<BatchNorm2dImpl> norm{};
    bool is_relu = false;
  };

  template <class Impl>
  static Step step_of(const std::shared_ptr<Impl>& module) {
    return {[module](const Tensor& input) { return module->scoped([&] { return module->forward(input); }, input); }};
  }

  void on_child_replaced(const std::string& name, const std::shared_ptr<Module>& child) override {
    for (size_t i = 0; i < size(); ++i) {
      if (name == std::to_string(i)) steps_[i] = step_of(child);
    }
  }

  std::vector<Step> steps_;
};

class Sequential : public ModuleHolder<SequentialImpl> {
 public:
  Sequential() = default;
  Sequential(std::nullptr_t) : ModuleHolder(nullptr) {}
  Sequential(std::shared_ptr<SequentialImpl> impl) : ModuleHolder(std::move(impl)) {}
  template <class... Modules>
  explicit Sequential(const Modules&... modules) : ModuleHolder(std::make_shared<SequentialImpl>(modules...)) {}
};

}  // namespace remat::nn
