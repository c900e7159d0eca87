#pragma once

#include <remat/runtime/engine/value.h>
#include <remat/runtime/fusion/elementwise.h>
#include <remat/runtime/spec/spec.h>

#include <list>
#include <typeinfo>

namespace remat::internal {

// The task of a deferred value (runtime/engine/engine_deferred.cc) that waits to be fused. It is one of two things:
//
// - A *step*: an elementwise op on its operands.
// - A *patchwork*: each operand fills the part that its spec names. A first one as large as the whole is the ground,
//   which shows where the others leave gaps.
//
// The recipe has the operands' values, each of which is a term too or has been written.
class Term final : public Task {
 public:
  struct Operand {
    Value* value = nullptr;  // null if it was left out
    Spec spec{};
  };
  using Operands = absl::InlinedVector<Operand, 3>;
  using Positions = absl::InlinedVector<int, 3>;
  static constexpr int kLeftOut = -1;

  // Null for a value that has been written, or is computed in parts.
  static Term* of(const Value& value) { return value.is_deferred ? of(*value.producer) : nullptr; }
  static Term* of(const Recipe& recipe) {
    Task* task = recipe.task.get();
    return recipe.is_deferred && typeid(*task) == typeid(Term) ? static_cast<Term*>(task) : nullptr;
  }

  Term(const Spec& own_spec, ElementwisePtr own_op, const Operands& operands) : spec(own_spec), op(std::move(own_op)) {
    for (const Operand& operand : operands) {
      positions_.push_back(operand.value != nullptr ? static_cast<int>(input_specs_.size()) : kLeftOut);
      if (operand.value == nullptr) continue;
      input_specs_.push_back(operand.spec);
      if (const Term* source = of(*operand.value)) depth = std::max(depth, source->depth + 1);
    }
  }
  // For a recipe whose inputs are not the operands in order. `positions` says which input each operand is.
  Term(const Spec& own_spec, ElementwisePtr own_op, Specs input_specs, Positions positions)
      : spec(own_spec), op(std::move(own_op)), positions_(std::move(positions)), input_specs_(std::move(input_specs)) {}
  void run(const Placement& /*placement*/) override {}

  size_t operand_count() const { return positions_.size(); }
  Value* source(size_t operand) const {
    return positions_[operand] == kLeftOut ? nullptr : value->producer->inputs[positions_[operand]].value;
  }
  // These two are for an operand that is not left out.
  const Spec& view(size_t operand) const { return input_specs_[positions_[operand]]; }
  const Spec& view(const Use& input) const { return input_specs_[&input - input.recipe->inputs.data()]; }

  bool is_patchwork() const { return op == nullptr; }
  bool has_ground() const { return is_patchwork() && view(0).numel() == spec.numel(); }
  // Every element is the same number.
  bool is_constant() const { return positions_.empty(); }

  Spec spec;  // dense, and the whole storage
  ElementwisePtr op;
  Value* value = nullptr;
  uint64_t serial = 0;
  std::list<Term*>::iterator entry;
  int depth = 0;       // of the terms behind it, when it was made
  uint64_t mark = 0;   // the last sweep that chose it
  uint64_t visit = 0;  // the last that passed through it

 private:
  Positions positions_;  // by operand, among the recipe's inputs
  Specs input_specs_;
};

// Names a value that may be written or cease to exist meanwhile. Its memory stays, and goes to another (slots.h).
class WeakValue {
 public:
  WeakValue(Value* value) : value_(value), id_(value->id) {}

  uint64_t id() const { return id_; }
  Value* get() const { return value_->id == id_ && value_->bytes > 0 ? value_ : nullptr; }
  Term* term() const { return get() != nullptr ? Term::of(*value_) : nullptr; }

 private:
  Value* value_;
  uint64_t id_;
};

}  // namespace remat::internal
