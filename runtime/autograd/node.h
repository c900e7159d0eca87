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
  size_t output = 0;  // of the node

  bool is_connected() const { return node != nullptr || leaf != nullptr; }
};

struct Backward {
  const Tensor& grad;             // the first of `grads`
  std::span<const Tensor> grads;  // one for each of the node's outputs; undefined where none came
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
  size_t outputs = 1;
  bool is_elementwise = false;  // or a view: its gradient can be part of a fused chain
  Tensors saved;
  absl::InlinedVector<uint64_t, 4> saved_versions;
  bool saved_were_freed = false;
  std::weak_ptr<TensorImpl> retains_grad;
  GradientHooks hooks;
};

Edge edge_to(const Tensor& tensor);
// A tensor's own node has one output. So an op with several makes its node here, and each result's node leads to it.
std::shared_ptr<Node> make_node(const char* name, std::vector<Edge> edges, TensorList saved, GradientFunction gradient);

// Whether grad mode is on and some input requires a gradient.
bool wants_gradient(TensorList inputs);
// `saved` may hold the result and undefined tensors.
void attach_gradient(const Tensor& result, const char* name, TensorList inputs, TensorList saved,
                     GradientFunction gradient);
// The same, for an op whose gradient is made of elementwise ops.
void attach_elementwise_gradient(const Tensor& result, const char* name, TensorList inputs, TensorList saved,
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

// Follows each backward pass that adds to the grad() of a leaf whose `listener` it is.
class GradientListener {
 public:
  virtual ~GradientListener() = default;

  virtual void begin(absl::FunctionRef<bool(const TensorImpl&)> is_reached) = 0;
  // The pass will add nothing more to this leaf.
  virtual void on_ready(const TensorImpl& leaf) = 0;
  virtual void end() = 0;
  // Follows begin() if the pass throws, even from end().
  virtual void abandon() noexcept = 0;
};

// Where a backward pass starts. The gradient of a scalar may be undefined.
struct Root {
  Tensor tensor;
  Tensor gradient;
};

// Adds to the grad() of each leaf that the roots depend on.
void run_backward(std::span<const Root> roots, const BackwardOptions& options, const Arithmetic& arithmetic);
// Returns the inputs' gradients instead, and runs only the nodes that lead to them.
Tensors gradients_of(TensorList inputs, std::span<const Root> roots, const BackwardOptions& options, bool allow_unused,
                     const Arithmetic& arithmetic);

}  // namespace remat::internal
