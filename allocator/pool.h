#pragma once

#include <deque>
#include <memory>
#include <vector>

namespace remat::internal {

// Recycles objects at stable addresses, which keeps malloc off the path of every op. It owns all that it hands out.
template <class T>
class Pool {
 public:
  T* acquire() {
    if (spare_.empty()) return &objects_.emplace_back();
    T* object = spare_.back();
    spare_.pop_back();
    return object;
  }

  void recycle(T* object) {
    std::destroy_at(object);
    std::construct_at(object);
    spare_.push_back(object);
  }

 private:
  std::deque<T> objects_;
  std::vector<T*> spare_;
};

}  // namespace remat::internal
