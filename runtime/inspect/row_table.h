#pragma once

#include <absl/container/flat_hash_map.h>

#include <remat/runtime/inspect/profile.h>

#include <deque>

namespace remat::internal {

// The rows of a profile while it is taken. Past its limit, all new names share one row.
class RowTable {
 public:
  static constexpr size_t kMostRows = 50'000;

  uint32_t index_of(Origin origin);
  uint32_t index_of(std::string_view name);
  ProfileRow& operator[](uint32_t index) { return entries_[index].row; }
  // Gives the row its place in the order, unless it has one. Rows that never get one go last.
  uint32_t use(uint32_t index);

  struct Ordered {
    std::vector<ProfileRow> rows;     // with their running totals
    std::vector<uint32_t> positions;  // by index
  };
  Ordered finish();

 private:
  struct Entry {
    ProfileRow row;
    uint32_t first_use = UINT32_MAX;
  };

  uint32_t add(std::string name, std::string type, Pass pass);
  uint32_t overflow();

  std::deque<Entry> entries_;
  absl::flat_hash_map<std::pair<ModuleId, Pass>, uint32_t> by_origin_;
  absl::flat_hash_map<std::string, uint32_t> by_name_;
  uint32_t uses_ = 0;
};

}  // namespace remat::internal
