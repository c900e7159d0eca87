#include <remat/runtime/autograd/node.h>

#include <remat/base/check.h>
#include <remat/runtime/recording/module_call.h>
#include <remat/runtime/tensor/modes.h>

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include <algorithm>
#include <utility>

namespace remat::internal {
namespace {

// Nobody else can see the tensor's bytes, so they may be kept or written.
bool is_sole_owner(const Tensor& tensor) {
  const std::shared_ptr<TensorImpl>& impl = TensorAccess::handle(tensor);
  const bool through_base = impl->base && impl->base.use_count() == 1 && impl->base->storage == impl->storage;
  return impl.use_count() == 1 && impl->storage.use_count() == (through_base ? 2 : 1) && covers_storage(tensor);
}

void add_to(Tensor& total, Tensor part, const Arithmetic& arithmetic) {
  if (!total.defined()) {
    total = std::move(part);
  } else if (is_sole_owner(total)) {
    arithmetic.add_into(total, part);
  } else {
    total = arithmetic.add(total, part);
  }
}

// A finished gradient has its parameter's layout, and no lineage.
void accumulate(TensorImpl& leaf, const Tensor& grad, const Arithmetic& arithmetic) {
  require_changeable("backward", *leaf.storage);
  const std::lock_guard lock(leaf.grad_mutex);
  if (leaf.grad.defined()) {
    arithmetic.add_into(leaf.grad, grad);
  } else {
    const Spec layout = dense_like(leaf.spec, grad.dtype());
    const bool can_keep = is_sole_owner(grad) && same_layout(spec_of(grad), layout);
    const Tensor finished = can_keep ? alias(grad, layout) : arithmetic.copy(grad, layout);
    end_lineage(finished, Role::kGradient, leaf.owner);
    leaf.grad = finished;
  }
}

void require_saved_intact(const Node& node) {
  require(!node.saved_were_freed, "backward: the tensors saved by ", node.name,
          " were freed by an earlier backward pass; give that one {.retain_graph = true}");
  for (size_t i = 0; i < node.saved.size(); ++i) {
    const Tensor& saved = node.saved[i];
    if (!saved.defined()) continue;
    require(storage_of(saved).version == node.saved_versions[i], "backward: a tensor of shape ", saved.sizes(),
            " that ", node.name, " saved for its gradient has been modified by an in-place operation");
  }
}

// A module's backward call is a run of its nodes: from the gradient that comes in, to those that leave the module.
class BackwardShapes {
 public:
  void enter(const Node& node, const Tensor& grad) {
    if (node.module == module_) return;
    report();
    module_ = node.module;
    shapes_.add_input(grad);
  }

  void add_outputs(const Node& node, const Tensors& grads) {
    for (size_t i = 0; i < grads.size(); ++i) {
      const Edge& edge = node.edges[i];
      if (edge.leaf || (edge.node && edge.node->module != module_)) shapes_.add_output(grads[i]);
    }
  }

  void report() { shapes_.report({module_, Pass::kBackward}); }

 private:
  ModuleId module_ = kNoModule;
  CallShapes shapes_;
};

class BackwardPass {
 public:
  // Finds the nodes' faults before any gradient changes.
  BackwardPass(const Edge& root, const Arithmetic& arithmetic) : arithmetic_(arithmetic) {
    absl::flat_hash_set<const Node*> seen;
    const auto reach = [&](const Edge& edge) {
      if (edge.leaf) ++leaves_[edge.leaf.get()].missing;
      if (edge.node && seen.insert(edge.node.get()).second) nodes_.push_back(edge.node.get());
    };
    reach(root);
    for (size_t next = 0; next < nodes_.size(); ++next) {  // nodes_ grows
      require_saved_intact(*nodes_[next]);
      for (const Edge& edge : nodes_[next]->edges) reach(edge);
    }
    std::sort(nodes_.begin(), nodes_.end(), [](const Node* a, const Node* b) { return a->sequence > b->sequence; });
  }

