// Choosing the terms to write, and writing them.
#include <remat/runtime/fusion/fuser.h>

#include <remat/base/error.h>

#include <algorithm>

namespace remat::internal {
namespace {

template <class Write>
bool fits(Write write) {
  try {
    write();
    return true;
  } catch (const OutOfMemory&) {
    return false;
  }
}

}  // namespace

// Whether a term may stay deferred: it is short, and computing it reads no more than reading it would.
class Fuser::Thrift {
 public:
  Thrift(Fuser& fuser, const Term& term) : fuser_(fuser), bytes_left_(element_size(term.spec.dtype)) {}

  // `offset` tells apart the slices through which a term is reached.
  bool allows(const Term& term, int64_t offset = 0) {
    if (term.is_patchwork() || --steps_left_ < 0) return false;
    return std::ranges::all_of(term.value->producer->inputs, [&](const Use& input) {
      const Spec& view = term.view(input);
      const int64_t start = offset + view.offset;
      const Term* source = Term::of(*input.value);
      if (source != nullptr && source->mark != fuser_.sweep_) return allows(*source, start);
      if (fuser_.is_a_burden(*input.value)) return false;
      const bool is_small = kNegligible * view.extent() <= term.spec.numel();
      return is_small || pay_for(*input.value, start, element_size(view.dtype));
    });
  }

 private:
  static constexpr int64_t kNegligible = 16;

  bool pay_for(const Value& source, int64_t start, size_t bytes) {
    const std::pair read(&source, start);
    if (std::ranges::count(reads_, read) > 0) return true;
    reads_.push_back(read);
    return std::exchange(bytes_left_, bytes_left_ - bytes) >= bytes;
  }

