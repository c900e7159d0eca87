// Making terms, and letting go of them.
#include <remat/runtime/tensor/fusion/deferral.h>

#include <remat/runtime/tensor/context.h>
#include <remat/runtime/tensor/fusion/projection.h>

#include <algorithm>

namespace remat::internal {
namespace {

// It bounds the recursions over terms.
constexpr int kDeepestTerm = 64;
// The device may be idle while ops are deferred.
constexpr uint64_t kMostUnswept = 256;

size_t distinct_bytes(const Spec& view) {
  return std::min(view.bytes(), static_cast<size_t>(view.extent()) * element_size(view.dtype));
}

// A patch lies on constant ground, and beside the other patches.
bool can_patch(const Term& term, const Spec& place) {
  if (term.is_constant()) return true;
  if (!term.has_ground() || term.operands.size() > Deferral::kMostPatches) return false;
  return std::all_of(term.operands.begin() + 1, term.operands.end(),
                     [&](const Term::Operand& patch) { return are_apart(patch.spec, place, term.spec); });
}

}  // namespace

bool Deferral::try_to_defer(const OpPtr& op, TensorList inputs, Storage& result) {
  if (op->fuser() == nullptr || result.made_as.numel() < least_elements_) return false;
  fuse_ = op->fuser();
  std::optional<Term::Operands> operands = operands_for(inputs, result.bytes, true);
  if (operands) hold(result, make_deferred(result.made_as, op->name(), op, std::move(*operands)));
  return operands.has_value();
}

// Only a deferred target can wait. One that has its bytes is overwritten where it lies, as the program expects.
bool Deferral::try_to_defer_write(const OpPtr& op, TensorList inputs, const Tensor& target) {
  Storage& storage = storage_of(target);
  const Spec& place = spec_of(target);
  if (op->fuser() == nullptr || storage.value != nullptr || place.numel() == 0) return false;
  const bool is_whole = covers_storage(target);
  if (!is_whole && !can_patch(*storage.term, place)) return false;
  // Should the chain be cut, the old version and the new are written side by side. A sweep might write the target.
  stop_owing(*storage.term);
  std::optional<Term::Operands> operands = operands_for(inputs, 2 * storage.bytes, false);
  if (!operands) return false;
  if (is_whole) {
    hold(storage, make_deferred(place, op->name(), op, std::move(*operands)));
    return true;
  }

  const std::shared_ptr<Term> old = storage.term;
  Term::Operands patches = old->is_patchwork() ? old->operands : Term::Operands{{old, old->spec}};
  for (Term::Operand& operand : *operands) {
    if (operand.term == old) operand.term = patches[0].term;
  }
  patches.push_back({make_deferred(dense_like(place, place.dtype), op->name(), op, std::move(*operands)), place});
  int64_t covered = 0;
  for (const Term::Operand& patch : std::span(patches).subspan(1)) covered += patch.spec.numel();
  if (covered == old->spec.numel()) patches.erase(patches.begin());
  hold(storage, make_deferred(old->spec, op->name(), nullptr, std::move(patches)));
  return true;
}

bool Deferral::would_defer(const Spec& result) {
  return result.numel() >= least_elements_ && has_room(2 * result.bytes());
}

bool Deferral::is_evicting() { return context_.device().is_remat() && context_.engine().is_over_budget(); }

// An op that may not fit is not deferred, so that OutOfMemory comes from that op. Where its inputs can be evicted, they
// count as two more tensors like its result.
bool Deferral::has_room(size_t bytes) {
  const Engine& engine = context_.engine();
  if (is_evicting()) return fits_beside_unevictable(3 * bytes);
  return engine.live_bytes() + owed_bytes_ + room_for(bytes) <= engine.arena().capacity();
}

// Counting the unevictable bytes takes a walk over all blocks, which a small request is not worth.
bool Deferral::fits_beside_unevictable(size_t bytes) {
  const Engine& engine = context_.engine();
  const size_t capacity = engine.arena().capacity();
  return bytes <= capacity / 64 || bytes + (engine.is_streaming() ? 0 : engine.unevictable_bytes()) <= capacity;
}

size_t Deferral::room_for(size_t bytes) { return block_bytes(bytes + context_.debug().guard_bytes); }

// Nothing if the op cannot wait, and then what was deferred may have been written.
std::optional<Term::Operands> Deferral::operands_for(TensorList inputs, size_t new_bytes, bool may_sweep) {
  int depth = 0;
  for (const Tensor& input : inputs) {
    if (!input.defined()) continue;
    const Storage& storage = storage_of(input);
    if (storage.context.get() != &context_) return std::nullopt;
    if (storage.value != nullptr) continue;
    stop_owing(*storage.term);
    depth = std::max(depth, storage.term->depth);
  }
  if (depth >= kDeepestTerm || next_serial_ >= swept_at_ + kMostUnswept) {
    if (!may_sweep) return std::nullopt;
    settle(depth >= kDeepestTerm ? inputs : TensorList(), {});
  }
  if (!has_room(new_bytes)) {
    expect(new_bytes);
    sweep_all();
    return std::nullopt;
  }
  Term::Operands operands;
  for (const Tensor& input : inputs) {
    Term::Operand& operand = operands.emplace_back();
    if (!input.defined()) continue;
    Storage& storage = storage_of(input);
    if (storage.term == nullptr) {
      storage.term = make_term(storage.made_as);
      storage.term->holder = &storage;
      storage.term->value = storage.value;
    }
    operand = {storage.term, spec_of(input)};
  }
  return operands;
}

std::shared_ptr<Term> Deferral::make_term(const Spec& spec) {
  std::shared_ptr<Term> term(new Term, [this](Term* dead) {
    if (dead->is_deferred) stop_deferring(*dead);
    if (dead->value != nullptr) context_.engine().release(dead->value);
    delete dead;
  });
  term->spec = spec;
  return term;
}

std::shared_ptr<Term> Deferral::make_deferred(const Spec& spec, const char* name, OpPtr op, Term::Operands operands) {
  std::shared_ptr<Term> term = make_term(spec);
  term->op = std::move(op);
  term->operands = std::move(operands);
  term->name = name;
  term->origin = current_origin();
  term->serial = next_serial_++;
  term->entry = deferred_.insert(deferred_.end(), term.get());
  term->is_deferred = true;
  for (const Term::Operand& operand : term->operands) {
    if (operand.term == nullptr) continue;
    operand.term->readers.push_back(term.get());
    operand.term->bytes_read += distinct_bytes(operand.spec);
    if (operand.term->is_deferred) term->depth = std::max(term->depth, operand.term->depth + 1);
  }
  return term;
}

void Deferral::hold(Storage& storage, std::shared_ptr<Term> term) {
  if (storage.term != nullptr) let_go(storage);
  term->holder = &storage;
  term->is_owed = true;
  owed_bytes_ += room_for(storage.bytes);
  held_bytes_ += room_for(storage.bytes);
  storage.term = std::move(term);
}

void Deferral::let_go(Storage& storage) {
  const std::shared_ptr<Term> term = std::exchange(storage.term, nullptr);
  stop_owing(*term);
  term->holder = nullptr;
  if (term->is_deferred) {
    held_bytes_ -= room_for(storage.bytes);
    return;
  }
  context_.labels()[*term->value].holder = term.get();
  review_written(*term);
}

void Deferral::stop_owing(Term& term) {
  if (std::exchange(term.is_owed, false)) owed_bytes_ -= room_for(term.spec.bytes());
}

void Deferral::stop_deferring(Term& term) {
  stop_owing(term);
  if (term.holder != nullptr) held_bytes_ -= room_for(term.spec.bytes());
  term.is_deferred = false;
  term.op = nullptr;
  deferred_.erase(term.entry);
  for (const Term::Operand& operand : std::exchange(term.operands, {})) {
    if (operand.term == nullptr) continue;
    auto& readers = operand.term->readers;
    readers.erase(std::ranges::find(readers, &term));
    operand.term->bytes_read -= distinct_bytes(operand.spec);
    if (!operand.term->is_deferred) review_written(*operand.term);
  }
}

// A written term has lost a reader or its holder.
void Deferral::review_written(Term& term) {
  if (term.readers.empty() && term.holder != nullptr) {
    term.value = nullptr;
    std::exchange(term.holder, nullptr)->term = nullptr;
  } else if (!term.readers.empty() && term.is_a_burden(is_tight_)) {
    first_unswept_ = std::min(first_unswept_, term.readers[0]->serial);
  }
}

}  // namespace remat::internal
