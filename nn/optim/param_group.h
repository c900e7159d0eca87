#pragma once

#include <remat/base/error.h>
#include <remat/runtime/tensor/tensor.h>

#include <concepts>
#include <memory>
#include <typeinfo>
#include <vector>

namespace remat {
namespace optim {

// An optimizer's options are any copyable struct with a member `double lr`.
template <class Options>
concept OptimizerOptions = std::same_as<decltype(Options::lr), double>;

}  // namespace optim

namespace internal {

// Holds such a struct. An assignment of the same type leaves it at its address, so references to it stay valid.
class AnyOptions {
 public:
  AnyOptions() = default;
  template <optim::OptimizerOptions Options>
  explicit AnyOptions(const Options& options) : held_(std::make_unique<Held<Options>>(options)) {}
  AnyOptions(const AnyOptions& other) : held_(other.is_empty() ? nullptr : other.held_->clone()) {}
  AnyOptions(AnyOptions&&) noexcept = default;
  AnyOptions& operator=(AnyOptions other) {
    if (has_type_of(other)) {
      held_->assign(*other.held_);
    } else {
      held_ = std::move(other.held_);
    }
    return *this;
  }
  ~AnyOptions() = default;

  bool is_empty() const { return held_ == nullptr; }
  bool has_type_of(const AnyOptions& other) const {
    return !is_empty() && !other.is_empty() && held_->type() == other.held_->type();
  }
  double& lr() const { return held().lr(); }
  template <class Options>
  Options& as() const {
    if (held().type() != typeid(Options)) throw Error("the parameter group's options are of another type");
    return static_cast<Held<Options>&>(held()).options;
  }

 private:
  struct Erased {
    virtual ~Erased() = default;
    virtual const std::type_info& type() const = 0;
    virtual std::unique_ptr<Erased> clone() const = 0;
    virtual void assign(const Erased& other) = 0;
    virtual double& lr() = 0;
  };

  template <class Options>
  struct Held final : Erased {
    explicit Held(Options given) : options(std::move(given)) {}
    const std::type_info& type() const override { return typeid(Options); }
    std::unique_ptr<Erased> clone() const override { return std::make_unique<Held>(options); }
    void assign(const Erased& other) override { options = static_cast<const Held&>(other).options; }
    double& lr() override { return options.lr; }

    Options options;
  };

  Erased& held() const {
    if (is_empty()) throw Error("the parameter group has no options until an optimizer takes it");
    return *held_;
  }

  std::unique_ptr<Erased> held_;
};

}  // namespace internal

namespace optim {

// Parameters that share their options. A group that is given none gets a copy of its optimizer's defaults.
class OptimizerParamGroup {
 public:
  OptimizerParamGroup(std::vector<Tensor> params) : params_(std::move(params)) {}
  template <OptimizerOptions Options>
  OptimizerParamGroup(std::vector<Tensor> params, const Options& options)
      : params_(std::move(params)), options_(options) {}

  const std::vector<Tensor>& params() const { return params_; }
  bool has_options() const { return !options_.is_empty(); }
  // These may be changed between steps.
  template <OptimizerOptions Options>
  Options& options() {
    return options_.as<Options>();
  }
  template <OptimizerOptions Options>
  const Options& options() const {
    return options_.as<Options>();
  }
  double& learning_rate() { return options_.lr(); }
  double learning_rate() const { return options_.lr(); }

 private:
  friend class Optimizer;

  std::vector<Tensor> params_;
  internal::AnyOptions options_;
};

using ParamGroups = std::vector<OptimizerParamGroup>;

}  // namespace optim
}  // namespace remat
