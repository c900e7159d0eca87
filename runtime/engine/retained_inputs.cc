#include <remat/runtime/engine/retained_inputs.h>

#include <algorithm>
#include <numeric>

namespace remat::internal {
namespace {

// One group for each input at first. Joining empties the smaller into the larger, which it then points to.
class Groups {
 public:
  explicit Groups(size_t count) : groups_(count), joined_to_(count) {
    std::iota(joined_to_.begin(), joined_to_.end(), 0);
  }

  RetainedGroup& of(size_t input) { return groups_[root(input)]; }

  void join(size_t a, size_t b) {
    a = root(a);
    b = root(b);
    if (a == b) return;
    const auto members = [&](size_t group) { return groups_[group].inputs.size() + groups_[group].dependents.size(); };
    if (members(a) < members(b)) std::swap(a, b);
    joined_to_[b] = a;
    const RetainedGroup from = std::exchange(groups_[b], {});
    RetainedGroup& into = groups_[a];
    into.inputs.insert(into.inputs.end(), from.inputs.begin(), from.inputs.end());
    into.dependents.insert(into.dependents.end(), from.dependents.begin(), from.dependents.end());
    into.retained_bytes += from.retained_bytes;
    into.backing_bytes += from.backing_bytes;
    into.has_absent_dependent |= from.has_absent_dependent;
  }

  std::vector<RetainedGroup> best_backed_first() && {
    std::erase_if(groups_, [](const RetainedGroup& group) { return group.inputs.empty(); });
    std::stable_sort(groups_.begin(), groups_.end(), [](const RetainedGroup& a, const RetainedGroup& b) {
      return static_cast<double>(a.backing_bytes) / static_cast<double>(a.retained_bytes) >
             static_cast<double>(b.backing_bytes) / static_cast<double>(b.retained_bytes);
    });
    return std::move(groups_);
  }

 private:
  size_t root(size_t group) {
    while (joined_to_[group] != group) group = joined_to_[group] = joined_to_[joined_to_[group]];
    return group;
  }

  std::vector<RetainedGroup> groups_;
  std::vector<size_t> joined_to_;
};

}  // namespace

bool RetainedGroup::must_go() const {
  // A value with this many inputs behind it is a loop's state: evicting it would replay the loop.
  constexpr size_t kMostInputsPerDependent = 32;
  return retained_bytes >= backing_bytes ||
         (!has_absent_dependent && inputs.size() >= kMostInputsPerDependent * dependents.size());
}

void RetainedInputs::add(Value* value) {
  if (values_.insert(value).second) bytes_ += value->bytes;
}

void RetainedInputs::remove(Value* value) { bytes_ -= values_.erase(value) * value->bytes; }

RetainedInputs::Survey RetainedInputs::survey(Lineage& lineage, Backing backing) const {
  std::vector<Value*> inputs(values_.begin(), values_.end());
  std::sort(inputs.begin(), inputs.end(),
            [](const Value* a, const Value* b) { return std::tie(b->bytes, a->id) < std::tie(a->bytes, b->id); });

  // `backing` may walk the lineage too, so it is asked only once this walk has ended.
  const std::vector<Lineage::Reach> reaches = lineage.reach_of_each(inputs);
  Survey survey;
  Groups groups(inputs.size());
  for (size_t input = 0; input < inputs.size(); ++input) {
    for (const size_t earlier : reaches[input].met) groups.join(earlier, input);
    RetainedGroup& group = groups.of(input);
    group.inputs.push_back(inputs[input]);
    group.retained_bytes += inputs[input]->bytes;
    for (Value* dependent : reaches[input].dependents) {
      group.dependents.push_back(dependent);
      group.backing_bytes += backing(*dependent);
      group.has_absent_dependent |= !dependent->resident;
    }
    if (!group.must_go()) continue;
    survey.to_cut.insert(survey.to_cut.end(), group.dependents.begin(), group.dependents.end());
    group = {};
  }
  survey.kept = std::move(groups).best_backed_first();
  return survey;
}

}  // namespace remat::internal
