// Keeps the invariants that debts.h states, and bounds the lineage itself.
#include <remat/runtime/engine/engine.h>

#include <remat/base/error.h>

#include <algorithm>

namespace remat::internal {
namespace {

// Fewer debts than these are not worth a review while memory is spare.
constexpr size_t kFewDebts = 8;
constexpr size_t kFewDebtBytes = size_t{64} << 10U;
// A value with this many debts behind it is a loop's state: evicting it would replay the loop.
constexpr size_t kMostDebtsPerDependent = 32;
// In steps of a walk over the lineage. Reviews wait while they have used more than their share.
constexpr int64_t kReviewWorkPerOp = 16;
constexpr int64_t kLargestReviewCredit = 1 << 16;

constexpr size_t kMostBytesSetAside = size_t{64} << 20U;
// The share of the ops' time that may go to copies that a plain device would not make.
constexpr double kCopyAllowance = 1.0 / 16;

size_t all_its_bytes(const Value& value) { return value.bytes; }

// Cutting the lineage of a dependent that is absent costs a recomputation, so it must gain more.
size_t price_of_cutting(const DebtGroup& group) { return group.backing_bytes + group.absent_bytes; }

// The recipe of a debt that was set aside: its bytes.
class HostCopy final : public Task {
 public:
  HostCopy(Memory& memory, const Block& block, size_t& total_bytes)
      : memory_(memory), copy_(new std::byte[block.bytes]), bytes_(block.bytes), total_bytes_(total_bytes) {
    memory_.download(copy_.get(), block.offset, bytes_);
    total_bytes_ += bytes_;
  }
  HostCopy(const HostCopy&) = delete;
  HostCopy& operator=(const HostCopy&) = delete;
  ~HostCopy() override { total_bytes_ -= bytes_; }

  void run(const Placement& placement) override { memory_.upload(placement.outputs[0], copy_.get(), bytes_); }