  Fuser& fuser_;
  size_t bytes_left_;  // for each element
  int steps_left_ = 24;
  absl::InlinedVector<std::pair<const Value*, int64_t>, 4> reads_;
};

// Terms alone keep it, and they are smaller than it is, or there may soon be no room to write them beside it.
bool Fuser::is_a_burden(const Value& written) {
  if (written.is_held()) return false;
  size_t bytes = labels_[written].padding + owner_.guard_bytes();
  for (const Use* use = written.readers; use != nullptr; use = use->next) {
    if (const Term* reader = Term::of(*use->recipe)) bytes += distinct_bytes(reader->view(*use));
  }
  return is_tight_ || bytes < written.bytes;
}

void Fuser::settle(std::span<Value* const> read, std::span<Value* const> written, size_t new_bytes,
                   bool is_elementwise) {
  if (terms_.empty()) return;
  ++sweep_;
  Terms required;
  for (const Value* value : read) choose_for(required, *value, false);
  for (const Value* value : written) choose_for(required, *value, true);
  if (expect(new_bytes) || !is_elementwise || !required.empty()) sweep(required);
}

// A workspace may have been sized to the room that there is now, so nothing is written while it fits.
void Fuser::make_way(size_t bytes) {
  if (engine_.live_bytes() + bytes > engine_.arena().capacity()) settle({}, {}, bytes, true);
}

void Fuser::expect_budget(size_t bytes) {
  const size_t capacity = engine_.arena().capacity();
  if (bytes < capacity) settle({}, {}, capacity - bytes, true);
}

bool Fuser::is_tight_with(size_t new_bytes) {
  const size_t unwritten = engine_.deferred_bytes() + patchwork_bytes_;
  return !is_evicting() && engine_.live_bytes() + unwritten + new_bytes > engine_.arena().capacity();
}

// Returns whether memory will be tight. A program that fitted its budget op by op must still fit it.
bool Fuser::expect(size_t new_bytes) {
  const bool is_tight = is_tight_with(new_bytes);
  if (is_tight && !is_tight_) first_unswept_ = 0;
  return is_tight_ = is_tight;
}

void Fuser::settle_one(const Value& value, bool writes) {
  ++sweep_;
  Terms required;
  choose_for(required, value, writes);
  if (!required.empty()) sweep(required);
}

void Fuser::finish() {
  fits([&] { sweep_all(); });
}

void Fuser::sweep_all() {
  ++sweep_;
  first_unswept_ = 0;
  sweep({}, true);
}

void Fuser::choose_for(Terms& chosen, const Value& value, bool writes) {
  Term* term = Term::of(value);
  if (term != nullptr && std::exchange(term->mark, sweep_) != sweep_) chosen.emplace_back(term->value);
  if (writes && !terms_.empty()) choose_held_readers(chosen, value);
}

// Once those are written, nothing keeps the readers in between.
void Fuser::choose_held_readers(Terms& chosen, const Value& value) {
  for (const Use* use = value.readers; use != nullptr; use = use->next) {
    Term* reader = Term::of(*use->recipe);
    if (reader != nullptr && reader->value->is_held()) {
      choose_for(chosen, *reader->value, false);
    } else if (reader != nullptr && std::exchange(reader->visit, sweep_) != sweep_) {
      choose_held_readers(chosen, *reader->value);
    }
  }
}

void Fuser::review_unheld() {
  for (const WeakValue& each : unheld_) {
    const Value* value = each.get();
    if (value == nullptr || !value->awaits_readers || !is_a_burden(*value)) continue;
    for (const Use* use = value->readers; use != nullptr; use = use->next) {
      if (const Term* reader = Term::of(*use->recipe)) first_unswept_ = std::min(first_unswept_, reader->serial);
    }
  }
  unheld_.clear();
}

void Fuser::sweep(const Terms& required, bool finishes) {
  review_unheld();
  Terms chosen = required;
  auto next = terms_.end();
  while (next != terms_.begin() && (*std::prev(next))->serial >= first_unswept_) --next;
  for (; next != terms_.end(); ++next) {
    Term& term = **next;
    // No chain can read a patchwork, so its readers will need it written.
    const bool is_wanted = term.value->is_held() || term.is_patchwork();
    if (term.mark == sweep_ || !is_wanted) continue;
    if (!(finishes && term.value->is_unread) && Thrift(*this, term).allows(term)) continue;
    term.mark = sweep_;
    chosen.emplace_back(term.value);
  }
  first_unswept_ = swept_at_ = next_serial_;
  std::ranges::sort(chosen, {}, &WeakValue::id);
  const ThrashGuard& guard = engine_.guard();
  const uint64_t times_tripped = guard.times_tripped();
  try {
    return write_all(chosen);
  } catch (const OutOfMemory&) {
    // If the program were not told that recomputation has run away, each of its ops could take as long again.
    if (guard.times_tripped() != times_tripped) throw;
    // The same op would only fail again.
    const auto has_failed = [&](WeakValue each) { return each.term() != nullptr && builder_.is_only(*each.term()); };
    if (std::ranges::any_of(required, has_failed)) throw;
  }
  if (!is_evicting()) write_in_turn(chosen);
  // What this op does not need must not fail it.
  for (const WeakValue term : required) write_alone(term, false);
}

// One at a time and in the program's order, they need no more room than the program would have without fusion.
void Fuser::write_in_turn(const Terms& terms) {
  for (const WeakValue term : terms) {
    if (!fits([&] { write_alone(term, true); }) && !fits([&] { write_alone(term, false); })) return;
  }
}

// Neighbours that share work go in one chain.
void Fuser::write_all(const Terms& terms) {
  builder_.clear();
  const auto is_added = [&](WeakValue each) {
    if (each.term() == nullptr || (builder_.add(*each.term()) && chain_is_affordable())) return true;
    builder_.take_back();
    return false;
  };
  for (const WeakValue term : terms) {
    if (is_added(term)) continue;
    const bool had_company = !builder_.outputs().empty();
    if (had_company) submit_chain();
    if (!had_company || !is_added(term)) write_alone(term, true);
  }
  if (!builder_.outputs().empty()) submit_chain();
}

void Fuser::write_alone(WeakValue term, bool fuses) {
  while (term.term() != nullptr) {
    builder_.clear();
    const bool is_whole = builder_.add(*term.term());
    if (is_whole && (builder_.place_to_cut() == nullptr || (fuses && chain_is_affordable()))) return submit_chain();
    write_alone(builder_.place_to_cut()->value, fuses);
  }
}

// A chain needs all its operands at once, and again at each recomputation, when there may be less room than now. While
// the program fits, a chain must not be what starts the evictions, since its ops may fit one at a time.
bool Fuser::chain_is_affordable() {
  if (builder_.is_trivial()) return true;
  if (is_evicting()) return builder_.evictable_bytes() / 2 * 3 <= engine_.room();
  size_t bytes = engine_.live_bytes();
  for (const Term* output : builder_.outputs()) bytes += room_for(output->spec.bytes());
  return bytes <= engine_.arena().capacity();
}

// Were the chain's tensors too large, its ops would go in parts.
CallParts Fuser::parts_for_trace(const Chain& chain, size_t input_count) const {
  const auto depends_on_place = [](const Chain::Step& step) {
    return step.op != nullptr && step.op->depends_on_place();
  };
  const auto has_place = [&](const Chain::Pass& pass) { return std::ranges::any_of(pass.steps, depends_on_place); };
  const bool has_parts = splitter_.is_traced() && (input_count > 0 || current_origin().pass == Pass::kBackward) &&
                         std::ranges::none_of(chain.passes, has_place);
  return has_parts ? all_in_parts(input_count) : CallParts();
}

// If it throws, the builder still has the chain.
void Fuser::submit_chain() {
  const std::vector<Term*>& terms = builder_.outputs();
  const Pass callers_pass = current_origin().pass;
  const OriginScope origin(labels_[*terms.back()->value].origin);
  absl::InlinedVector<size_t, 4> bytes;
  for (const Term* term : terms) bytes.push_back(term->spec.bytes() + owner_.guard_bytes());
  const Values values = owner_.execute_chain(builder_, {.output_bytes = bytes}, callers_pass);

  // A term's readers come after it, so none of these goes before its turn.
  for (size_t i = 0; i < values.size(); ++i) {
    Value* deferred = terms[i]->value;
    Label& label = labels_[*values[i]];
    label.name = labels_[*deferred].name;
    label.cause = labels_[*deferred].cause;
    label.origin = labels_[*deferred].origin;
    if (!deferred->is_held()) unheld_.emplace_back(values[i]);
    splitter_.replace(deferred, values[i]);
  }
  builder_.clear();
}

}  // namespace remat::internal
