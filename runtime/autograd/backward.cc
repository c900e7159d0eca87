#include <remat/runtime/autograd/node.h>

#include <remat/base/check.h>
#include <remat/runtime/autograd/order.h>
#include <remat/runtime/recording/module_call.h>
#include <remat/runtime/tensor/modes.h>

#include <absl/cleanup/cleanup.h>
#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include <algorithm>
#include <deque>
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
  } else if (is_sole_owner(total) && (is_deferred(total) || !is_deferred(part))) {  // or else the sum can be fused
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

// The list is a copy, since a hook may add or remove hooks.
Tensor through_hooks(GradientHooks hooks, Tensor grad) {  // NOLINT(performance-unnecessary-value-param)
  for (const std::shared_ptr<GradientHook>& hook : hooks) {
    if (hook == nullptr || hook->is_removed) continue;
    const Tensor replacement = hook->function(grad);
    if (!replacement.defined()) continue;
    require(replacement.sizes() == grad.sizes() && replacement.dtype() == grad.dtype() &&
                replacement.device() == grad.device(),
            "backward: a hook turned a gradient of ", shape_text(spec_of(grad)), " on ", grad.device(), " into ",
            shape_text(spec_of(replacement)), " on ", replacement.device());
    grad = replacement.detach();
  }
  return grad;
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

  void add_outputs(std::span<const Edge> edges, const Tensors& grads) {
    for (size_t i = 0; i < grads.size(); ++i) {
      const Edge& edge = edges[i];
      if (edge.leaf || (edge.node && edge.node->module != module_)) shapes_.add_output(grads[i]);
    }
  }

  void report() { shapes_.report({module_, Pass::kBackward}); }

 private:
  ModuleId module_ = kNoModule;
  CallShapes shapes_;
};

// The node or the leaf.
const void* end_of(const Edge& edge) { return edge.node ? static_cast<const void*>(edge.node.get()) : edge.leaf.get(); }

class BackwardPass {
 public:
  // Finds the faults before any gradient changes. If there are `wanted` edges, the pass captures the gradients that
  // reach their ends, and changes no grad().
  BackwardPass(const char* op, std::span<const Root> roots, std::span<const Edge> wanted,
               const BackwardOptions& options, const Arithmetic& arithmetic)
      : roots_(roots), retains_graph_(options.retain_graph), arithmetic_(arithmetic) {
    require(!options.create_graph, op, ": create_graph is not supported: remat has no higher-order gradients");
    for (const Root& root : roots) root_edges_.push_back(checked_edge(op, root));
    nodes_ = nodes_below(root_edges_);
    if (!wanted.empty()) keep_only_paths_to(wanted);
    count_arrivals(root_edges_);
    for (const Node* node : nodes_) {
      const std::span<const Edge> edges = edges_of(*node);
      if (!edges.empty()) require_saved_intact(*node);
      count_arrivals(edges);
    }
  }

  bool reaches(const Edge& wanted) const { return reached_.contains(end_of(wanted)); }
  const Tensor& captured(const Edge& wanted) const { return captured_.at(end_of(wanted)); }

  void run() {
    const NoGradGuard no_grad;
    const AutocastGuard no_autocast(false);
    const OriginScope outer({kNoModule, Pass::kBackward});
    size_t begun = 0;
    absl::Cleanup abandon = [&] {
      for (size_t i = 0; i < begun; ++i) listeners_[i]->abandon();
    };
    for (; begun < listeners_.size(); ++begun)
      listeners_[begun]->begin([&](const TensorImpl& leaf) { return leaves_.contains(&leaf); });
    for (size_t i = 0; i < roots_.size(); ++i) send(root_edges_[i], first_gradient(roots_[i]));
    for (Node* node : nodes_) {
      deliver_whole_gradients(node->is_elementwise);
      run_node(*node);
    }
    deliver_whole_gradients(false);
    if (shapes_) shapes_->report();
    for (const auto& listener : listeners_) listener->end();
    std::move(abandon).Cancel();
  }

 private:
  struct Leaf {
    size_t missing = 0;
    Tensor grad;
  };
  using OutputGrads = absl::InlinedVector<Tensor, 1>;

  static Edge checked_edge(const char* op, const Root& root) {
    require(root.tensor.requires_grad(), op, ": the tensor does not require grad: none of its inputs does, or it was ",
            "made under NoGradGuard or detached");
    const Dims& sizes = root.tensor.sizes();
    if (root.gradient.defined()) {
      require(root.gradient.sizes() == sizes, op, ": the gradient has shape ", root.gradient.sizes(), ", the tensor ",
              sizes);
      require_same_device(op, {root.tensor, root.gradient});
    } else {
      require(root.tensor.numel() == 1, op, ": needs a gradient for a tensor of shape ", sizes,
              "; only a scalar implies one");
    }
    return edge_to(root.tensor);
  }

  Tensor first_gradient(const Root& root) const {
    if (root.gradient.defined()) return root.gradient.detach();
    return arithmetic_.full(contiguous_spec(root.tensor.sizes(), root.tensor.dtype()), root.tensor.device(), 1);
  }

  // Cuts each edge that leads to nothing wanted, so that ops skip that input's gradient. A node that is wanted, but
  // leads to nothing, stays with no edges.
  void keep_only_paths_to(std::span<const Edge> wanted) {
    absl::flat_hash_set<const void*> useful;
    for (const Edge& edge : wanted) {
      useful.insert(end_of(edge));
      captured_[end_of(edge)] = {};
    }
    const auto cut_useless = [&](std::vector<Edge>& edges) {
      for (Edge& edge : edges) {
        if (useful.contains(end_of(edge))) {
          reached_.insert(end_of(edge));
        } else {
          edge = {nullptr, nullptr, edge.sizes, edge.dtype};
        }
      }
      return std::ranges::any_of(edges, &Edge::is_connected);
    };
    for (auto node = nodes_.rbegin(); node != nodes_.rend(); ++node) {
      std::vector<Edge> edges = (*node)->edges;
      if (!cut_useless(edges)) continue;
      useful.insert(*node);
      kept_edges_[*node] = std::move(edges);
    }
    cut_useless(root_edges_);
    std::erase_if(nodes_, [&](const Node* node) { return !useful.contains(node); });
  }

  bool is_capturing() const { return !captured_.empty(); }

  std::span<const Edge> edges_of(const Node& node) const {
    if (!is_capturing()) return node.edges;
    const auto kept = kept_edges_.find(&node);
    return kept == kept_edges_.end() ? std::span<const Edge>() : kept->second;
  }

  void count_arrivals(std::span<const Edge> edges) {
    for (const Edge& edge : edges) {
      if (!edge.leaf) continue;
      ++leaves_[edge.leaf.get()].missing;
      std::shared_ptr<GradientListener> listener = listener_of(*edge.leaf);
      if (listener && std::ranges::count(listeners_, listener) == 0) listeners_.push_back(std::move(listener));
    }
  }

  std::shared_ptr<GradientListener> listener_of(const TensorImpl& leaf) const {
    return is_capturing() ? nullptr : leaf.listener.lock();
  }

  void run_node(Node& node) {
    const OriginScope scope({node.module, Pass::kBackward});
    const std::span<const Edge> edges = edges_of(node);
    Tensors grads = differentiate(node, edges);
    if (edges.empty()) return;
    if (shapes_) shapes_->add_outputs(edges, grads);
    if (!retains_graph_ && !node.saved.empty()) {
      node.saved_were_freed = std::any_of(node.saved.begin(), node.saved.end(), std::mem_fn(&Tensor::defined));
      if (node.saved_were_freed) node.saved.clear();
    }
    for (size_t i = 0; i < grads.size(); ++i) send(edges[i], std::move(grads[i]));
  }

  Tensors differentiate(const Node& node, std::span<const Edge> edges) {
    auto pending = pending_.extract(&node);
    if (pending.empty()) return Tensors(edges.size());
    OutputGrads& grads = pending.mapped();
    if (!node.hooks.empty()) grads[0] = through_hooks(node.hooks, std::move(grads[0]));
    if (is_capturing()) {
      if (captured_.contains(&node)) captured_[&node] = grads[0];
    } else if (const std::shared_ptr<TensorImpl> retainer = node.retains_grad.lock()) {
      accumulate(*retainer, arithmetic_.clone(grads[0]), arithmetic_);
    }
    if (edges.empty()) return {};
    require_saved_intact(node);
    if (shapes_) shapes_->enter(node, grads[0]);
    const auto take_gathered = [&](size_t input) { return std::exchange(gathered(edges[input]), {}); };
    return node.gradient({grads[0], grads, node.saved, edges, take_gathered, arithmetic_});
  }

  Tensor& gathered(const Edge& edge) {
    if (!edge.node) return leaves_[edge.leaf.get()].grad;
    return pending_.try_emplace(edge.node.get(), edge.node->outputs).first->second[edge.output];
  }

  void send(const Edge& edge, Tensor grad) {
    if (!edge.is_connected()) return;
    if (grad.defined()) {
      grad = arithmetic_.sum_to(grad, edge.sizes);
      if (grad.dtype() != edge.dtype) grad = arithmetic_.copy(grad, dense_like(spec_of(grad), edge.dtype));
      add_to(gathered(edge), std::move(grad), arithmetic_);
    }
    if (!edge.leaf || --leaves_[edge.leaf.get()].missing > 0) return;
    whole_.push_back(edge.leaf.get());
    deliver_whole_gradients(true);
  }

  // Delivering a deferred gradient would end its chain, so it may wait for the elementwise nodes that follow.
  void deliver_whole_gradients(bool may_wait) {
    for (; !whole_.empty(); whole_.pop_front()) {
      TensorImpl& leaf = *whole_.front();
      Tensor& total = leaves_[&leaf].grad;
      if (may_wait && total.defined() && is_deferred(total)) return;
      deliver(leaf, std::exchange(total, {}));
      if (const std::shared_ptr<GradientListener> listener = listener_of(leaf)) listener->on_ready(leaf);
    }
  }

  void deliver(TensorImpl& leaf, Tensor total) {
    if (!total.defined() || !leaf.is_trainable_leaf) return;
    total = through_hooks(leaf.hooks, std::move(total));
    if (is_capturing()) {
      captured_[&leaf] = std::move(total);
    } else {
      accumulate(leaf, total, arithmetic_);
    }
  }

  std::span<const Root> roots_;
  bool retains_graph_;
  const Arithmetic& arithmetic_;
  std::optional<BackwardShapes> shapes_ = CallShapes::are_wanted() ? std::optional(BackwardShapes()) : std::nullopt;
  std::vector<Edge> root_edges_;
  std::vector<Node*> nodes_;
  absl::flat_hash_map<const Node*, OutputGrads> pending_;
  absl::flat_hash_map<const TensorImpl*, Leaf> leaves_;
  std::deque<TensorImpl*> whole_;  // the leaves that have all their gradient, and have not been given it
  std::vector<std::shared_ptr<GradientListener>> listeners_;

  // For a pass that captures. The keys are ends of edges.
  absl::flat_hash_map<const void*, Tensor> captured_;
  absl::flat_hash_set<const void*> reached_;
  absl::flat_hash_map<const Node*, std::vector<Edge>> kept_edges_;
};

}  // namespace

