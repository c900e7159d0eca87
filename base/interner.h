#pragma once

#include <absl/container/flat_hash_map.h>

#include <cstdint>
#include <string>
#include <vector>

namespace remat::internal {

// Numbers texts from 0, in the order in which they first come.
class Interner {
 public:
  uint32_t index_of(const std::string& text) {
    const auto [entry, is_new] = indices_.try_emplace(text, static_cast<uint32_t>(texts_.size()));
    if (is_new) texts_.push_back(text);
    return entry->second;
  }

  const std::vector<std::string>& texts() const { return texts_; }

 private:
  absl::flat_hash_map<std::string, uint32_t> indices_;
  std::vector<std::string> texts_;
};

}  // namespace remat::internal
