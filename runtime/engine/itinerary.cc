#include <remat/runtime/engine/itinerary.h>

#include <algorithm>

namespace remat::internal {
namespace {

constexpr size_t kMostEntries = 1 << 17;
constexpr size_t kMostUsesOfARole = 32;
// Recomputations differ a little from step to step, so a use may come this much early.
constexpr size_t kSlack = 8;
constexpr size_t kShortestMatch = 3;
constexpr size_t kLongestMatch = 64;

}  // namespace

void Itinerary::note_use(Value* value, double now_ns, bool may_be_on_host) {
  std::shared_ptr<Role> role = role_for(value);
  if (!log_.empty() && log_.back().role == role) return;
  follow(*role);
  if (role->uses.size() == kMostUsesOfARole) role->uses.erase(role->uses.begin());
  role->uses.push_back(end());
  log_.push_back({std::move(role), now_ns, may_be_on_host});
  if (log_.size() <= kMostEntries) return;
  log_.pop_front();
  ++first_;
}

void Itinerary::forget(const Value& value) {
  if (const std::shared_ptr<Role> role = std::move(roles_[value])) role->holder = nullptr;
}

std::shared_ptr<Itinerary::Role> Itinerary::role_for(Value* value) {
  std::shared_ptr<Role>& role = roles_[*value];
  for (size_t ahead = 0; !role && ahead < std::min(foreseen(), kSlack); ++ahead) {
    const std::shared_ptr<Role>& expected = at(cursor_ + ahead).role;
    if (expected->holder == nullptr && expected->bytes == value->bytes) role = expected;
  }
  if (!role) role = std::make_shared<Role>(Role{value, value->bytes});
  role->holder = value;
  return role;
}

// How many of the uses before that place are like the latest ones. Roles that have no holder stand for any of their
// size.
size_t Itinerary::matching_uses(uint64_t place) const {
  size_t count = 0;
  for (; count < kLongestMatch && place > first_ + count; ++count) {
    const Role& then = *at(place - 1 - count).role;
    const Role& now = *at(end() - 1 - count).role;
    if (&then != &now && (then.holder != nullptr || then.bytes != now.bytes)) break;
  }
  return count;
}

void Itinerary::follow(const Role& role) {
  const size_t ahead = next_use(*role.holder).value_or(NextUse{SIZE_MAX, 0}).ahead;
  if (ahead > 0) {
    size_t longest = 0;
    uint64_t best = 0;
    for (const uint64_t place : role.uses) {
      const size_t count = place < first_ ? 0 : 1 + matching_uses(place);
      if (count < longest) continue;
      longest = count;
      best = place;
    }
    if (longest >= kShortestMatch) {
      cursor_ = best + 1;
      return;
    }
  }
  if (ahead < kSlack) cursor_ += ahead + 1;
}

std::optional<Itinerary::NextUse> Itinerary::next_use(const Value& value) const {
  const Role* role = roles_[value].get();
  if (role == nullptr || foreseen() == 0) return std::nullopt;
  const auto next = std::lower_bound(role->uses.begin(), role->uses.end(), cursor_);
  if (next == role->uses.end()) return std::nullopt;
  return NextUse{*next - cursor_, at(*next).when_ns - at(cursor_).when_ns};
}

}  // namespace remat::internal