Tensor gathered_to_add_to(const Backward& b, size_t input, const Spec& layout) {
  Tensor gathered = b.take_gathered(input);
  if (!gathered.defined()) return b.arithmetic.full(layout, b.grad.device(), 0);
  return is_sole_owner(gathered) && same_layout(spec_of(gathered), layout) ? gathered
                                                                           : b.arithmetic.copy(gathered, layout);
}

void run_backward(std::span<const Root> roots, const BackwardOptions& options, const Arithmetic& arithmetic) {
  BackwardPass("backward", roots, {}, options, arithmetic).run();
}

Tensors gradients_of(TensorList inputs, std::span<const Root> roots, const BackwardOptions& options, bool allow_unused,
                     const Arithmetic& arithmetic) {
  require(!inputs.empty(), "autograd::grad: there are no inputs");
  std::vector<Edge> wanted;
  for (const Tensor& input : inputs) {
    require(input.requires_grad(), "autograd::grad: input ", wanted.size(), " does not require grad");
    wanted.push_back(edge_to(input));
  }
  const auto require_used = [&](size_t input, bool is_used) {
    require(is_used || allow_unused, "autograd::grad: the outputs do not depend on input ", input,
            "; pass allow_unused to get an undefined tensor for it");
  };
  BackwardPass pass("autograd::grad", roots, wanted, options, arithmetic);
  for (size_t i = 0; i < wanted.size(); ++i) require_used(i, pass.reaches(wanted[i]));
  pass.run();
  Tensors grads;
  for (size_t i = 0; i < wanted.size(); ++i) {
    grads.push_back(pass.captured(wanted[i]));
    require_used(i, grads[i].defined());
  }
  return grads;
}

}  // namespace remat::internal
