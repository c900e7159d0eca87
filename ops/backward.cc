// Starts a backward pass, and lends autograd the ops that it needs.
#include <remat/ops/autograd.h>
#include <remat/ops/common.h>

namespace remat {
namespace internal {
namespace {

class OpArithmetic final : public Arithmetic {
 public:
  Tensor full(const Spec& spec, Device device, const Scalar& value) const override {
    return full_with_spec(spec, device, value);
  }
  Tensor copy(const Tensor& source, const Spec& spec) const override { return copy_with_spec(source, spec); }
  Tensor add(const Tensor& a, const Tensor& b) const override { return a.add(b); }
  Tensor sum_to(const Tensor& grad, const Dims& sizes) const override { return internal::sum_to(grad, sizes); }
  void add_into(const Tensor& target, const Tensor& part) const override { target.add_(part); }
  void copy_into(const Tensor& target, const Tensor& source) const override { target.copy_(source); }
  void clear(const Tensor& target) const override { target.zero_(); }
};

std::vector<Root> roots_of(const char* op, const Tensors& tensors, const Tensors& gradients) {
  require(gradients.empty() || gradients.size() == tensors.size(), op, ": got ", gradients.size(), " gradients for ",
          tensors.size(), " tensors");
  std::vector<Root> roots;
  for (size_t i = 0; i < tensors.size(); ++i)
    roots.push_back({tensors[i], gradients.empty() ? Tensor() : gradients[i]});
  return roots;
}

}  // namespace

Tensor sum_to(const Tensor& grad, const Dims& sizes) {
  if (grad.sizes() == sizes) return grad;
  const size_t added = grad.sizes().size() - sizes.size();
  Dims dims;
  for (size_t dim = 0; dim < grad.sizes().size(); ++dim) {
    if (dim < added || sizes[dim - added] != grad.sizes()[dim]) dims.push_back(static_cast<int64_t>(dim));
  }
  return grad.sum(dims, true).reshape(sizes);
}

}  // namespace internal

void Tensor::backward(const BackwardOptions& options) const { backward(Tensor(), options); }

void Tensor::backward(const Tensor& gradient, const BackwardOptions& options) const {
  autograd::backward({*this}, {gradient}, options.retain_graph, options.create_graph);
}

void autograd::backward(const variable_list& tensors, const variable_list& grad_tensors,
                        std::optional<bool> retain_graph, bool create_graph) {
  internal::run_backward(internal::roots_of("backward", tensors, grad_tensors),
                         {retain_graph.value_or(false), create_graph}, internal::OpArithmetic());
}

autograd::variable_list autograd::grad(const variable_list& outputs, const variable_list& inputs,
                                       const variable_list& grad_outputs, std::optional<bool> retain_graph,
                                       bool create_graph, bool allow_unused) {
  return internal::gradients_of(inputs, internal::roots_of("autograd::grad", outputs, grad_outputs),
                                {retain_graph.value_or(false), create_graph}, allow_unused, internal::OpArithmetic());
}

}  // namespace remat
