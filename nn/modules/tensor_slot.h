#pragma once

#include <remat/runtime/account/origin.h>
#include <remat/runtime/tensor/tensor.h>

#include <memory>
#include <string>

namespace remat::internal {

// What one name in a module stands for: a parameter or a buffer. If the slot is bound to a member of the module, it
// follows assignments to that member.
class TensorSlot {
 public:
  enum class Kind : uint8_t { kParameter, kBuffer, kOptionalBuffer };

  // `member` may be null.
  TensorSlot(Kind kind, const Tensor& tensor, const Tensor* member);

  Kind kind() const { return kind_; }
  bool began_defined() const { return began_defined_; }
  // Undefined if the member is. A tensor that belongs to no module yet becomes `owner`'s.
  Tensor tensor(ModuleId owner) const;
  // The tensor that it began with, which it does not keep alive once the member has another.
  const std::weak_ptr<TensorImpl>& first() const { return first_; }

 private:
  Kind kind_;
  bool began_defined_;
  const Tensor* member_;
  std::weak_ptr<TensorImpl> first_;
  mutable Tensor held_;
};

// A slot as it is now, under its dotted path.
struct NamedSlot {
  std::string name;
  TensorSlot::Kind kind;
  Tensor tensor;  // undefined if the member has been emptied
  std::weak_ptr<TensorImpl> first;

  bool is_parameter() const { return kind == TensorSlot::Kind::kParameter; }
  bool was_reassigned() const;
};

}  // namespace remat::internal
