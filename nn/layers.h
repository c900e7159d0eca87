// The standard modules. Parameter names, defaults and initial distributions are PyTorch's.
#pragma once

#include <remat/nn/module.h>
#include <remat/ops/functions.h>

#include <functional>
#include <typeinfo>

namespace remat::nn {

struct LinearOptions {
  bool bias = true;
};

class LinearImpl : public Module {
 public:
  LinearImpl(int64_t in_features, int64_t out_features, const LinearOptions& options = {});
  Tensor forward(const Tensor& input) override { return linear(input, weight, bias); }

  Tensor weight, bias;
};

class Linear : public ModuleHolder<LinearImpl> {
 public:
  using ModuleHolder::ModuleHolder;
  Linear(int64_t in_features, int64_t out_features, const LinearOptions& options)
      : ModuleHolder(in_features, out_features, options) {}
};

struct Conv2dOptions {
  Dims stride = 1;
  Dims padding = 0;
  Dims dilation = 1;
  int64_t groups = 1;
  bool bias = true;
};

class Conv2dImpl : public Module {
 public:
  Conv2dImpl(int64_t in_channels, int64_t out_channels, const Dims& kernel_size, const Conv2dOptions& options = {});
  Tensor forward(const Tensor& input) override;

  Conv2dOptions options;
  Tensor weight, bias;
};

class Conv2d : public ModuleHolder<Conv2dImpl> {
 public:
  using ModuleHolder::ModuleHolder;
  Conv2d(int64_t in_channels, int64_t out_channels, const Dims& kernel_size, const Conv2dOptions& options = {})
      : ModuleHolder(in_channels, out_channels, kernel_size, options) {}
};

struct BatchNormOptions {
  double eps = 1e-5;
  double momentum = 0.1;
  bool affine = true;
  bool track_running_stats = true;
};

// Takes [N, C] and [N, C, L] as well as images.
class BatchNorm2dImpl : public Module {
 public:
  explicit BatchNorm2dImpl(int64_t num_features, const BatchNormOptions& options = {});
  Tensor forward(const Tensor& input) override { return normalize(input, {}, false); }
  // relu(forward(input) + residual), fused. The residual may be undefined.
  Tensor forward_add_relu(const Tensor& input, const Tensor& residual = {}) { return normalize(input, residual, true); }

  BatchNormOptions options;
  Tensor weight, bias, running_mean, running_var, num_batches_tracked;

 private:
  Tensor normalize(const Tensor& input, const Tensor& residual, bool relu) const;
};

class BatchNorm2d : public ModuleHolder<BatchNorm2dImpl> {
 public:
  using ModuleHolder::ModuleHolder;
  BatchNorm2d(int64_t num_features, const BatchNormOptions& options) : ModuleHolder(num_features, options) {}
};
using BatchNorm1d = BatchNorm2d;

struct PoolOptions {
  Dims stride{};  // the kernel's size
  Dims padding = 0;
  bool ceil_mode = false;
};

// A module with no tensors of its own.
class FunctionalImpl : public Module {
 public:
  explicit FunctionalImpl(std::function<Tensor(const Tensor&)> function) : function_(std::move(function)) {}
  Tensor forward(const Tensor& input) override { return function_(input); }

 private:
  std::function<Tensor(const Tensor&)> function_;
};
using Functional = ModuleHolder<FunctionalImpl>;

struct ReLU : Functional {
  using Functional::ModuleHolder;
  ReLU();
};
struct Flatten : Functional {
  using Functional::ModuleHolder;
  Flatten();
};
struct MaxPool2d : Functional {
  using Functional::ModuleHolder;
  explicit MaxPool2d(const Dims& kernel_size, const PoolOptions& options = {});
};
struct AvgPool2d : Functional {
  using Functional::ModuleHolder;
  explicit AvgPool2d(const Dims& kernel_size, const PoolOptions& options = {});
};
struct AdaptiveAvgPool2d : Functional {
  using Functional::ModuleHolder;
  explicit AdaptiveAvgPool2d(const Dims& output_size);
};

class DropoutImpl : public Module {
 public:
  explicit DropoutImpl(double p = 0.5) : p_(p) {}
  Tensor forward(const Tensor& input) override { return dropout(input, p_, is_training()); }

 private:
  double p_;
};
using Dropout = ModuleHolder<DropoutImpl>;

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
      steps_.emplace_back([module](const Tensor& input) { return module->forward(input); });
    }
    last_norm_ = nullptr;
    if constexpr (std::is_same_v<Child, BatchNorm2d>) {
      const BatchNorm2dImpl& norm = *module;
      if (typeid(norm) == typeid(BatchNorm2dImpl)) last_norm_ = module;
    }
  }

  size_t size() const { return size_; }
  Tensor forward(const Tensor& input) override;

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
