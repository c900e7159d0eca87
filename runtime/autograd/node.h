// Recording gradients. An op's function computes its result, then attaches the gradient beside it:
//
//   if (wants_gradient({x})) {
//     attach_gradient(y, "exp", {x}, {y}, [](const Backward& b) { return Tensors{b.grad * b.saved[0]}; });
//   }
//
// Gradients are made of ordinary ops, so they are evicted and recomputed like any other tensor.
#pragma once

#include <absl/functional/function_ref.h>

#include <remat/runtime/autograd/arithmetic.h>
#include <remat/runtime/tensor/executor.h>

#include <functional>

namespace remat::internal {

// Where one input's gradient goes: to a node, to a leaf, or nowhere.
struct Edge {
  std::shared_ptr<Node> node;
  std::shared_ptr<TensorImpl> leaf;
  Dims sizes;
  DType dtype = kFloat32;

  bool is_connected() const { return node != nullptr || leaf != nullptr; }
};

struct Backward {
  const Tensor& grad;
  std::span<const Tensor> saved;
  std::span<const Edge> edges;
  // Hands over what an input's other consumers have sent so far, if anything. The gradient returned for that input must
  // include it. A kernel that can add as it writes so saves a pass.
  absl::FunctionRef<Tensor(size_t input)> take_gathered;
  const Arithmetic& arithmetic;

  bool needs(size_t input) const { return edges[input].is_connected(); }
  const Dims& sizes(size_t input) const { return edges[input].sizes; }
};

// One gradient for each input; undefined where none is needed. They are then summed over broadcast dimensions and
// converted to the input's dtype. The function must hold no tensors of its own.
using GradientFunction = std::function<Tensors(const Backward&)>;

struct Node {
  Node(const char* op, GradientFunction function);
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node();

  const char* name;
  ModuleId module = current_origin().module;
  uint64_t sequence;  // above that of every node that its edges reach
  GradientFunction gradient;
  std::vector<Edge> edges;
  Tensors saved;
  absl::InlinedVector<uint64_t, 4> saved_versions;
  bool saved_were_freed = false;
  std::weak_ptr<TensorImpl> retains_grad;
};

Edge edge_to(const Tensor& tensor);

// Whether grad mode is on and some input requires a gradient.
bool wants_gradient(TensorList inputs);
// `saved` may hold the result and undefined tensors.
void attach_gradient(const Tensor& result, const char* name, TensorList inputs, TensorList saved,
                     GradientFunction gradient);

// Another view of the tensor's storage, whose history follows later writes to any view of it.
Tensor make_view(const Tensor& source, const Spec& spec, const char* name, GradientFunction gradient);

// Throws if an in-place op may not write `target` in the current grad mode.
void require_writable(const char* op, const Tensor& target, TensorList other_inputs);
// Call after the write. Input 0 is the target as it was.
void attach_gradient_in_place(const Tensor& target, const char* name, TensorList other_inputs, TensorList saved,
                              GradientFunction gradient);

// What has been gathered for an input so far, or zeros, as a tensor of this dense layout that the caller may add to.
Tensor gathered_to_add_to(const Backward& b, size_t input, const Spec& layout);

// Tensor::backward(). The gradient may be undefined.
void run_backward(const Tensor& root, const Tensor& gradient, const BackwardOptions& options,
                  const Arithmetic& arithmetic);

}  // namespace remat::internal
