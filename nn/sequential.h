#pragma once

#include <remat/nn/layers.h>
#include <remat/nn/norm_layers.h>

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
    const auto module = register_module(std::to_string(size()), child);
    ++size_;
    if (std::is_same_v<Child, ReLU> && last_norm_) {
      steps_.back() = [norm = last_norm_](const Tensor& input) { return norm->forward_add_relu(input); };
    } else {
      steps_.emplace_back(
          [module](const Tensor& input) { return module->scoped([&] { return module->forward(input); }, input); });
    }
    last_norm_ = nullptr;
    if constexpr (std::is_same_v<Child, BatchNorm2d>) {
      const BatchNorm2dImpl& norm = *module;
      if (typeid(norm) == typeid(BatchNorm2dImpl)) last_norm_ = module;
    }
  }

  size_t size() const { return size_; }
  Tensor forward(const Tensor& input) override {
    const auto run_steps = [&] {
      Tensor current = input;
      for (const auto& step : steps_) current = step(current);
      return current;
    };
    return scoped(run_steps, input);
  }

 private:
  std::vector<std::function<Tensor(const Tensor&)>> steps_;
  size_t size_ = 0;
  std::shared_ptr<BatchNorm2dImpl> last_norm_;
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
