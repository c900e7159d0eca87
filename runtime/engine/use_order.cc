#include <remat/runtime/engine/use_order.h>

#include <algorithm>
#include <ranges>

namespace remat::internal {
namespace {

// A value is young until this many more have been made, which is about two layers' worth.
constexpr uint64_t kYouth = 256;

}  // namespace

void UseOrder::note_use(Value* value, Use use) {
  if (value->has_lineage || value->is_external() || !host_.has_budget()) return;
  const bool is_temporary = use != Use::kLasting && !claims_[*value].is_upload && !history_.knows(*value) &&
                            value->id + kYouth >= lineage_.next_id();
  // A pending write was logged when the program asked for it.
  const bool is_logged = use != Use::kUnplanned && !is_temporary && !pending_.uses(*value).any();
  const Place from = history_.cursor();
  if (is_logged) history_.add(value, now_ns_, use == Use::kPlanned);
  const Place to = history_.cursor();
  // The uses that the cursor has passed are no longer the next ones. After a long jump, a new sort is quicker.
  if (to < from || to - from > foreseen_.size() + absent_.size()) is_sorted_ = false;
  if (!is_sorted_) return;
  for (Place place = from; place < to; ++place) {
    if (Value* passed = history_.value_at(place); passed != nullptr && passed != value) file(passed);
  }
  file(value);
}

void UseOrder::forget(const Value& value) {
  history_.forget(value);
  if (sortings_ == 0) return;
  if (const Filing& filing = filing_of(value); filing.list != nullptr) filing.list->erase(filing.key);
  filings_[value] = {};
}

UseOrder::Filing& UseOrder::filing_of(const Value& value) {
  Filing& filing = filings_[value];
  if (filing.sorting != sortings_) filing = {.sorting = sortings_};
  return filing;
}

UseOrder::Place UseOrder::place_of(const Value& value) {
  return std::min(history_.next_use(value), pending_.uses(value).any() ? filing_of(value).due : UseHistory::kUnknown);
}

void UseOrder::file(Value* value) {
  Filing& filing = filing_of(*value);
  const bool was_absent = filing.list == &absent_;
  if (filing.list != nullptr) std::exchange(filing.list, nullptr)->erase(filing.key);
  if (value->has_lineage || value->is_external()) return;
  const Place place = place_of(*value);
  const bool is_foreseen = place != UseHistory::kUnknown;
  if (value->resident) {
    filing.list = is_foreseen ? &foreseen_ : &unforeseen_;
  } else if (is_foreseen && value->on_host) {
    filing.list = &absent_;
  }
  if (was_absent || filing.list == &absent_) ++version_;
  if (filing.list == nullptr) return;
  // Most of a small copy's time is the link's latency.
  const bool is_large =
      !value->resident || host_.time_ns(Lane::kToDevice, value->bytes / 4) >= 2 * host_.time_ns(Lane::kToDevice, 0);
  filing.key = {is_large, is_foreseen ? static_cast<double>(place) : -claims_[*value].last_use_ns, value->id, value};
  filing.list->insert(filing.key);
}

UseOrder::Place UseOrder::due_of(const PendingWrite& write) {
  if (!is_sorted_) sort();
  Place due = UseHistory::kUnknown;
  for (const Value* value : write.state) due = std::min(due, place_of(*value));
  return due;
}

void UseOrder::sort() {
  is_sorted_ = true;
  ++sortings_;
  ++version_;
  for (List* list : {&absent_, &foreseen_, &unforeseen_}) list->clear();
  // From the newest, since a write is also due when a later one that follows it is.
  for (const PendingWrite& write : std::views::reverse(pending_.all())) {
    if (write.recipe == nullptr) continue;
    const Place due = due_of(write);
    for (const std::span<Value* const> operands : write.operands()) {
      for (const Value* value : operands) filing_of(*value).due = std::min(filing_of(*value).due, due);
    }
  }
  for (const Block* block = arena_.lowest(); block != nullptr; block = block->above) {
    if (!block->is_hole()) file(static_cast<Value*>(block->owner));
  }
  for (Value* value : host_.values()) {
    if (value->block == nullptr) file(value);
  }
}

// The uses within one op have no time between them, so the places break the tie.
double UseOrder::foreseen_ns(const Key& key) const {
  const Place place = std::max(static_cast<Place>(key.order), history_.cursor());
  return history_.ns_until(place) + static_cast<double>(place - history_.cursor());
}

void UseOrder::visit_absent(Visit visit) {
  if (!is_sorted_) sort();
  for (const Key& key : absent_) {
    if (!visit({key.value, foreseen_ns(key), true})) return;
  }
}

void UseOrder::visit_resident(Visit visit) {
  if (!is_sorted_) sort();
  const auto stale_ns = [&](const Key& key) { return now_ns_ + key.order; };
  auto foreseen = foreseen_.rbegin();
  auto other = unforeseen_.rbegin();
  while (foreseen != foreseen_.rend() || other != unforeseen_.rend()) {
    const bool is_foreseen = other == unforeseen_.rend() ||
                             (foreseen != foreseen_.rend() && std::pair(foreseen->is_large, foreseen_ns(*foreseen)) >
                                                                  std::pair(other->is_large, stale_ns(*other)));
    const Key& key = is_foreseen ? *foreseen++ : *other++;
    if (!visit({key.value, std::max(is_foreseen ? foreseen_ns(key) : stale_ns(key), 0.0), is_foreseen})) return;
  }
}

}  // namespace remat::internal
