#include <remat/runtime/engine/use_history.h>

#include <algorithm>
#include <optional>

namespace remat::internal {
namespace {

constexpr size_t kMostEntries = 1 << 17;
constexpr size_t kMostPlacesTried = 32;
// Recomputations differ a little from step to step, so a use may come this much early.
constexpr size_t kMostEarly = 8;
constexpr size_t kShortestMatch = 3;
constexpr size_t kLongestMatch = 64;

}  // namespace

void UseHistory::add(Value* value, double now_ns, bool is_recomputation) {
  std::shared_ptr<Role> role = role_for(value);
  if (!log_.empty() && log_.back().role == role && log_.back().is_recomputation == is_recomputation) return;
  follow(*role, !is_recomputation);
  role->uses.push_back(end());
  log_.push_back({std::move(role), now_ns, lineage_.next_id(), is_recomputation});
  if (log_.size() <= kMostEntries) return;
  log_[0].role->uses.erase(log_[0].role->uses.begin());
  log_.pop_front();
  ++first_;
}

void UseHistory::forget(const Value& value) {
  if (log_.empty()) return;
  if (const std::shared_ptr<Role> role = std::move(roles_[value])) role->holder = nullptr;
}

std::shared_ptr<UseHistory::Role> UseHistory::role_for(Value* value) {
  std::shared_ptr<Role>& role = roles_[*value];
  for (Place place = cursor(); !role && place < std::min(end(), cursor_ + kMostEarly); ++place) {
    const std::shared_ptr<Role>& expected = at(place).role;
    if (expected->holder == nullptr && expected->bytes == value->bytes) role = expected;
  }
  if (!role) role = std::make_shared<Role>(Role{value, value->bytes});
  role->holder = value;
  return role;
}

// How many of the uses before that place are like the latest ones. A value that is gone, or that did not exist then, is
// no evidence either way.
size_t UseHistory::matching_uses(Place place) const {
  const auto says_nothing = [](const Entry& entry) { return entry.is_recomputation || entry.role->holder == nullptr; };
  size_t count = 0;
  for (Place then = place, now = end(); std::min(then, now) > first_ && end() - now < kLongestMatch;) {
    const Entry& earlier = at(then - 1);
    const Entry& later = at(now - 1);
    if (earlier.role == later.role) {
      ++count, --then, --now;
    } else if (says_nothing(later) || later.role->holder->id >= earlier.next_id) {
      --now;
    } else if (says_nothing(earlier) && place - then < kLongestMatch) {
      --then;
    } else {
      break;
    }
  }
  return count;
}

void UseHistory::follow(const Role& role, bool may_jump) {
  const Place expected = first_use_from_cursor(role, false);
  if (expected != cursor_ && may_jump) {
    // The cursor could not have foreseen a newer value, so then it moves only for a better match than its own.
    const bool is_newer = cursor() != kUnknown && role.holder->id >= at(cursor_).next_id;
    size_t longest = std::max(kShortestMatch, is_newer ? 2 + matching_uses(cursor_) : 0);
    std::optional<Place> best;
    const auto try_place = [&](Place place) {
      const size_t count = at(place).is_recomputation ? 0 : 1 + matching_uses(place);
      if (count < longest) return;
      longest = count;
      best = place;
    };
    // On a tie the latest wins, which is the most like what comes next.
    if (expected != kUnknown) try_place(expected);
    std::ranges::for_each(std::span(role.uses).last(std::min(role.uses.size(), kMostPlacesTried)), try_place);
    if (best) {
      cursor_ = *best + 1;
      return;
    }
  }
  if (expected < cursor_ + kMostEarly && (may_jump || at(expected).is_recomputation)) cursor_ = expected + 1;
}

UseHistory::Place UseHistory::first_use_from_cursor(const Role& role, bool on_device) const {
  const auto next = std::find_if(std::ranges::lower_bound(role.uses, cursor()), role.uses.end(),
                                 [&](Place place) { return !on_device || !at(place).was_on_host; });
  return next == role.uses.end() ? kUnknown : *next;
}

UseHistory::Place UseHistory::next_use(const Value& value) const {
  return knows(value) ? first_use_from_cursor(*roles_[value], true) : kUnknown;
}

void UseHistory::excuse_last_use(const Value& value) {
  if (knows(value) && !roles_[value]->uses.empty()) log_[roles_[value]->uses.back() - first_].was_on_host = true;
}

}  // namespace remat::internal