  void run(const Edge& root, Tensor grad, bool retain_graph) {
    send(root, std::move(grad));
    for (Node* node : nodes_) {
      const OriginScope scope({node->module, Pass::kBackward});
      Tensors grads = differentiate(*node);
      if (shapes_) shapes_->add_outputs(*node, grads);
      if (!retain_graph && !node->saved.empty()) {
        node->saved_were_freed = std::any_of(node->saved.begin(), node->saved.end(), std::mem_fn(&Tensor::defined));
        if (node->saved_were_freed) node->saved.clear();
      }
      for (size_t i = 0; i < grads.size(); ++i) send(node->edges[i], std::move(grads[i]));
    }
    if (shapes_) shapes_->report();
  }

 private:
  struct Leaf {
    size_t missing = 0;
    Tensor grad;
  };

  Tensors differentiate(const Node& node) {
    const auto pending = pending_.extract(&node);
    if (pending.empty()) return Tensors(node.edges.size());
    if (const std::shared_ptr<TensorImpl> retainer = node.retains_grad.lock()) {
      accumulate(*retainer, arithmetic_.clone(pending.mapped()), arithmetic_);
    }
    require_saved_intact(node);
    if (shapes_) shapes_->enter(node, pending.mapped());
    const auto take_gathered = [&](size_t input) { return std::exchange(gathered(node.edges[input]), {}); };
    return node.gradient({pending.mapped(), node.saved, node.edges, take_gathered, arithmetic_});
  }

  Tensor& gathered(const Edge& edge) { return edge.node ? pending_[edge.node.get()] : leaves_[edge.leaf.get()].grad; }

  void send(const Edge& edge, Tensor grad) {
    if (!edge.is_connected()) return;
    if (grad.defined()) {
      grad = arithmetic_.sum_to(grad, edge.sizes);
      if (grad.dtype() != edge.dtype) grad = arithmetic_.copy(grad, dense_like(spec_of(grad), edge.dtype));
      add_to(gathered(edge), std::move(grad), arithmetic_);
    }
    if (!edge.leaf) return;
    Leaf& leaf = leaves_[edge.leaf.get()];
    if (--leaf.missing > 0 || !leaf.grad.defined()) return;
    const Tensor total = std::exchange(leaf.grad, {});
    if (edge.leaf->is_trainable_leaf) accumulate(*edge.leaf, total, arithmetic_);
  }

  const Arithmetic& arithmetic_;
  std::optional<BackwardShapes> shapes_ = CallShapes::are_wanted() ? std::optional(BackwardShapes()) : std::nullopt;
  std::vector<Node*> nodes_;
  absl::flat_hash_map<const Node*, Tensor> pending_;
  absl::flat_hash_map<const TensorImpl*, Leaf> leaves_;
};

}  // namespace

Tensor gathered_to_add_to(const Backward& b, size_t input, const Spec& layout) {
  Tensor gathered = b.take_gathered(input);
  if (!gathered.defined()) return b.arithmetic.full(layout, b.grad.device(), 0);
  return is_sole_owner(gathered) && same_layout(spec_of(gathered), layout) ? gathered
                                                                           : b.arithmetic.copy(gathered, layout);
}

void run_backward(const Tensor& root, const Tensor& gradient, const BackwardOptions& options,
                  const Arithmetic& arithmetic) {
  require(!options.create_graph, "backward: create_graph is not supported: remat has no higher-order gradients");
  require(root.requires_grad(), "backward: the tensor does not require grad: none of its inputs does, or it was made ",
          "under NoGradGuard or detached");
  const Dims& sizes = root.sizes();
  if (gradient.defined()) {
    require(gradient.sizes() == sizes, "backward: the gradient has shape ", gradient.sizes(), ", the tensor ", sizes);
    require_same_device("backward", {root, gradient});
  } else {
    require(root.numel() == 1, "backward: needs a gradient for a tensor of shape ", sizes,
            "; only a scalar implies one");
  }
  const Edge edge = edge_to(root);
  BackwardPass pass(edge, arithmetic);
  const NoGradGuard no_grad;
  const AutocastGuard no_autocast(false);
  const OriginScope scope({kNoModule, Pass::kBackward});
  pass.run(
      edge,
      gradient.defined() ? gradient.detach() : arithmetic.full(contiguous_spec(sizes, root.dtype()), root.device(), 1),
      options.retain_graph);
}

}  // namespace remat::internal
