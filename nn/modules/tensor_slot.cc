#include <remat/nn/modules/tensor_slot.h>

#include <remat/runtime/tensor/tensor_impl.h>

#include <mutex>

namespace remat::internal {

TensorSlot::TensorSlot(Kind kind, const Tensor& tensor, const Tensor* member)
    : kind_(kind), began_defined_(tensor.defined()), member_(member), held_(tensor) {
  if (tensor.defined()) first_ = TensorAccess::handle(tensor);
}

Tensor TensorSlot::tensor(ModuleId owner) const {
  if (member_ == nullptr) return held_;
  // Threads may list a module's tensors at once. The one that is let go is freed outside the lock.
  static std::mutex mutex;
  Tensor let_go;
  const std::lock_guard lock(mutex);
  const Tensor& member = *member_;
  if (kind_ == Kind::kParameter && member.defined()) {
    // `weight = original * mask` is a result, and the parameter is still the original.
    if (!member.is_leaf()) return held_;
    // Under NoGradGuard such a result looks like a frozen weight, so the original is kept for when it is needed again.
    if (!member.requires_grad() && impl_of(member).owner == kNoModule) return member;
  }
  if (member.defined() && impl_of(member).owner == kNoModule) impl_of(member).owner = owner;
  let_go = std::exchange(held_, member);
  return member;
}

bool NamedSlot::was_reassigned() const { return !tensor.defined() || first.lock() != TensorAccess::handle(tensor); }

}  // namespace remat::internal
