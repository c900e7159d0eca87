#include <remat/runtime/inspect/row_table.h>

#include <algorithm>

namespace remat::internal {

uint32_t RowTable::add(std::string name, std::string type, Pass pass) {
  ProfileRow& row = entries_.emplace_back().row;
  row.name = std::move(name);
  row.type = std::move(type);
  row.pass = pass;
  return static_cast<uint32_t>(entries_.size() - 1);
}

uint32_t RowTable::overflow() {
  return entries_.size() > kMostRows ? kMostRows : add("(all others)", "", Pass::kForward);
}

uint32_t RowTable::index_of(Origin origin) {
  if (const auto found = by_origin_.find(std::pair(origin.module, origin.pass)); found != by_origin_.end()) {
    return found->second;
  }
  if (entries_.size() >= kMostRows) return overflow();
  // A module may be gone by the time of its backward pass.
  const auto forward = by_origin_.find(std::pair(origin.module, Pass::kForward));
  ModuleName name = forward == by_origin_.end()
                        ? name_of(origin.module)
                        : ModuleName{entries_[forward->second].row.name, entries_[forward->second].row.type};
  return by_origin_[{origin.module, origin.pass}] = add(std::move(name.path), std::move(name.type), origin.pass);
}

uint32_t RowTable::index_of(std::string_view name) {
  const std::string key(name);
  if (const auto found = by_name_.find(key); found != by_name_.end()) return found->second;
  return entries_.size() >= kMostRows ? overflow() : by_name_[key] = add(key, "", Pass::kForward);
}

uint32_t RowTable::use(uint32_t index) {
  if (entries_[index].first_use == UINT32_MAX) entries_[index].first_use = uses_++;
  return index;
}

RowTable::Ordered RowTable::finish() {
  std::vector<uint32_t> order(entries_.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](uint32_t a, uint32_t b) {
    return std::tie(entries_[a].first_use, entries_[a].row.name) <
           std::tie(entries_[b].first_use, entries_[b].row.name);
  });
  Ordered ordered{{}, std::vector<uint32_t>(order.size())};
  uint64_t running_total = 0;
  for (const uint32_t index : order) {
    ordered.positions[index] = static_cast<uint32_t>(ordered.rows.size());
    ProfileRow& row = ordered.rows.emplace_back(std::move(entries_[index].row));
    row.running_total_bytes = running_total += row.aligned_bytes;
  }
  return ordered;
}

}  // namespace remat::internal
