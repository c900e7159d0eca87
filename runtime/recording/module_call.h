// How modules tell a profile who is running, and on what shapes.
#pragma once

#include <remat/runtime/account/origin.h>
#include <remat/runtime/tensor/tensor.h>

#include <optional>
#include <tuple>

namespace remat::internal {

// The shapes of one call. It holds no tensor, so it changes no lifetime.
class CallShapes {
 public:
  static bool are_wanted();

  void add_input(const Tensor& tensor) { add(tensor, inputs_); }
  void add_output(const Tensor& tensor) { add(tensor, outputs_); }
  // To the profile, if any, on the last tensor's device. It then starts afresh.
  void report(Origin origin);

 private:
  void add(const Tensor& tensor, std::vector<std::string>& shapes);

  std::vector<std::string> inputs_, outputs_;
  std::optional<Device> device_;
};

// Calls `visit` with each tensor in a tensor, a vector of them, a pair or a tuple. Anything else has none.
template <class T, class Visit>
void visit_tensors(const T& value, const Visit& visit) {
  if constexpr (std::is_same_v<T, Tensor>) {
    visit(value);
  } else if constexpr (std::is_same_v<T, std::vector<Tensor>>) {
    for (const Tensor& tensor : value) visit(tensor);
  } else if constexpr (requires { std::tuple_size<T>::value; }) {
    std::apply([&](const auto&... parts) { (visit_tensors(parts, visit), ...); }, value);
  }
}

template <class Body, class... Inputs>
auto call_module(const ModuleTag& tag, const Body& body, const Inputs&... inputs) {
  Origin origin = current_origin();
  // One that was made for this call alone, as in nn::ReLU()(x), is part of its caller.
  if (!tag.has_parent() && origin.module != kNoModule) return body();
  origin.module = tag.id();
  const OriginScope scope(origin);
  if constexpr (std::is_void_v<decltype(body())>) {
    body();
  } else {
    auto result = body();
    if (CallShapes::are_wanted()) {
      CallShapes shapes;
      visit_tensors(std::tie(inputs...), [&](const Tensor& input) { shapes.add_input(input); });
      visit_tensors(result, [&](const Tensor& output) { shapes.add_output(output); });
      shapes.report(origin);
    }
    return result;
  }
}

}  // namespace remat::internal
