#pragma once

#include <remat/allocator/eviction_candidate.h>
#include <remat/runtime/engine/lineage.h>

#include <array>
#include <random>
#include <vector>

namespace remat::internal {

// The resident values that have lineage, and the choice of which to evict.
class Candidates {
 public:
  Candidates(Lineage& lineage, const Arena& arena) : lineage_(lineage), arena_(arena) {}

  // An empty function stands for dtr_score.
  void set_score(EvictionScore score) { score_ = std::move(score); }

  void add(Value* value);
  void remove(Value* value);

  // The unpinned value with the lowest score, or null; one that is waited for only if there is no other. Among a few
  // hundred values the choice is exact; among more it is the best of a sample, so that its time does not grow with
  // their number.
  Value* choose(double now_ns, size_t needed_bytes);

  std::vector<Value*> all() const;

 private:
  struct Choice {
    Value* value = nullptr;
    double score = 0;
  };

  void consider(Value* value, double now_ns, Choice& best);
  void consider_sample(double now_ns, size_t smallest_class, Choice& best);

  Lineage& lineage_;
  const Arena& arena_;
  EvictionScore score_;
  std::array<std::vector<Value*>, 63> by_size_;  // by the bit width of their bytes
  size_t count_ = 0;
  std::minstd_rand random_;
};

}  // namespace remat::internal
