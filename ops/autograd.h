// Gradients on request, and functions with a backward of their own. Names and defaults are libtorch's.
#pragma once

#include <remat/base/error.h>
#include <remat/runtime/tensor/tensor.h>

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <typeinfo>
#include <variant>
#include <vector>

namespace remat {
namespace internal {
class FunctionCall;
}  // namespace internal

namespace autograd {

using Variable = Tensor;
using variable_list = std::vector<Tensor>;
using tensor_list = std::vector<Tensor>;

// One pass from several tensors. Only a scalar may go without a gradient, and create_graph is not supported.
void backward(const variable_list& tensors, const variable_list& grad_tensors = {},
              std::optional<bool> retain_graph = {}, bool create_graph = false);
// The gradients of the inputs, which need not be leaves. It computes no others, and changes no grad().
variable_list grad(const variable_list& outputs, const variable_list& inputs, const variable_list& grad_outputs = {},
                   std::optional<bool> retain_graph = {}, bool create_graph = false, bool allow_unused = false);

// What forward() leaves for backward(), besides the tensors that it saves.
class SavedValue {
 public:
  SavedValue() = default;
  SavedValue(bool value) : value_(value) {}
  SavedValue(std::integral auto value) : value_(static_cast<int64_t>(value)) {}
  SavedValue(std::floating_point auto value) : value_(static_cast<double>(value)) {}
  SavedValue(const char* value) : value_(std::string(value)) {}
  SavedValue(std::string value) : value_(std::move(value)) {}
  SavedValue(std::vector<int64_t> value) : value_(std::move(value)) {}
  SavedValue(const Dims& value) : value_(value.vec()) {}
  SavedValue(Tensor value) : value_(std::move(value)) {}

  bool isNone() const { return std::holds_alternative<std::monostate>(value_); }
  bool toBool() const { return as<bool>("a bool"); }
  int64_t toInt() const { return as<int64_t>("an integer"); }
  double toDouble() const { return as<double>("a floating-point number"); }
  const std::string& toStringRef() const { return as<std::string>("a string"); }
  std::vector<int64_t> toIntVector() const { return as<std::vector<int64_t>>("a list of integers"); }
  Tensor toTensor() const { return as<Tensor>("a tensor"); }

 private:
  template <class T>
  const T& as(const char* kind) const {
    if (const T* value = std::get_if<T>(&value_)) return *value;
    throw Error(isNone() ? "saved_data: nothing was saved under that name"
                         : std::string("saved_data: what was saved under that name is not ") + kind);
  }

  std::variant<std::monostate, bool, int64_t, double, std::string, std::vector<int64_t>, Tensor> value_;
};

class AutogradContext {
 public:
  // For forward(). Saved tensors can be evicted, are freed by backward, and must not be written until then.
  void save_for_backward(variable_list tensors) { saved_ = std::move(tensors); }
  // The inputs that it wrote in place, which it must also return.
  void mark_dirty(const variable_list& inputs) { dirty_ = inputs; }
  void mark_non_differentiable(const variable_list& outputs) { non_differentiable_ = outputs; }
  // Whether backward() gets zeros, or else an undefined tensor, for an output that had no gradient.
  void set_materialize_grads(bool value) { materializes_grads_ = value; }

  // For backward().
  variable_list get_saved_variables() const { return saved_; }
  // As in libtorch, the index counts only the arguments that are tensors. It works in forward() too.
  bool needs_input_grad(size_t index) const;

  std::map<std::string, SavedValue> saved_data;

 private:
  friend class internal::FunctionCall;

  variable_list saved_, dirty_, non_differentiable_;
  std::vector<bool> needs_grad_;
  bool materializes_grads_ = true;
};

}  // namespace autograd

namespace internal {

// One call of a Function, with its types erased.
class FunctionCall {
 public:
  using Forward = std::function<std::vector<Tensor>(autograd::AutogradContext*)>;
  using Gradient = std::vector<Tensor> (*)(autograd::AutogradContext*, std::vector<Tensor>&&);

  // Each tensor of a list counts as an argument.
  template <class Argument>
  void add(const Argument& argument) {
    if constexpr (std::is_same_v<Argument, std::vector<Tensor>>) {
      for (const Tensor& tensor : argument) add(tensor);
    } else if constexpr (std::is_same_v<Argument, std::optional<Tensor>>) {
      argument && argument->defined() ? add(*argument) : add(std::nullopt);
    } else {
      is_tensor_.push_back(std::is_same_v<Argument, Tensor>);
      if constexpr (std::is_same_v<Argument, Tensor>) inputs_.push_back(argument);
    }
  }

  static const char* name_of(const std::type_info& function);
  std::vector<Tensor> run(const char* name, const Forward& forward, Gradient gradient) const;

 private:
  std::vector<Tensor> inputs_;
  std::vector<bool> is_tensor_;
};

}  // namespace internal

namespace autograd {

// `Self` derives from this, and has two static functions, which run under NoGradGuard:
//
//   static Tensor forward(AutogradContext* ctx, ...);                        // or a variable_list
//   static variable_list backward(AutogradContext* ctx, variable_list grads);  // one for each argument of apply()
//
// The ops within them have lineage like any others, so neither function is ever called again to recompute a tensor.
template <class Self>
struct Function {  // NOLINT(bugprone-crtp-constructor-accessibility): nothing constructs one
  template <class... Arguments>
  static auto apply(Arguments&&... arguments) {
    using Result = decltype(Self::forward(nullptr, std::forward<Arguments>(arguments)...));
    constexpr bool kGivesOne = std::is_same_v<Result, Tensor>;
    static_assert(kGivesOne || std::is_same_v<Result, variable_list>, "forward() returns a Tensor or a variable_list");
    static const char* const name = internal::FunctionCall::name_of(typeid(Self));
    internal::FunctionCall call;
    (call.add(arguments), ...);
    variable_list outputs = call.run(
        name,
        [&](AutogradContext* ctx) { return variable_list{Self::forward(ctx, std::forward<Arguments>(arguments)...)}; },
        [](AutogradContext* ctx, variable_list&& grads) -> variable_list {
          return Self::backward(ctx, std::move(grads));
        });
    if constexpr (kGivesOne) {
      return outputs[0];
    } else {
      return outputs;
    }
  }
};

}  // namespace autograd
}  // namespace remat
