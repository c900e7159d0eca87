// Making terms, and letting go of them.
#include <remat/runtime/fusion/fuser.h>

#include <remat/runtime/fusion/projection.h>

#include <algorithm>

namespace remat::internal {
namespace {

// It bounds the recursions over terms.
constexpr int kDeepestTerm = 64;
// The device may be idle while ops are deferred.
constexpr uint64_t kMostUnswept = 256;

// A patch lies on constant ground, and beside the other patches.
bool can_patch(const Term& term, const Spec& place) {
  if (term.is_constant()) return true;
  if (!term.has_ground() || term.operand_count() > Fuser::kMostPatches) return false;
  for (size_t patch = 1; patch < term.operand_count(); ++patch) {
    if (!are_apart(term.view(patch), place, term.spec)) return false;
  }
  return true;
}

bool is_too_deep(const Term::Operands& operands) {
  return std::ranges::any_of(operands, [](const Term::Operand& operand) {
    const Term* term = operand.value != nullptr ? Term::of(*operand.value) : nullptr;
    return term != nullptr && term->depth >= kDeepestTerm;
  });
}

absl::InlinedVector<Value*, 4> values_of(const Term::Operands& operands) {
  absl::InlinedVector<Value*, 4> values;
  for (const Term::Operand& operand : operands) {
    if (operand.value != nullptr) values.push_back(operand.value);
  }
  return values;
}

}  // namespace

Value* Fuser::try_to_defer(ElementwisePtr op, const Spec& result, absl::FunctionRef<Term::Operands()> operands) {
  Term::Operands read = operands();
  if (is_sweep_due(read)) {
    settle(values_of(is_too_deep(read) ? read : Term::Operands()), {});
    read = operands();
  }
  const char* name = op->name();
  return claim_room(result.bytes()) ? make_term(result, name, std::move(op), read) : nullptr;
}

// Only a deferred target can wait. One that has its bytes is overwritten where it lies, as the program expects.
Value* Fuser::try_to_defer_write(ElementwisePtr op, const Term::Operand& target, Term::Operands operands) {
  const Spec& place = target.spec;
  const Term* old = Term::of(*target.value);
  const bool is_whole = place.numel() == old->spec.numel() && place.is_dense();
  if (place.numel() == 0 || (!is_whole && !can_patch(*old, place))) return nullptr;
  engine_.note_read(target.value);
  // A sweep might write the target. Should the chain be cut, the old version and the new are written side by side.
  if (is_sweep_due(operands) || !claim_room(2 * old->spec.bytes())) return nullptr;
  const char* name = op->name();
  if (is_whole) return make_term(place, name, std::move(op), operands);

  Term::Operands patches;
  for (size_t i = 0; i < old->operand_count(); ++i) patches.push_back({old->source(i), old->view(i)});
  if (old->is_constant()) patches.push_back({old->value, old->spec});
  for (Term::Operand& operand : operands) {
    if (operand.value == old->value) operand.value = patches[0].value;
  }
  Value* patch = make_term(dense_like(place, place.dtype), name, std::move(op), operands);
  patches.push_back({patch, place});
  int64_t covered = 0;
  for (const Term::Operand& each : std::span(patches).subspan(1)) covered += each.spec.numel();
  if (covered == old->spec.numel()) patches.erase(patches.begin());
  Value* next = make_term(old->spec, name, nullptr, patches);
  engine_.release(patch);
  return next;
}

bool Fuser::would_defer(const Spec& result) {
  return is_worth_deferring(result.numel()) && has_room(2 * result.bytes());
}

bool Fuser::is_evicting() { return has_lineage_ && engine_.is_over_budget(); }

// An op that may not fit is not deferred, so that OutOfMemory comes from that op. Where its inputs can be evicted, they
// count as two more tensors like its result.
bool Fuser::has_room(size_t bytes) {
  if (is_evicting()) return 3 * bytes <= engine_.room();
  return engine_.live_bytes() + engine_.unread_deferred_bytes() + patchwork_bytes_ + room_for(bytes) <=
         engine_.arena().capacity();
}

size_t Fuser::room_for(size_t bytes) { return block_bytes(bytes + owner_.guard_bytes()); }

// It also notes that the operands are read.
bool Fuser::is_sweep_due(const Term::Operands& operands) {
  for (Value* value : values_of(operands)) engine_.note_read(value);
  return is_too_deep(operands) || next_serial_ >= swept_at_ + kMostUnswept;
}

// If there is none, what was deferred may have been written.
bool Fuser::claim_room(size_t new_bytes) {
  if (has_room(new_bytes)) return true;
  expect(new_bytes);
  sweep_all();
  return false;
}

Value* Fuser::make_term(const Spec& spec, const char* name, ElementwisePtr op, const Term::Operands& operands) {
  const auto inputs = values_of(operands);
  auto task = std::make_unique<Term>(spec, std::move(op), operands);
  Term& term = *task;
  const size_t bytes = spec.bytes() + owner_.guard_bytes();
  term.value =
      owner_.defer_term({.task = std::move(task), .name = name, .inputs = inputs, .output_bytes = {&bytes, 1}})[0];
  if (term.is_patchwork()) patchwork_bytes_ += term.value->bytes;
  term.serial = next_serial_++;
  term.entry = terms_.insert(terms_.end(), &term);
  return term.value;
}

void Fuser::release(Value* value) {
  const WeakValue released(value);
  engine_.release(value);
  if (released.get() != nullptr && value->awaits_readers && !value->is_deferred && !terms_.empty())
    unheld_.push_back(released);
}

void Fuser::on_destroy(const Value& value) {
  const Term* term = Term::of(value);
  if (term == nullptr) return;
  terms_.erase(term->entry);
  if (term->is_patchwork()) patchwork_bytes_ -= value.bytes;
  for (const Use& input : value.producer->inputs) {
    if (!input.value->is_deferred && !input.value->is_held()) unheld_.emplace_back(input.value);
  }
  if (terms_.empty()) unheld_.clear();
}

}  // namespace remat::internal
