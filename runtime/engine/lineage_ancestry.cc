// What it would take to make a value again.
#include <remat/runtime/engine/lineage.h>

#include <absl/container/btree_map.h>

#include <algorithm>

namespace remat::internal {
namespace {

constexpr size_t kLargestNeighbourhood = 256;
// A rebuild that passes more bytes through the arena than it holds evicts others, and costs far more than the sum of
// its parts.
constexpr double kCrowding = 8;

}  // namespace

std::span<Recipe* const> Lineage::absent_ancestry(std::span<const Value* const> values) {
  ++visit_;
  ancestry_.clear();
  const auto add = [&](const Value* value) {
    if (!value->is_at_hand() && first_visit(value->producer)) ancestry_.push_back(value->producer);
  };
  for (const Value* value : values) add(value);
  for (size_t next = 0; next < ancestry_.size();) {
    for (const Use& input : ancestry_[next++]->inputs) add(input.value);
  }
  std::sort(ancestry_.begin(), ancestry_.end(),
            [](const Recipe* a, const Recipe* b) { return a->outputs[0].id > b->outputs[0].id; });
  return ancestry_;
}

std::vector<Value*> Lineage::with_long_history(std::vector<Value*> values, size_t limit) {
  std::sort(values.begin(), values.end(), [](const Value* a, const Value* b) { return a->id < b->id; });
  ++visit_;
  std::vector<Value*> found;
  for (Value* value : values) {
    if (!value->live) continue;
    walk_.assign(1, value);
    for (size_t next = 0; next < walk_.size(); ++next) {
      for (const Use& input : walk_[next]->producer->inputs) {
        const bool is_released = !input.value->live && input.value->has_lineage;
        if (is_released && first_visit(input.value->producer)) walk_.push_back(input.value);
      }
    }
    if (walk_.size() > limit) found.push_back(value);
  }
  return found;
}

bool Lineage::has_lost_ancestry(const Value& value, size_t byte_limit) {
  ++visit_;
  size_t bytes = 0;
  size_t next = 0;
  absl::InlinedVector<const Value*, 8> nearest_held;
  walk_.assign(1, &value);
  // The nearest ancestors that are still held may be released a moment later, so the walk goes on behind them.
  for (const bool behind_held : {false, true}) {
    if (behind_held) walk_.insert(walk_.end(), nearest_held.begin(), nearest_held.end());
    for (; next < walk_.size(); ++next) {
      for (const Use& input : walk_[next]->producer->inputs) {
        const bool held = input.value->live || input.value->is_at_hand();
        if (!input.value->has_lineage || (held && behind_held) || !first_visit(input.value->producer)) continue;
        if (held) {
          nearest_held.push_back(input.value);
          continue;
        }
        bytes += input.value->bytes;
        if (bytes > byte_limit || walk_.size() >= kLargestNeighbourhood) return true;
        walk_.push_back(input.value);
      }
    }
  }
  return false;
}

// Goes back in time, holding each value from its last reader to its recipe.
bool Lineage::rebuild_fits(const Value& value, size_t room) {
  absl::btree_map<uint64_t, const Value*> held{{value.id, &value}};
  size_t bytes = value.bytes;
  while (!held.empty()) {
    const Recipe& recipe = *held.rbegin()->second->producer;
    for (const Use& input : recipe.inputs) {
      if (input.value->has_lineage && held.emplace(input.value->id, input.value).second) bytes += input.value->bytes;
    }
    work_ += 4 * recipe.inputs.size();
    if (bytes > room) return false;
    for (const Recipe::Output& output : recipe.outputs) bytes -= held.erase(output.id) * output.bytes;
  }
  return true;
}

double Lineage::neighbourhood_cost(const Value& value, size_t capacity, double ceiling) {
  double cost = value.producer->cost_ns;
  if (cost >= ceiling) return cost;
  value.producer->visit = ++visit_;

  double rebuilt_share = 0;
  walk_.assign(1, &value);
  for (size_t next = 0; next < walk_.size() && next < kLargestNeighbourhood && cost < ceiling; ++next) {
    for (const Use& input : walk_[next]->producer->inputs) {
      if (input.value->is_at_hand() || !first_visit(input.value->producer)) continue;
      rebuilt_share += static_cast<double>(input.value->bytes) / static_cast<double>(capacity);
      cost += input.value->producer->cost_ns * (1 + kCrowding * rebuilt_share * rebuilt_share * rebuilt_share);
      walk_.push_back(input.value);
    }
  }

  walk_.assign(1, &value);
  size_t seen = 0;
  for (size_t next = 0; next < walk_.size() && cost < ceiling; ++next) {
    for (const Use* use = walk_[next]->readers; use != nullptr; use = use->next) {
      if (++seen > kLargestNeighbourhood) return cost;
      if (!first_visit(use->recipe)) continue;
      double weight = 0;
      for (const Recipe::Output& output : use->recipe->outputs) {
        if (output.value == nullptr || output.value->is_at_hand()) continue;
        walk_.push_back(output.value);
        weight = std::max(weight, output.value->live ? 1 : kReleasedWeight);
      }
      cost += weight * use->recipe->cost_ns;
    }
  }
  return cost;
}

}  // namespace remat::internal
