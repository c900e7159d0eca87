#pragma once

#include <absl/container/flat_hash_map.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

namespace remat::internal {

// What a library answered to each problem, shared by all devices. When it is full, the half that was used longest ago
// goes; a recipe keeps its own answer alive.
template <class Answer>
class ProblemCache {
 public:
  static constexpr size_t kLargest = 2048;
  using Key = std::vector<int64_t>;

  // Null if there is none.
  std::shared_ptr<Answer> find(const Key& key) {
    const std::lock_guard lock(mutex_);
    const auto found = entries_.find(key);
    if (found == entries_.end()) return nullptr;
    found->second.last_use = ++uses_;
    return found->second.answer;
  }

  // Returns the answer that stands: another thread may have been first.
  std::shared_ptr<Answer> insert(const Key& key, std::shared_ptr<Answer> answer) {
    const std::lock_guard lock(mutex_);
    if (entries_.size() >= kLargest) forget_older_half();
    return entries_.try_emplace(key, Entry{std::move(answer), ++uses_}).first->second.answer;
  }

  size_t size() const { return entries_.size(); }

 private:
  struct Entry {
    std::shared_ptr<Answer> answer;
    uint64_t last_use = 0;
  };

  void forget_older_half() {
    std::vector<uint64_t> uses;
    for (const auto& [key, entry] : entries_) uses.push_back(entry.last_use);
    std::sort(uses.begin(), uses.end());
    absl::erase_if(entries_, [&](const auto& entry) { return entry.second.last_use < uses[uses.size() / 2]; });
  }

  std::mutex mutex_;
  absl::flat_hash_map<Key, Entry> entries_;
  uint64_t uses_ = 0;
};

}  // namespace remat::internal
