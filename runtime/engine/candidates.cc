#include <remat/runtime/engine/candidates.h>

#include <remat/allocator/score.h>

#include <bit>
#include <cmath>

namespace remat::internal {
namespace {

constexpr size_t kExactUpTo = 512;
constexpr double kSampleSize = 16;
constexpr uint64_t kChoicesPerRound = 64;
// Hundreds of gradients or caches may be last resorts for all their lives, and each takes a long walk to tell.
constexpr uint64_t kChoicesAsLastResort = 256;

size_t size_class(const Value* value) { return static_cast<size_t>(std::bit_width(value->bytes)) - 1; }

}  // namespace

void Candidates::add(Value* value) {
  std::vector<Value*>& peers = by_size_[size_class(value)];
  Memo& memo = memos_[*value];
  memo.position = static_cast<uint32_t>(peers.size());
  peers.push_back(value);
  memo.least_cost_ns = 0;
  memo.last_resort_until = 0;
  ++count_;
  bytes_ += value->bytes;
}

void Candidates::remove(Value* value) {
  std::vector<Value*>& peers = by_size_[size_class(value)];
  const uint32_t position = memos_[*value].position;
  memos_[*peers.back()].position = position;
  peers[position] = peers.back();
  peers.pop_back();
  --count_;
  bytes_ -= value->bytes;
}

Value* Candidates::choose(const Need& need) {
  ++choices_;
  // The smallest values are passed over while even all of them together would make no difference.
  const size_t needed_bytes = need.end == SIZE_MAX ? need.bytes : 0;
  size_t smallest_class = 0;
  for (size_t passed_bytes = 0; smallest_class < by_size_.size(); ++smallest_class) {
    passed_bytes += by_size_[smallest_class].size() << (smallest_class + 1);
    if (passed_bytes >= needed_bytes / 4 && passed_bytes > 0) break;
  }
  const auto among = [&](Among values) { return Search{need, smallest_class, values}; };
  if (count_ > kExactUpTo) {
    // The winner is nearly always ordinary, and checking it alone saves most of the walks.
    Value* best = best_of_sample(among(Among::kAll));
    if (best != nullptr && is_last_resort(*best, need.room)) best = best_of_sample(among(Among::kOrdinary));
    if (best == nullptr) best = best_of_sample(among(Among::kReplaceable));
    if (best != nullptr && claims_[*best].urgency == 0) return best;
  }
  Value* best = best_of_all(among(Among::kOrdinary));
  return best != nullptr ? best : best_of_all(among(Among::kReplaceable));
}

double Candidates::price_in_a_window(Value& value, double ceiling) {
  if (was_last_resort(value)) return kInfinity;
  const double cost = remembered_cost(value, ceiling);
  return cost < ceiling && is_last_resort(value, room()) ? kInfinity : cost;
}

// Costs seldom fall, and then around values that are about to be used. So one that was too high is taken to stay so for
// a round, and the walk goes on past the ceiling, which the next choices may raise.
double Candidates::remembered_cost(Value& value, double ceiling) {
  const auto round = static_cast<uint32_t>(choices_ / kChoicesPerRound);
  Memo& memo = memos_[value];
  if (memo.costed_in == round && memo.least_cost_ns >= ceiling) return memo.least_cost_ns;
  const double cost = lineage_.neighbourhood_cost(value, arena_.capacity(), 2 * ceiling);
  memo.costed_in = round;
  memo.least_cost_ns = static_cast<float>(cost);
  return cost;
}

bool Candidates::was_last_resort(const Value& value) const {
  return is_needed(value) && choices_ < memos_[value].last_resort_until;
}

bool Candidates::is_last_resort(Value& value, size_t room) {
  if (was_last_resort(value)) return true;
  if (!is_needed(value) || !lineage_.has_lost_ancestry(value, room)) return false;
  memos_[value].last_resort_until = choices_ + kChoicesAsLastResort;
  return true;
}

bool Candidates::is_irreplaceable(const Value& value, size_t room) const {
  return is_needed(value) && lineage_.has_lost_ancestry(value, room) &&
         (guard_.searched_too_long() || !lineage_.rebuild_fits(value, room));
}

std::vector<Value*> Candidates::all() const {
  std::vector<Value*> values;
  for (const std::vector<Value*>& peers : by_size_) values.insert(values.end(), peers.begin(), peers.end());
  return values;
}

void Candidates::consider(Value* value, Search& search) {
  lineage_.count_work(1);
  const Claim& claim = claims_[*value];
  if (claim.pins > 0 || (search.best != nullptr && claim.urgency > search.best_urgency)) return;
  if (search.end != SIZE_MAX && (value->block->offset < search.begin || value->block->offset >= search.end)) return;
  const bool needs_rebuild = !value->on_host && value->bytes > search.host_room;
  if (needs_rebuild && memos_[*value].irreplaceable_in == search.room && is_needed(*value)) return;
  if ((search.among == Among::kOrdinary && was_last_resort(*value)) || guard_.searched_too_long()) return;
  const bool contested = search.best != nullptr && claim.urgency == search.best_urgency;
  const double staleness_ns = search.now_ns - claim.last_use_ns + 1;
  const double weight = value->live ? 1 : kReleasedWeight;
  double score = 0;
  if (score_) {
    const double cost = weight * lineage_.neighbourhood_cost(*value, arena_.capacity(), kInfinity);
    score = score_({cost, value->bytes, staleness_ns});
    if (contested && !(score < search.best_score)) return;
  } else {
    const double score_per_ns = dtr_score(weight, value->bytes, staleness_ns);
    const double ceiling = contested ? search.best_score / score_per_ns : kInfinity;
    const double cost = search.is_sample ? lineage_.neighbourhood_cost(*value, arena_.capacity(), ceiling)
                                         : remembered_cost(*value, ceiling);
    if (cost >= ceiling) return;
    score = cost * score_per_ns;
  }
  if (search.among == Among::kOrdinary && is_last_resort(*value, search.room)) return;
  if (search.among == Among::kReplaceable && needs_rebuild && is_irreplaceable(*value, search.room)) {
    memos_[*value].irreplaceable_in = search.room;
    return;
  }
  search.best = value;
  search.best_score = score;
  search.best_urgency = claim.urgency;
}

// Large values first: they tend to win, and a low score to beat cuts the others' neighbourhood walks short.
Value* Candidates::best_of_all(Search search) {
  for (size_t width = by_size_.size(); width-- > search.smallest_class;) {
    for (Value* value : by_size_[width]) consider(value, search);
  }
  return search.best;
}

// Each size class is sampled by its share of the bytes, so that thousands of tiny values cannot hide the large ones.
Value* Candidates::best_of_sample(Search search) {
  const auto weight = [&](size_t width) {
    return static_cast<double>(by_size_[width].size()) * static_cast<double>(size_t{1} << width);
  };
  double total = 0;
  for (size_t width = 0; width < by_size_.size(); ++width) total += weight(width);
  absl::InlinedVector<Value*, 32> sample;
  for (size_t width = by_size_.size(); width-- > search.smallest_class;) {
    const std::vector<Value*>& peers = by_size_[width];
    if (peers.empty()) continue;
    const auto share = static_cast<size_t>(std::ceil(kSampleSize * weight(width) / total));
    for (size_t i = 0; i < std::min(share, peers.size()); ++i) {
      sample.push_back(peers[share >= peers.size() ? i : random_() % peers.size()]);
    }
  }
  // Among so many values nearly every read misses the cache, and these misses can overlap.
  for (const Value* value : sample) {
    __builtin_prefetch(value->producer);
    __builtin_prefetch(value->readers);
    __builtin_prefetch(&claims_[*value]);
    __builtin_prefetch(&memos_[*value]);
  }
  search.is_sample = true;
  for (Value* value : sample) consider(value, search);
  return search.best;
}

}  // namespace remat::internal