 private:
  Memory& memory_;
  std::unique_ptr<std::byte[]> copy_;  // NOLINT(modernize-avoid-c-arrays): a replay never touches these pages
  size_t bytes_;
  size_t& total_bytes_;
};

}  // namespace

void Engine::make_way(size_t bytes, size_t capacity) {
  if (!residency_.is_short() && live_bytes_ + bytes > capacity) {
    residency_.set_short(true);
    needs_review_ = true;
  }
  review_credit_ = std::min(review_credit_ + kReviewWorkPerOp, kLargestReviewCredit);
  if (debts_.count() == 0) return;
  if (needs_review_ && review_credit_ > 0) review_debts();
  if (residency_.is_short()) return;
  // Anchors split the free bytes. With enough for each stretch, one of them surely has room.
  const bool is_split = arena().has_anchors() && bytes > 0 && arena().best_hole_outside(bytes, 0, 0) == nullptr;
  const size_t wanted = held_bytes() + bytes * (is_split ? std::max<size_t>(arena().stretches().size(), 1) : 1);
  if (wanted > capacity) free_debts(std::min(wanted - capacity, debts_.bytes()));
}

void Engine::review_debts() {
  needs_review_ = false;
  const bool is_short = residency_.is_short();
  if (!is_short && (debts_.count() < 2 || (debts_.count() < kFewDebts && debts_.bytes() < kFewDebtBytes))) return;
  const uint64_t work_before = lineage_.work();
  const auto must_go = [&](const DebtGroup& group) {
    // A tie frees memory now at no loss later, but with memory to spare the user may still want to evict.
    return group.debt_bytes + (is_short ? 1 : 0) > price_of_cutting(group) ||
           (group.absent_bytes == 0 && group.debts.size() >= kMostDebtsPerDependent * group.dependents.size());
  };
  try_to_end_lineage(debts_.survey(lineage_, all_its_bytes, must_go).to_cut);
  review_credit_ -= static_cast<int64_t>(lineage_.work() - work_before);
}

// The live values fit, but not with the debts. Nothing tells a program that will stay within the budget, and must lose
// no time, from one that is about to pass it, and needs its lineage. Setting a debt aside on the host serves both, so
// those that keep the most evictable go there, as far as the limits allow. The rest lose their lineage.
void Engine::free_debts(size_t bytes) {
  // More than is needed, or a program that creeps up to its budget would pay for a survey at each op.
  const size_t allowed = debts_.bytes() - std::max(bytes, debts_.bytes() / 8);
  const Debts::Survey survey = debts_.survey(
      lineage_, all_its_bytes, [](const DebtGroup& group) { return group.debt_bytes >= price_of_cutting(group); });
  try_to_end_lineage(survey.to_cut);
  for (const DebtGroup& group : survey.kept) {
    for (auto debt = group.debts.rbegin(); debt != group.debts.rend() && debts_.bytes() > allowed; ++debt) {
      if (debts_.contains(*debt)) try_to_set_aside(*debt);
    }
  }
  for (auto group = survey.kept.rbegin(); group != survey.kept.rend() && debts_.bytes() > allowed; ++group) {
    try_to_end_lineage(group->dependents);
  }
}

// What an op reads cannot be evicted for its sake, so it backs nothing.
bool Engine::free_debts_after_failure(std::span<Value* const> operands) {
  const size_t before = debts_.bytes();
  const auto backing = [&](const Value& value) {
    const bool is_operand = std::find(operands.begin(), operands.end(), &value) != operands.end();
    return is_operand || (value.resident && residency_.is_irreplaceable(value)) ? 0 : value.bytes;
  };
  const auto must_go = [](const DebtGroup& group) { return group.debt_bytes > group.backing_bytes; };
  try_to_end_lineage(debts_.survey(lineage_, backing, must_go).to_cut);
  return debts_.bytes() < before;
}

bool Engine::try_to_end_lineage(std::vector<Value*> values) {
  std::sort(values.begin(), values.end(), [](const Value* a, const Value* b) {
    return std::pair(!a->resident, a->id) < std::pair(!b->resident, b->id);  // before a recomputation evicts them
  });
  try {
    for (Value* value : values) lose_lineage(value);
  } catch (const OutOfMemory&) {
    if (residency_.failure_was_planted()) throw;
    return false;
  }
  return true;
}

bool Engine::try_to_pay_for_copy(double ns) {
  if (copies_ns_ + ns > memory_.free_copies_ns() + kCopyAllowance * residency_.now_ns()) return false;
  copies_ns_ += ns;
  return true;
}

// The value's readers get a stand-in whose recipe is a copy on the host. A debt then ceases to exist.
bool Engine::try_to_set_aside(Value* value) {
  if (value->is_outsider() || residency_.uses_host()) return false;
  if (bytes_set_aside_ + value->bytes > std::min(arena().capacity() / 8, kMostBytesSetAside)) return false;
  const double cost_ns = memory_.download_ns(value->bytes);
  if (!try_to_pay_for_copy(cost_ns)) return false;
  auto task = std::make_unique<HostCopy>(memory_, *value->block, bytes_set_aside_);
  Recipe* recipe = lineage_.add_recipe({});
  recipe->task = std::move(task);
  recipe->name = "upload";
  recipe->cost_ns = cost_ns;
  Value* stand_in = lineage_.add_twin(*value);
  // A rebuild runs recipes in the order of their outputs' ids, and this one must come before its readers.
  stand_in->id = value->id;
  stand_in->live = false;
  recipe->outputs.push_back({stand_in, stand_in->bytes, stand_in->id});
  Lineage::adopt_outputs(recipe);
  Lineage::transfer_readers(value, stand_in);
  lineage_.collect(value, [this](Value* dead) { on_destroy(dead); });
  return true;
}

// The depth limit bounds a chain, but a loop may add a whole forward pass to the history with each link. Looking only
// when the lineage has doubled keeps the cost for each op constant.
void Engine::trim_lineage() {
  const size_t twice = 2 * std::max<size_t>(lineage_.recipe_count(), depth_limit_);
  trim_at_ = std::min(trim_at_, twice);
  if (lineage_.recipe_count() < trim_at_) return;
  try_to_end_lineage(lineage_.with_long_history(residency_.evictable_values(), depth_limit_));
  trim_at_ = lineage_.recipe_count() + std::max<size_t>(lineage_.recipe_count() / 2, depth_limit_);
}

}  // namespace remat::internal
