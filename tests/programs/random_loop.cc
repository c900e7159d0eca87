#include "programs/random_loop.h"

#include <remat/base/check.h>

#include <random>

#include "programs/machine.h"

namespace remat::testing {
namespace {

using internal::concat;

constexpr uint64_t kMostWork = 100'000'000;  // a second or two

// One in so many has the length and the layers at which a slow choice of victims shows.
bool is_large(uint64_t seed) { return seed % 512 == 511; }

RandomProgram generate_loop(uint64_t seed) {
  std::mt19937_64 random(seed);
  const size_t iterations = is_large(seed) ? 150 : 2 + random() % 24;
  RandomProgram loop{seed, false, false, iterations, std::vector<Instruction>(1 + random() % 8)};
  for (Instruction& instruction : loop.instructions) {
    const std::vector<size_t>& kinds = Machine::weighted_kinds(random() % 2 == 0 ? Use::kLoops : Use::kBoth);
    instruction.kind = kinds[random() % kinds.size()];
    for (uint32_t& choice : instruction.choices) choice = static_cast<uint32_t>(random());
  }
  return loop;
}

struct LoopRun {
  std::vector<std::string> seen;
  std::vector<std::string> listing;
  std::string out_of_memory;
  Stats stats;
  uint64_t most_work = 0;
};

LoopRun run_loop(const RandomProgram& loop, Device device, std::optional<size_t> budget, size_t host_budget = 0) {
  if (device.is_remat()) set_host_budget(device, host_budget);
  budget ? set_budget(device, *budget) : clear_budget(device);
  set_policy(device, "auto");  // forgets the last run's plans
  reset_stats(device);
  manual_seed(loop.seed);
  const internal::Lineage& lineage = Context::of(device)->engine().lineage();
  LoopRun run;
  uint64_t work_before = lineage.work();
  const auto count_work = [&] {
    run.most_work = std::max(run.most_work, lineage.work() - std::exchange(work_before, lineage.work()));
  };
  try {
    Machine machine(device);
    machine.begin_loop(is_large(loop.seed) ? 30 : 1 + loop.seed % 4);
    for (size_t iteration = 0; iteration < loop.rounds; ++iteration, machine.end_iteration()) {
      wait_for_plan(device);
      for (const Instruction& instruction : loop.instructions) {
        run.seen.push_back(machine.run(instruction));
        if (iteration == 0) run.listing.push_back(machine.description());
        count_work();
      }
    }
    for (std::string& line : machine.read_everything()) run.seen.push_back(std::move(line));
  } catch (const OutOfMemory& error) {
    run.out_of_memory = error.what();
  }
  count_work();
  set_allow_tf32(false);
  run.stats = stats(device);
  return run;
}

// Copies count as kernels, at a CPU's rate.
double kernel_ns(const Stats& stats) {
  return static_cast<double>(stats.compute_ns + stats.recompute_ns) +
         2 * static_cast<double>(stats.preserved_bytes) / (stats.device.starts_with("cpu") ? 10 : 2000);
}

}  // namespace

LoopChecker::LoopChecker(DeviceType type, size_t guard_bytes)
    : plain_(type), remat_(type, 0, true), plain_context_(plain_, guard_bytes), remat_context_(remat_, guard_bytes) {
  plain_context_->debug().modelled_costs = remat_context_->debug().modelled_costs = true;
  remat_context_->policy().plans().set_effort(0.0005);
}

std::optional<std::string> LoopChecker::find_broken_rule(const RandomProgram& loop, std::vector<std::string>& listing) {
  fuse_everything(remat_, is_fused(loop.seed));
  fuse_everything(plain_, false);
  const LoopRun expected = run_loop(loop, plain_, std::nullopt);
  listing = expected.listing;
  const size_t peak = expected.stats.peak_bytes;
  std::mt19937_64 random(~loop.seed);
  const size_t larger = peak + random() % (peak >> random() % 6);
  const size_t smaller = peak * (30 + random() % 70) / 100;
  const size_t host_budget = loop.seed % 2 * (random() % (2 * peak));
  for (const std::optional<size_t> budget : {std::optional(peak), {larger}, {}, {smaller}}) {
    const LoopRun run = run_loop(loop, remat_, budget, budget == smaller ? host_budget : 0);
    totals_.instructions += run.seen.size();
    totals_.most_work = std::max(totals_.most_work, run.most_work);
    const std::string where =
        concat(budget ? concat("in ", *budget, " bytes") : "with no budget", ", where ", plain_, " takes ", peak, ": ");
    // An op that the engine has given up on gets a second try when the host is first used.
    const uint64_t tries = run.stats.host_budget_bytes > 0 ? 2 : 1;
    if (run.most_work > tries * kMostWork)
      return concat(where, "one instruction took ", run.most_work, " steps of work");
    if (run.stats.resident_bytes + run.stats.host_bytes != 0 || run.stats.lineage_ops != 0)
      return where + "bytes or lineage outlived it";
    if (run.seen.size() > expected.seen.size() || !std::equal(run.seen.begin(), run.seen.end(), expected.seen.begin()))
      return where + "the bits differ";
    if (budget == smaller) {
      ++(run.out_of_memory.empty() ? totals_.fitted_in_less : totals_.out_of_memory);
    } else if (!run.out_of_memory.empty()) {
      return where + run.out_of_memory;
    } else if (const double ratio = kernel_ns(run.stats) / kernel_ns(expected.stats);
               ratio > 1.1 && !is_fused(loop.seed)) {
      return concat(where, "the kernels took ", ratio, " times as long");
    } else if (!budget && run.stats.peak_bytes > 2 * peak + 8 * kKiB) {
      return concat(where, "the peak is ", run.stats.peak_bytes);
    }
  }
  if (!is_fused(loop.seed)) return std::nullopt;
  // Fused, a plain device may do with less.
  fuse_everything(plain_);
  const size_t fused_peak = run_loop(loop, plain_, std::nullopt).stats.peak_bytes;
  for (const size_t budget : {peak, fused_peak, (peak + fused_peak) / 2}) {
    const LoopRun on_plain = run_loop(loop, plain_, budget);
    if (budget != peak && !on_plain.out_of_memory.empty()) continue;
    for (const LoopRun& run : {on_plain, run_loop(loop, remat_, budget)}) {
      if (run.seen != expected.seen) return concat("fused in ", budget, " bytes, it differs: ", run.out_of_memory);
    }
  }
  return std::nullopt;
}

std::optional<std::string> LoopChecker::check(uint64_t seed) {
  ++totals_.loops;
  RandomProgram loop = generate_loop(seed);
  const std::optional<Finding> finding = find_and_shrink(
      loop, [this](const RandomProgram& part, auto& listing) { return find_broken_rule(part, listing); });
  if (!finding) return std::nullopt;
  return concat("loop ", seed, ", ", loop.rounds, " iterations, ", finding->fault, "\nshrunk to:\n", finding->listing);
}

}  // namespace remat::testing
