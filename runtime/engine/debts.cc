#include <remat/runtime/engine/debts.h>

#include <algorithm>
#include <numeric>

namespace remat::internal {
namespace {

// One group for each debt at first. Joining empties the smaller into the larger, which it then points to.
class Groups {
 public:
  explicit Groups(size_t count) : groups_(count), joined_to_(count) {
    std::iota(joined_to_.begin(), joined_to_.end(), 0);
  }

  DebtGroup& of(size_t debt) { return groups_[root(debt)]; }

  void join(size_t a, size_t b) {
    a = root(a);
    b = root(b);
    if (a == b) return;
    const auto members = [&](size_t group) { return groups_[group].debts.size() + groups_[group].dependents.size(); };
    if (members(a) < members(b)) std::swap(a, b);
    joined_to_[b] = a;
    const DebtGroup from = std::exchange(groups_[b], {});
    DebtGroup& into = groups_[a];
    into.debts.insert(into.debts.end(), from.debts.begin(), from.debts.end());
    into.dependents.insert(into.dependents.end(), from.dependents.begin(), from.dependents.end());
    into.debt_bytes += from.debt_bytes;
    into.backing_bytes += from.backing_bytes;
    into.absent_bytes += from.absent_bytes;
  }

  std::vector<DebtGroup> best_backed_first() && {
    std::erase_if(groups_, [](const DebtGroup& group) { return group.debts.empty(); });
    std::stable_sort(groups_.begin(), groups_.end(), [](const DebtGroup& a, const DebtGroup& b) {
      return static_cast<double>(a.backing_bytes) / static_cast<double>(a.debt_bytes) >
             static_cast<double>(b.backing_bytes) / static_cast<double>(b.debt_bytes);
    });
    return std::move(groups_);
  }

 private:
  size_t root(size_t group) {
    while (joined_to_[group] != group) group = joined_to_[group] = joined_to_[joined_to_[group]];
    return group;
  }

  std::vector<DebtGroup> groups_;
  std::vector<size_t> joined_to_;
};

}  // namespace

void Debts::add(Value* value) {
  values_.insert(value);
  bytes_ += value->bytes;
}

void Debts::remove(Value* value) { bytes_ -= values_.erase(value) * value->bytes; }

Debts::Survey Debts::survey(Lineage& lineage, Backing backing, MustGo must_go) const {
  std::vector<Value*> debts(values_.begin(), values_.end());
  std::sort(debts.begin(), debts.end(),
            [](const Value* a, const Value* b) { return std::tie(b->bytes, a->id) < std::tie(a->bytes, b->id); });

  // `backing` may walk the lineage too, so it is asked only once this walk has ended.
  const std::vector<Lineage::Reach> reaches = lineage.reach_of_each(debts);
  Survey survey;
  Groups groups(debts.size());
  for (size_t debt = 0; debt < debts.size(); ++debt) {
    for (const size_t earlier : reaches[debt].met) groups.join(earlier, debt);
    DebtGroup& group = groups.of(debt);
    group.debts.push_back(debts[debt]);
    group.debt_bytes += debts[debt]->bytes;
    for (Value* dependent : reaches[debt].dependents) {
      group.dependents.push_back(dependent);
      group.backing_bytes += backing(*dependent);
      group.absent_bytes += dependent->resident ? 0 : dependent->bytes;
    }
    if (!must_go(group)) continue;
    survey.to_cut.insert(survey.to_cut.end(), group.dependents.begin(), group.dependents.end());
    group = {};
  }
  survey.kept = std::move(groups).best_backed_first();
  return survey;
}

}  // namespace remat::internal
