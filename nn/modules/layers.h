// Linear layers, embeddings, and modules with no weights. Parameter names, defaults and initial distributions are
// PyTorch's.
#pragma once

#include <remat/nn/modules/module.h>
#include <remat/ops/functions.h>
#include <remat/ops/layer_functions.h>

#include <functional>

namespace remat::nn {

struct LinearOptions {
  bool bias = true;
};

class LinearImpl : public Module {
 public:
  LinearImpl(int64_t in_features, int64_t out_features, const LinearOptions& options = {});
  Tensor forward(const Tensor& input) override {
    return scoped([&] { return linear(input, weight, bias); }, input);
  }

  Tensor weight, bias;
};

class Linear : public ModuleHolder<LinearImpl> {
 public:
  using ModuleHolder::ModuleHolder;
  Linear(int64_t in_features, int64_t out_features, const LinearOptions& options)
      : ModuleHolder(in_features, out_features, options) {}
};

struct EmbeddingOptions {
  std::optional<int64_t> padding_idx{};  // this row starts as zeros and gets no gradient
};

class EmbeddingImpl : public Module {
 public:
  EmbeddingImpl(int64_t num_embeddings, int64_t embedding_dim, const EmbeddingOptions& options = {});
  Tensor forward(const Tensor& indices) override {
    return scoped([&] { return embedding(weight, indices, padding_row_); }, indices);
  }

  Tensor weight;

 private:
  int64_t padding_row_ = -1;
};

class Embedding : public ModuleHolder<EmbeddingImpl> {
 public:
  using ModuleHolder::ModuleHolder;
  Embedding(int64_t num_embeddings, int64_t embedding_dim, const EmbeddingOptions& options)
      : ModuleHolder(num_embeddings, embedding_dim, options) {}
};

struct PoolOptions {
  Dims stride{};  // the kernel's size
  Dims padding = 0;
  bool ceil_mode = false;
};

// A module with no tensors of its own.
class FunctionalImpl : public Module {
 public:
  explicit FunctionalImpl(std::function<Tensor(const Tensor&)> function, std::string name = "Functional")
      : Module(std::move(name)), function_(std::move(function)) {}
  Tensor forward(const Tensor& input) override {
    return scoped([&] { return function_(input); }, input);
  }

 private:
  std::function<Tensor(const Tensor&)> function_;
};
using Functional = ModuleHolder<FunctionalImpl>;

struct ReLU : Functional {
  using Functional::ModuleHolder;
  ReLU();
};
struct GELU : Functional {
  using Functional::ModuleHolder;
  GELU() : GELU("none") {}
  explicit GELU(const char* approximate);
};
struct SiLU : Functional {
  using Functional::ModuleHolder;
  SiLU();
};
struct Identity : Functional {
  using Functional::ModuleHolder;
  Identity();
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

struct UpsampleOptions {
  Dims size{};  // this or the scale factor
  std::optional<double> scale_factor{};
  std::string mode = "nearest";  // or "bilinear"
  bool align_corners = false;
};
struct Upsample : Functional {
  using Functional::ModuleHolder;
  explicit Upsample(const UpsampleOptions& options);
};

class DropoutImpl : public Module {
 public:
  explicit DropoutImpl(double p = 0.5) : p_(p) {}
  Tensor forward(const Tensor& input) override {
    return scoped([&] { return dropout(input, p_, is_training()); }, input);
  }

 private:
  double p_;
};
using Dropout = ModuleHolder<DropoutImpl>;

}  // namespace remat::nn
