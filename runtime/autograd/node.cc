#include <remat/runtime/autograd/node.h>

#include <remat/base/check.h>
#include <remat/runtime/tensor/modes.h>

#include <algorithm>
#include <utility>

namespace remat {
namespace internal {
namespace {

std::atomic<uint64_t> next_sequence = 0;

// A zeroed stand-in for the base's stretch of storage, in which both the base and a view of it can be addressed.
class GradientBuffer {
 public:
  GradientBuffer(const Spec& base, const Backward& b)
      : origin_(base.offset),
        flat_(b.arithmetic.full(contiguous_spec(base.extent(), b.grad.dtype()), b.grad.device(), 0)) {}

  Tensor at(const Spec& spec) const {
    return alias(flat_, {flat_.dtype(), spec.sizes, spec.strides, spec.numel() == 0 ? 0 : spec.offset - origin_});
  }

 private:
  int64_t origin_;
  Tensor flat_;
};

Spec without_broadcast(Spec spec) {
  for (size_t dim = 0; dim < spec.rank(); ++dim) {
    if (spec.strides[dim] == 0) spec.sizes[dim] = std::min<int64_t>(spec.sizes[dim], 1);
  }
  return spec;
}

// After a recorded write to the storage, a view's history is that of the base as it is now.
void refresh_view(TensorImpl& view) {
  if (!view.base || view.viewed_without_grad || view.base_history == view.base->history) return;
  view.base_history = view.base->history;
  const auto gradient = [base = view.base->spec, region = without_broadcast(view.spec)](const Backward& b) {
    const GradientBuffer buffer(base, b);
    b.arithmetic.copy_into(buffer.at(region), b.arithmetic.sum_to(b.grad, region.sizes));
    return Tensors{buffer.at(base)};
  };
  const bool retains = view.grad_fn && !view.grad_fn->retains_grad.expired();
  auto node = make_node("view", {edge_to(TensorAccess::wrap(view.base))}, {}, gradient);
  if (retains) std::swap(node->retains_grad, view.grad_fn->retains_grad);
  view.grad_fn = std::move(node);
}

void replace_history(TensorImpl& impl, std::shared_ptr<Node> node) {
  if (impl.grad_fn) std::swap(node->retains_grad, impl.grad_fn->retains_grad);
  impl.grad_fn = std::move(node);
  ++impl.history;
}

}  // namespace

Node::Node(const char* op, GradientFunction function)
    : name(op), sequence(next_sequence++), gradient(std::move(function)) {}

// A long chain of nodes would overflow the stack if each destroyed the next.
Node::~Node() {
  std::vector<std::shared_ptr<Node>> orphans;
  const auto adopt = [&](Node& node) {
    for (Edge& edge : node.edges) {
      if (edge.node) orphans.push_back(std::move(edge.node));
    }
  };
  adopt(*this);
  while (!orphans.empty()) {
    const std::shared_ptr<Node> node = std::move(orphans.back());
    orphans.pop_back();
    if (node.use_count() == 1) adopt(*node);
  }
}

std::shared_ptr<Node> make_node(const char* name, std::vector<Edge> edges, TensorList saved,
                                GradientFunction gradient) {
  auto node = std::make_shared<Node>(name, std::move(gradient));
  node->edges = std::move(edges);
  for (const Tensor& tensor : saved) {
    node->saved.push_back(tensor.defined() ? tensor.detach() : Tensor());
    node->saved_versions.push_back(tensor.defined() ? storage_of(tensor).version.load() : 0);
  }
  return node;
}

Edge edge_to(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  TensorImpl& impl = impl_of(tensor);
  refresh_view(impl);
  return {impl.grad_fn, !impl.grad_fn && impl.is_trainable_leaf ? TensorAccess::handle(tensor) : nullptr,
          impl.spec.sizes, impl.spec.dtype};
}

bool wants_gradient(TensorList inputs) {
  return GradMode::is_enabled() && std::any_of(inputs.begin(), inputs.end(), [](const Tensor& input) {
           return input.defined() && input.requires_grad();
         });
}

void attach_gradient(const Tensor& result, const char* name, TensorList inputs, TensorList saved,
                     GradientFunction gradient) {
  if (!result.is_floating_point()) return;
  std::vector<Edge> edges;
  edges.reserve(inputs.size());
  for (const Tensor& input : inputs) edges.push_back(edge_to(input));
  impl_of(result).grad_fn = make_node(name, std::move(edges), saved, std::move(gradient));
}

void attach_elementwise_gradient(const Tensor& result, const char* name, TensorList inputs, TensorList saved,
                                 GradientFunction gradient) {
  attach_gradient(result, name, inputs, saved, std::move(gradient));
  if (result.is_floating_point()) impl_of(result).grad_fn->is_elementwise = true;
}

Tensor make_view(const Tensor& source, const Spec& spec, const char* name, GradientFunction gradient) {
  Tensor view = alias(source, spec);
  const TensorImpl& from = impl_of(source);
  TensorImpl& impl = impl_of(view);
  impl.base = from.base ? from.base : TensorAccess::handle(source);
  impl.base_history = impl.base->history;
  impl.viewed_without_grad = from.viewed_without_grad || !GradMode::is_enabled();
  if (wants_gradient({source})) attach_elementwise_gradient(view, name, {source}, {}, std::move(gradient));
  return view;
}

void require_writable(const char* op, const Tensor& target, TensorList other_inputs) {
  const TensorImpl& impl = impl_of(target);
  require(!impl.spec.is_broadcast(), op, ": cannot write to an expanded tensor of shape ", target.sizes(),
          ", whose elements share memory; clone() it first");
  if (!GradMode::is_enabled()) return;
  require(!impl.is_trainable_leaf, op, ": cannot write in place to a leaf tensor that requires grad; use NoGradGuard");
  if (!impl.base) return;
  require(!impl.base->is_trainable_leaf, op,
          ": cannot write in place to a view of a leaf tensor that requires grad; use NoGradGuard");
  require(!impl.viewed_without_grad || !(impl.base->grad_fn || wants_gradient(other_inputs)), op,
          ": cannot write in place, with grad mode on, to a view that was made under NoGradGuard");
}

void attach_gradient_in_place(const Tensor& target, const char* name, TensorList other_inputs, TensorList saved,
                              GradientFunction gradient) {
  if (!target.is_floating_point()) return;
  std::vector<Edge> edges{edge_to(target)};
  for (const Tensor& input : other_inputs) edges.push_back(edge_to(input));
  std::shared_ptr<Node> written = make_node(name, std::move(edges), saved, std::move(gradient));
  TensorImpl& impl = impl_of(target);
  if (!impl.base) return replace_history(impl, std::move(written));

  // The base is now its old self with the view's region replaced.
  const auto split = [base = impl.base->spec, region = impl.spec](const Backward& b) {
    const GradientBuffer buffer(base, b);
    b.arithmetic.copy_into(buffer.at(base), b.grad);
    const Tensor inside = b.arithmetic.clone(buffer.at(region));
    b.arithmetic.clear(buffer.at(region));
    return Tensors{buffer.at(base), inside};
  };
  edges = {edge_to(TensorAccess::wrap(impl.base)), Edge{std::move(written), nullptr, target.sizes(), target.dtype()}};
  replace_history(*impl.base, make_node("write to a view", std::move(edges), {}, split));
}

}  // namespace internal

using internal::impl_of;
using internal::require;

bool Tensor::requires_grad() const {
  internal::refresh_view(impl_of(*this));
  return impl_->is_trainable_leaf || impl_->grad_fn != nullptr;
}

bool Tensor::is_leaf() const { return !requires_grad() || impl_->grad_fn == nullptr; }

Tensor Tensor::requires_grad_(bool requires_grad) const {
  if (!is_leaf()) {
    require(requires_grad, "requires_grad_: only a leaf tensor can stop requiring grad; use detach()");
    return *this;
  }
  if (requires_grad) {
    require(is_floating_point(), "requires_grad_: only floating-point tensors can require grad, got ", dtype());
    internal::end_lineage(*this, internal::Role::kParameter, impl_->owner);
    impl_->base = nullptr;  // from here on, it is the root of its own history
    impl_->viewed_without_grad = false;
  }
  impl_->is_trainable_leaf = requires_grad;
  return *this;
}

Tensor Tensor::grad() const {
  const std::lock_guard lock(impl_of(*this).grad_mutex);
  return impl_->grad;
}

Tensor& Tensor::mutable_grad() const { return impl_of(*this).grad; }

void Tensor::retain_grad() const {
  require(requires_grad(), "retain_grad: the tensor does not require grad");
  if (impl_->grad_fn) impl_->grad_fn->retains_grad = impl_;
}

unsigned Tensor::add_hook(std::function<Tensor(const Tensor&)> hook) const {
  require(requires_grad(), "register_hook: the tensor does not require grad");
  require(hook != nullptr, "register_hook: the function is empty");
  const auto added = impl_->hooks.emplace_back(std::make_shared<internal::GradientHook>());
  added->function = std::move(hook);
  if (impl_->grad_fn) impl_->grad_fn->hooks.push_back(added);
  return static_cast<unsigned>(impl_->hooks.size() - 1);
}

void Tensor::remove_hook(unsigned position) const {
  internal::GradientHooks& hooks = impl_of(*this).hooks;
  require(position < hooks.size(), "remove_hook: the tensor has no hook ", position);
  if (hooks[position]) std::exchange(hooks[position], nullptr)->is_removed = true;
}

Tensor Tensor::detach() const { return internal::alias(*this, internal::spec_of(*this)); }

}  // namespace remat
