#pragma once

#include <remat/runtime/engine/lineage.h>

#include <array>
#include <random>
#include <vector>

namespace remat::internal {

// The resident values that have lineage, and the choice of which to evict.
class Candidates {
 public:
  explicit Candidates(Lineage& lineage) : lineage_(lineage) {}

  void add(Value* value);
  void remove(Value* value);

  // The unpinned value with the lowest score, or null. Among a few hundred values the choice is exact; among more it
  // is the best of a sample, so that its time does not grow with their number.
  Value* choose(double now_ns);

  std::vector<Value*> all() const;

 private:
  struct Choice {
    Value* value = nullptr;
    double score = 0;
  };

  void consider(Value* value, double now_ns, Choice& best);
  void consider_sample(double now_ns, Choice& best);

  Lineage& lineage_;
  std::array<std::vector<Value*>, 64> by_size_;  // by the bit width of their bytes
  size_t count_ = 0;
  std::minstd_rand random_;
};

}  // namespace remat::internal
