#include <remat/runtime/engine/candidates.h>

#include <remat/allocator/score.h>

#include <bit>
#include <cmath>

namespace remat::internal {
namespace {

constexpr size_t kExactUpTo = 512;
constexpr double kSampleSize = 16;

size_t size_class(const Value* value) { return static_cast<size_t>(std::bit_width(value->bytes)) - 1; }

}  // namespace

void Candidates::add(Value* value) {
  std::vector<Value*>& peers = by_size_[size_class(value)];
  value->candidate_slot = static_cast<uint32_t>(peers.size());
  peers.push_back(value);
  ++count_;
}

void Candidates::remove(Value* value) {
  std::vector<Value*>& peers = by_size_[size_class(value)];
  peers.back()->candidate_slot = value->candidate_slot;
  peers[value->candidate_slot] = peers.back();
  peers.pop_back();
  --count_;
}

Value* Candidates::choose(double now_ns, size_t needed_bytes) {
  // The smallest values are passed over while even all of them together would make no difference.
  size_t smallest_class = 0;
  for (size_t passed_bytes = 0; smallest_class < by_size_.size(); ++smallest_class) {
    passed_bytes += by_size_[smallest_class].size() << (smallest_class + 1);
    if (passed_bytes >= needed_bytes / 4 && passed_bytes > 0) break;
  }
  Choice best;
  if (count_ > kExactUpTo) consider_sample(now_ns, smallest_class, best);
  if (best.value != nullptr && best.value->waits == 0) return best.value;
  // Large values first: they tend to win, and a low score to beat cuts the others' neighbourhood walks short.
  for (size_t width = by_size_.size(); width-- > smallest_class;) {
    for (Value* value : by_size_[width]) consider(value, now_ns, best);
  }
  return best.value;
}

std::vector<Value*> Candidates::all() const {
  std::vector<Value*> values;
  for (const std::vector<Value*>& peers : by_size_) values.insert(values.end(), peers.begin(), peers.end());
  return values;
}

void Candidates::consider(Value* value, double now_ns, Choice& best) {
  if (value->pins > 0) return;
  const bool contested = best.value != nullptr && (value->waits > 0) == (best.value->waits > 0);
  if (best.value != nullptr && !contested && value->waits > 0) return;
  const double staleness_ns = now_ns - value->last_use_ns + 1;
  const double weight = value->live ? 1 : kReleasedWeight;
  if (score_) {
    const double cost = weight * lineage_.neighbourhood_cost(*value, arena_.capacity(), kInfinity);
    const double score = score_({cost, value->bytes, staleness_ns});
    if (!contested || score < best.score) best = {value, score};
    return;
  }
  const double score_per_ns = dtr_score(weight, value->bytes, staleness_ns);
  const double ceiling = contested ? best.score / score_per_ns : kInfinity;
  const double cost = lineage_.neighbourhood_cost(*value, arena_.capacity(), ceiling);
  if (cost < ceiling) best = {value, cost * score_per_ns};
}

// Each size class is sampled by its share of the bytes, so that thousands of tiny values cannot hide the large ones.
void Candidates::consider_sample(double now_ns, size_t smallest_class, Choice& best) {
  const auto weight = [&](size_t width) {
    return static_cast<double>(by_size_[width].size()) * static_cast<double>(size_t{1} << width);
  };
  double total = 0;
  for (size_t width = 0; width < by_size_.size(); ++width) total += weight(width);
  for (size_t width = by_size_.size(); width-- > smallest_class;) {
    const std::vector<Value*>& peers = by_size_[width];
    if (peers.empty()) continue;
    const auto share = static_cast<size_t>(std::ceil(kSampleSize * weight(width) / total));
    for (size_t i = 0; i < std::min(share, peers.size()); ++i) {
      consider(peers[share >= peers.size() ? i : random_() % peers.size()], now_ns, best);
    }
  }
}

}  // namespace remat::internal
