#include <remat/runtime/planning/annealer.h>

#include <remat/base/hash.h>

#include <algorithm>
#include <cmath>

namespace remat::internal {
namespace {

constexpr uint64_t kWorkPerProposal = 100;
// Temperatures are in typical op costs.
constexpr double kHottest = 0.5;
constexpr double kColdest = 0.01;
// After each round, the price of memory rises or falls by this factor.
constexpr int kPriceRounds = 2000;
constexpr double kPriceStep = 1.03;
// Near the smallest limit, no one edit may lead back within it at any price.
constexpr int kMostRoundsOutside = 60;

}  // namespace

Annealer::Annealer(const Dataflow& flow, const std::vector<Recomputation>& start, uint64_t seed)
    : flow_(flow), schedule_(flow), random_(mix(0, seed)) {
  double total_bytes = 1;
  double total_cost = 1;
  double count = 0;
  for (const Dataflow::Op& op : flow.ops) {
    if (!op.recomputable) continue;
    for (const uint32_t value : op.outputs) total_bytes += static_cast<double>(flow.values[value].bytes);
    count += static_cast<double>(op.outputs.size());
    total_cost += op.cost_ns;
  }
  for (const Dataflow::Op& op : flow.ops) {
    for (const uint32_t value : op.outputs) {
      const double share = static_cast<double>(flow.values[value].bytes) * count / total_bytes;
      if (op.recomputable) cuttable_.insert(cuttable_.end(), 1 + static_cast<size_t>(4 * std::sqrt(share)), value);
    }
  }
  typical_cost_ns_ = total_cost / std::max(count, 1.0);
  // From nothing, a low price buys the cheapest bytes first. A high one keeps a given start from being undone at once.
  price_per_byte_ = total_cost / total_bytes * (start.empty() ? 1e-3 : 1e2);
  for (const Run run : start) add(run);
  prune();
  edits_.clear();
}

std::optional<Annealer::Result> Annealer::search(int64_t limit, uint64_t work, double heat,
                                                 const std::stop_token& stop) {
  std::optional<Result> best;
  int64_t excess = schedule_.excess(limit);
  const auto remember = [&] {
    if (excess > 0 || (best && best->cost_ns <= schedule_.cost_ns() + 1)) return;
    best = Result{schedule_.recomputations(), schedule_.cost_ns(), schedule_.peak()};
  };
  remember();
  if (cuttable_.empty() || (best && best->recomputations.empty())) return best;

  int rounds_outside = 0;
  for (int round = 0; round < kPriceRounds && !stop.stop_requested(); ++round) {
    const double warmth = heat * (1 - static_cast<double>(round) / kPriceRounds);
    const double temperature = typical_cost_ns_ * kColdest * std::pow(kHottest / kColdest, warmth);
    bool was_within_limit = false;
    const uint64_t until = schedule_.work() + work / kPriceRounds;
    for (uint64_t proposed = 0; schedule_.work() + proposed < until; proposed += kWorkPerProposal) {
      const double cost = schedule_.cost_ns();
      propose();
      if (edits_.empty()) continue;
      const double allowance = cost - schedule_.cost_ns() - temperature * std::log(uniform());
      const double affordable_excess = static_cast<double>(excess) + allowance / price_per_byte_;
      const int64_t new_excess = affordable_excess < 0 ? 0 : schedule_.excess(limit);
      if (static_cast<double>(new_excess) > affordable_excess) {
        undo();
      } else {
        excess = new_excess;
        remember();
      }
      edits_.clear();
      was_within_limit = was_within_limit || excess == 0;
    }
    price_per_byte_ *= was_within_limit ? 1 / kPriceStep : kPriceStep;
    price_per_byte_ = std::clamp(price_per_byte_, 1e-9, 1e3);
    rounds_outside = was_within_limit ? 0 : rounds_outside + 1;
    if (best && rounds_outside >= kMostRoundsOutside) {
      return_to(*best);
      excess = 0;
    }
  }
  if (best) return_to(*best);
  return best;
}

uint32_t Annealer::below(size_t bound) { return static_cast<uint32_t>(uniform() * static_cast<double>(bound)); }

double Annealer::uniform() { return (static_cast<double>(mix(mix(0, ++random_), 0) >> 12U) + 0.5) * 0x1p-52; }

void Annealer::propose() {
  const std::vector<Run>& existing = schedule_.recomputations();
  const uint32_t kind = existing.empty() ? 0 : below(20);
  if (kind < 6) {
    cut(cuttable_[below(cuttable_.size())]);
  } else if (const Run run = existing[below(existing.size())]; kind < 8) {
    shift(run);
  } else {
    remove(run);
    prune();
    if (kind >= 16) cut(cuttable_[below(cuttable_.size())]);
    if (kind >= 12 && kind < 16) cut_near(run.op);
  }
  prune();
}

// Drops the value between two of its uses.
void Annealer::cut(uint32_t value) {
  const uint32_t op = flow_.values[value].producer;
  const std::span<const Run> uses = schedule_.uses_of(value);
  if (uses.empty() || !flow_.ops[op].recomputable) return;
  const auto gap_before = [&](size_t i) {
    const Run made = schedule_.run_before(op, uses[i]).value_or(uses[i]);
    return uses[i].stage - std::max(made.stage, i == 0 ? 0 : uses[i - 1].stage);
  };
  size_t use = below(uses.size());
  for (int tries = 0; tries < 2; ++tries) {
    if (const size_t other = below(uses.size()); gap_before(other) > gap_before(use)) use = other;
  }
  if (gap_before(use) > 0) recompute_with_ancestors({uses[use].stage, op});
}

// An input that is not resident is either kept until now or recomputed too. A recomputation may take the place of the
// op's next one.
void Annealer::recompute_with_ancestors(Run run) {
  run.stage = std::min(run.stage, flow_.ops[run.op].deadline);
  if (!flow_.ops[run.op].can_run_again_at(run.stage)) return;
  const uint32_t most_runs = 1U << below(8);
  const double chance_to_recompute = below(2) == 0 ? 1 : 0.7;
  const double chance_to_replace = below(3) / 2.0;
  pending_.assign(1, run.op);
  for (size_t next = 0; next < pending_.size(); ++next) {
    const Run added{run.stage, pending_[next]};
    for (const uint32_t input : flow_.ops[added.op].inputs) {
      const uint32_t producer = flow_.values[input].producer;
      if (pending_.size() < most_runs && flow_.ops[producer].can_run_again_at(run.stage) &&
          schedule_.end_of_instance(input, added).stage < run.stage && uniform() < chance_to_recompute &&
          std::find(pending_.begin(), pending_.end(), producer) == pending_.end()) {
        pending_.push_back(producer);
      }
    }
  }
  for (const uint32_t op : pending_) {
    const Run added{run.stage, op};
    if (schedule_.contains(added)) continue;
    add(added);
    if (const std::optional<Run> later = schedule_.run_after(op, added); later && uniform() < chance_to_replace) {
      remove(*later);
    }
  }
}

// After keeping one value, drops one nearby in the dataflow: this moves a checkpoint.
void Annealer::cut_near(uint32_t op) {
  for (uint32_t hops = 1 + below(4), backwards = below(2); hops > 0; --hops) {
    const std::vector<uint32_t>& values = backwards == 1 ? flow_.ops[op].inputs : flow_.ops[op].outputs;
    if (values.empty()) return;
    const uint32_t value = values[below(values.size())];
    const std::span<const Run> uses = schedule_.uses_of(value);
    if (uses.empty()) return;
    op = backwards == 1 ? flow_.values[value].producer : uses[below(uses.size())].op;
  }
  const std::vector<uint32_t>& outputs = flow_.ops[op].outputs;
  if (!outputs.empty()) cut(outputs[below(outputs.size())]);
}

// Recomputes earlier, while an input is still resident.
void Annealer::shift(Run run) {
  remove(run);
  prune();
  const std::vector<uint32_t>& inputs = flow_.ops[run.op].inputs;
  const uint32_t back = std::min(run.stage, 1 + below(8));
  const uint32_t stage = inputs.empty() || below(2) == 0
                             ? run.stage - back
                             : std::min(run.stage, schedule_.end_of_instance(inputs[below(inputs.size())], run).stage);
  if (stage > run.op) recompute_with_ancestors({stage, run.op});
}

void Annealer::add(Run run) {
  schedule_.add(run);
  edits_.push_back({run, true});
  suspects_.push_back(run);
  suspects_.push_back(*schedule_.run_before(run.op, run));
}

void Annealer::remove(Run run) {
  schedule_.remove(run);
  edits_.push_back({run, false});
  for (const uint32_t input : flow_.ops[run.op].inputs) {
    suspects_.push_back(*schedule_.run_before(flow_.values[input].producer, run));
  }
}

void Annealer::prune() {
  while (!suspects_.empty()) {
    const Run run = suspects_.back();
    suspects_.pop_back();
    if (run.stage != run.op && schedule_.contains(run) && !schedule_.is_useful(run)) remove(run);
  }
}

void Annealer::undo() {
  for (auto edit = edits_.rbegin(); edit != edits_.rend(); ++edit) {
    edit->added ? schedule_.remove(edit->run) : schedule_.add(edit->run);
  }
}

void Annealer::return_to(const Result& result) {
  while (!schedule_.recomputations().empty()) schedule_.remove(schedule_.recomputations().back());
  for (const Run run : result.recomputations) schedule_.add(run);
}

}  // namespace remat::internal
