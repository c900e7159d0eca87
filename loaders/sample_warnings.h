#pragma once

#include <iostream>
#include <mutex>
#include <set>
#include <string>

namespace remat::data {

// Warnings of one kind about samples that are still used. Each is printed once, and only the first few, since every
// file of a data set may have the same fault. Threads may add at once.
class SampleWarnings {
 public:
  void add(const std::string& warning) {
    constexpr size_t kMostShown = 10;
    const std::lock_guard lock(mutex_);
    if (shown_.size() == kMostShown || !shown_.insert(warning).second) return;
    std::cerr << "warning: " + warning + (shown_.size() == kMostShown ? " (no more of this kind are shown)\n" : "\n");
  }

 private:
  std::mutex mutex_;
  std::set<std::string> shown_;
};

}  // namespace remat::data
