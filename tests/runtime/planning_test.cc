// Policies, plans and traces, on real tensors.
#include <remat/runtime/planning/offloads.h>
#include <remat/runtime/planning/online_schedule.h>
#include <remat/runtime/planning/packer.h>
#include <remat/runtime/planning/planner.h>
#include <remat/runtime/planning/schedule.h>
#include <remat/runtime/trace/replay.h>

#include <map>
#include <random>
#include <set>

#include "support/device_test.h"
#include "support/models.h"

namespace remat::testing {
namespace {

class Planning : public DeviceTest {
 protected:
  void SetUp() override {
    DeviceTest::SetUp();
    if (IsSkipped()) return;
    (*remat_context)->debug().modelled_costs = true;
  }

  // Runs `step` on both devices, the remat one in `percent` of the memory, and returns each remat step's statistics.
  std::vector<Stats> train(int steps, size_t percent, const std::function<void(Training&, int)>& step) {
    std::vector<Stats> by_step;
    expect_as_plain([&](Device device) {
      if (device == remat) set_budget(remat, stats(plain).peak_bytes * percent / 100);
      Training training({{6, 3}, 8, false, true, 3, 10}, device);
      for (int i = 0; i < steps; ++i) {
        wait_for_plan(device);
        if (device == remat) reset_stats(remat);
        step(training, i);
        if (device == remat) by_step.push_back(stats(remat));
      }
      return training.state();
    });
    return by_step;
  }

  static bool is_planned(const Stats& step) {
    uint64_t runs = 0;
    for (const OpStats& op : step.ops) runs += op.runs;
    return step.planned_ops > runs * 8 / 10;
  }
  static uint64_t overhead_ns(const Stats& step) {
    return step.recompute_ns + step.moves * 2000 + step.moved_bytes / 2000;
  }
};

TEST_P(Planning, ARepeatedStepGetsAPlanThatBeatsTheScore) {
  const std::vector<Stats> steps = train(5, 30, [](Training& training, int) { training.step(16, 16); });
  EXPECT_EQ(steps[1].planned_ops, 0U);
  EXPECT_TRUE(is_planned(steps[4]));
  EXPECT_LT(overhead_ns(steps[4]), overhead_ns(steps[1]));
}

TEST_P(Planning, AStepThatDiffersFallsBackAndTheNextReturnsToThePlan) {
  const std::vector<Stats> steps = train(7, 30, [&](Training& training, int i) {
    const Tensor loss = training.loss(16, 16);
    if (i % 2 == 1) loss.item<float>();
    (i == 4 ? loss * 2 : loss).backward();
    training.sgd.step();
    training.sgd.zero_grad();
  });
  EXPECT_TRUE(is_planned(steps[3]) && is_planned(steps[5]) && is_planned(steps[6]));
  EXPECT_TRUE(steps[4].planned_ops > 0 && !is_planned(steps[4]));
}

TEST_P(Planning, ShapesThatAlternateEachGetAPlan) {
  const std::vector<Stats> steps = train(10, 30, [](Training& training, int i) {
    training.step(i % 2 == 0 ? 16 : 14, 16);
    const NoGradGuard no_grad;
    training.model.eval();
    training.loss(2, 8).item<float>();
    training.model.train();
  });
  EXPECT_GT(steps[8].planned_ops, 80U);
  EXPECT_GT(steps[9].planned_ops, 80U);
}

TEST_P(Planning, StepsThatNeverHaveTheSameSizeFollowTheirRelativesPlans) {
  const std::vector<int64_t> batches{40, 36, 39, 33, 30, 38, 35, 37, 34, 32, 31};
  const std::vector<Stats> steps =
      train(static_cast<int>(batches.size()), 30, [&](Training& training, int i) { training.step(batches[i], 8); });
  for (size_t i = steps.size() - 4; i < steps.size(); ++i) EXPECT_TRUE(is_planned(steps[i])) << "step " << i;
}

TEST_P(Planning, GradientAccumulationIsPlanned) {
  const std::vector<Stats> steps = train(7, 30, [](Training& training, int) {
    for (int part = 0; part < 3; ++part) training.loss(16, 16).backward();
    training.sgd.step();
    training.sgd.zero_grad();
  });
  EXPECT_TRUE(is_planned(steps.back()));
}

TEST_P(Planning, LastingTensorsWithLineageDoNotHideTheRepetition) {
  Tensor images;
  const std::vector<Stats> steps = train(6, 33, [&](Training& training, int i) {
    if (i == 0) images = randn({16, 3, 16, 16}, {.device = training.model.parameters()[0].device()});
    const Tensor logits = training.model.forward(images);
    logits.square().mean().backward();
    training.sgd.step();
    training.sgd.zero_grad();
  });
  EXPECT_TRUE(is_planned(steps.back()));
}

TEST_P(Planning, APlanSurvivesAFailureAndGivesWayToAMuchSmallerBudget) {
  const std::vector<Stats> steps = train(9, 45, [&](Training& training, int i) {
    const bool here = training.model.parameters()[0].device() == remat;
    if (here && i == 6) set_budget(remat, stats(remat).budget_bytes * 2 / 3);
    const Tensor loss = training.loss(16, 16);
    if (here && i == 4) {
      (*remat_context)->engine().fail_placement(1);
      EXPECT_THROW(loss.backward(), OutOfMemory);
    }
    loss.backward();
    training.sgd.step();
    training.sgd.zero_grad();
  });
  EXPECT_TRUE(is_planned(steps[5]) && is_planned(steps[8]));
  EXPECT_EQ(steps[6].planned_ops, 0U);
}

TEST_P(Planning, EachPolicyChoosesItsOwnVictim) {
  const auto victim = [&] {
    set_budget(remat, 11 * kKiB);
    const Tensors tensors{zeros(512, {.device = remat}), zeros(1024, {.device = remat}), zeros(256, {.device = remat})};
    zeros(1000, {.device = remat});
    return std::find_if_not(tensors.begin(), tensors.end(), is_resident) - tensors.begin();
  };
  set_policy(remat, "lru");
  EXPECT_EQ(victim(), 0);
  set_policy(remat, "size");
  EXPECT_EQ(victim(), 1);
  set_policy(remat, [](const EvictionCandidate& candidate) { return candidate.staleness_ns; });
  EXPECT_EQ(victim(), 2);
  EXPECT_EQ(stats(remat).policy, "custom");
  set_policy(remat, [](const EvictionCandidate&) -> double { throw Error("the user's own"); });
  EXPECT_ERROR(victim(), "the user's own");
  EXPECT_ERROR(set_policy(remat, "mru"), "mru", "auto, dtr, lru or size");
}

TEST_P(Planning, ARecordedStepReplaysWithTheSamePeak) {
  const TemporaryFolder folder;
  Training training(tiny_resnet(), remat);
  training.step(16, 16);
  reset_stats(remat);
  start_trace(remat);
  training.step(16, 16);
  EXPECT_ERROR(stop_trace(remat, folder.path("absent/trace")), "absent/trace");
  stop_trace(remat, folder.path("trace"), "a \"tiny\"\nnetwork");
  EXPECT_ERROR(stop_trace(remat, folder.path("trace")), "no trace has been started");

  const internal::Trace trace = internal::read_trace(folder.path("trace"));
  EXPECT_EQ(trace.workload, "a \"tiny\"\nnetwork");
  const Stats real = stats(remat);
  const Stats replayed = internal::replay(trace, {.steps = 1}).stats;
  EXPECT_NEAR(static_cast<double>(replayed.peak_bytes) / static_cast<double>(real.peak_bytes), 1, 0.02);
  EXPECT_NEAR(static_cast<double>(replayed.compute_ns) / static_cast<double>(real.compute_ns), 1, 0.01);
}

TEST_P(Planning, ASearchThatThrowsIsReportedAndCostsNoOp) {
  (*remat_context)->policy().plans().set_search([](auto&&...) -> std::optional<internal::Plan> {
    throw Error("no luck");
  });
  ::testing::internal::CaptureStderr();
  const std::vector<Stats> steps = train(5, 30, [](Training& training, int) { training.step(16, 16); });
  const std::string warnings = ::testing::internal::GetCapturedStderr();
  (*remat_context)->policy().plans().set_search(internal::make_plan);
  EXPECT_EQ(steps[4].planned_ops, 0U);
  EXPECT_TRUE(has_parts(warnings, {"remat: warning: planning failed", "no luck"}));
  EXPECT_TRUE(std::ranges::any_of(steps[4].notes, [](const std::string& note) { return note.ends_with("no luck"); }));
}

TEST_P(Planning, TheSearchThreadRunsBesideTrainingAndStopsWithThePolicy) {
  internal::PlanLibrary& library = (*remat_context)->policy().plans();
  library.set_effort(100);  // minutes
  set_budget(remat, 400 * kKiB);
  Training training(tiny_resnet(), remat);
  for (int step = 0; step < 4; ++step) training.step(4, 16);
  const auto search = library.search_in_progress();
  const auto has_ended = [&] { return search.wait_for(std::chrono::seconds(0)) == std::future_status::ready; };
  ASSERT_TRUE(search.valid());
  EXPECT_FALSE(has_ended());

  set_policy(remat, "dtr");
  EXPECT_TRUE(has_ended());
  for (int step = 0; step < 3; ++step) training.step(4, 16);
  EXPECT_FALSE(library.search_in_progress().valid());
  EXPECT_EQ(stats(remat).planned_ops, 0U);
}

ON_BOTH_DEVICES(Planning);

internal::Step random_step(std::mt19937& random) {
  internal::Step step;
  for (int op = 0; op < 30; ++op) {
    step.add_event(internal::Step::Kind::kRun).replayable = true;
    step.events.back().workspace_bytes = random() % 2 * kMiB;
    for (auto i = op == 0 ? 0 : random() % 4; i > 0; --i)
      step.add_input(static_cast<uint32_t>(random() % step.values.size()));
    for (auto i = 1 + random() % 2; i > 0; --i)
      step.values[step.add_output((1 + random() % 5) * kMiB)].released_at = 30;
    internal::Step::Event& event = step.events.back();
    if (event.input_count == 0 || random() % 3 != 0) continue;
    event.overwritten_input = 0;
    step.values[event.first_output].bytes = step.values[step.inputs_of(event)[0]].bytes;
  }
  return step;
}

// Walks the runs backwards, keeping what a later run reads.
int64_t naive_peak(const internal::Dataflow& flow, std::vector<internal::Recomputation> runs) {
  for (uint32_t op = 0; op < flow.ops.size(); ++op) runs.push_back({op, op});
  std::sort(runs.rbegin(), runs.rend());
  std::map<uint32_t, int64_t> resident;
  int64_t peak = 0;
  for (const internal::Recomputation& run : runs) {
    const internal::Dataflow::Op& op = flow.ops[run.op];
    const bool in_place = op.overwritten != internal::Step::kNever && !resident.contains(op.overwritten);
    for (const auto* values : {&op.inputs, &op.outputs}) {
      for (const uint32_t value : *values) resident[value] = flow.values[value].bytes;
    }
    int64_t bytes = op.workspace_bytes - (in_place ? flow.values[op.overwritten].bytes : 0);
    for (const auto& entry : resident) bytes += entry.second;
    peak = std::max(peak, bytes);
    for (const uint32_t value : op.outputs) resident.erase(value);
  }
  return peak;
}

TEST(Schedule, ItsPeakAgreesWithANaiveCountAfterEveryEdit) {
  for (unsigned seed = 0; seed < 10; ++seed) {
    std::mt19937 random(seed);
    const internal::Step step = random_step(random);
    const internal::Dataflow flow(step, 64 * kMiB);
    internal::Schedule schedule(flow);
    for (int edit = 0; edit < 150; ++edit) {
      const auto stage = static_cast<uint32_t>(1 + random() % 29);
      internal::Recomputation run{stage, static_cast<uint32_t>(random() % stage)};
      if (edit % 3 == 2 && !schedule.recomputations().empty()) run = schedule.recomputations().front();
      schedule.contains(run) ? schedule.remove(run) : schedule.add(run);
      ASSERT_EQ(schedule.peak(), naive_peak(flow, schedule.recomputations())) << "seed " << seed << ", edit " << edit;
    }
  }
}

// Forward makes a chain of 1 MiB values; backward reads them in reverse, and may first end their lineage.
internal::Step chain_step(uint32_t layers, bool ends_lineage = false) {
  internal::Step step;
  uint32_t stages = 0;
  const auto op = [&](std::initializer_list<uint32_t> inputs, bool replayable = true) {
    internal::Step::Event& event = step.add_event(internal::Step::Kind::kRun);
    event.replayable = replayable;
    event.cost_ns = 1e5;
    ++stages;
    for (const uint32_t input : inputs) step.add_input(input);
    return step.add_output(kMiB);
  };
  const auto release = [&](uint32_t value) {
    step.add_event(internal::Step::Kind::kRelease);
    step.add_input(value);
    step.values[value].released_at = stages;
  };
  op({});
  for (uint32_t layer = 1; layer < layers; ++layer) op({layer - 1});
  uint32_t gradient = op({});
  for (uint32_t layer = layers; layer-- > 0;) {
    if (ends_lineage) {
      step.add_event(internal::Step::Kind::kEndLineage);
      step.add_input(layer);
      step.values[layer].lost_lineage_at = stages;
    }
    release(std::exchange(gradient, op({gradient, layer}, !ends_lineage)));
    release(layer);
    if (ends_lineage) step.values[layer].destroyed_at = stages;
  }
  release(gradient);
  return step;
}

TEST(Planner, NearTheSmallestBudgetEvenAShortSearchMatchesTheScore) {
  const internal::Step step = chain_step(40);
  for (const size_t room : {3 * kMiB, 4 * kMiB, 5 * kMiB}) {
    const internal::Dataflow flow(step, room);
    const size_t online = internal::online_schedule(step, flow, room, {}).size();
    const std::optional<internal::Plan> plan = internal::make_plan(step, room, 0.001);
    ASSERT_TRUE(plan.has_value()) << room;
    size_t runs = 0;
    for (const auto& stage : plan->stages) runs += stage.size();
    EXPECT_LE(runs - flow.ops.size(), online) << room;
  }
}

TEST(Planner, AShortSearchKeepsWhatARelativesFound) {
  const internal::Step step = chain_step(40);
  const std::optional<internal::Plan> relative = internal::make_plan(step, 6 * kMiB, 0.1);
  const std::optional<internal::Plan> alone = internal::make_plan(step, 6 * kMiB, 1e-6);
  ASSERT_TRUE(relative && alone);
  const std::optional<internal::Plan> helped = internal::make_plan(step, 6 * kMiB, 1e-6, {}, &*relative);
  ASSERT_TRUE(helped);
  EXPECT_LE(helped->overhead_ns, relative->overhead_ns);
  EXPECT_LT(helped->overhead_ns, alone->overhead_ns);
}

TEST(Planner, RecomputesValuesUntilTheyLoseTheirLineage) {
  const internal::Step step = chain_step(40, true);
  const std::optional<internal::Plan> plan = internal::make_plan(step, 16 * kMiB, 0.05);
  ASSERT_TRUE(plan.has_value());
  EXPECT_LE(plan->overhead_ns, 30 * 1e5);
}

// Each op of the first half reads a weight of its own, and so does its mirror image in the second.
internal::Step with_streamed_weights(internal::Step step, size_t bytes) {
  std::vector<internal::Step::Event*> runs;
  for (internal::Step::Event& event : step.events) {
    if (event.kind == internal::Step::Kind::kRun) runs.push_back(&event);
  }
  step.weight_bytes.assign((runs.size() + 1) / 2, bytes);
  for (uint32_t i = 0; i < runs.size(); ++i) {
    runs[i]->first_weight_use = i;
    runs[i]->weight_use_count = 1;
    step.weight_uses.push_back({std::min(i, static_cast<uint32_t>(runs.size()) - 1 - i), false});
  }
  step.host = {.bytes = 64 * kMiB, .link = {.latency_ns = 1000, .ns_per_byte = 1}};
  step.pressure = internal::Step::Pressure::kStreams;
  return step;
}

// The slower the link, the less room the step's own values get, down to the 3 MiB that an op needs.
TEST(Planner, BesideStreamedWeightsOnASlowLinkEveryRoomGetsAPlan) {
  for (const uint32_t layers : {6U, 12U}) {
    internal::Step step = chain_step(layers);
    step = with_streamed_weights(step, 5 * kMiB / 8);
    for (step.capacity = 4 * kMiB; step.capacity <= 7 * kMiB; step.capacity += kMiB / 4)
      EXPECT_TRUE(internal::make_plan(step, 0, 0.01).has_value()) << layers << " layers in " << step.capacity;
  }
}

// Recomputing a layer far from its backward pass would fetch its weight a third time.
TEST(Planner, ARecomputationPaysForWeightsThatTheStepIsNotUsingThen) {
  internal::Step step = with_streamed_weights(chain_step(40), kMiB);
  step.capacity = 16 * kMiB;
  const internal::Dataflow flow(step, step.capacity);
  const auto stages = static_cast<uint32_t>(flow.ops.size());
  EXPECT_EQ(flow.cost_ns({stages - 5, 3}), flow.ops[3].cost_ns);
  EXPECT_EQ(flow.cost_ns({stages / 2, 3}), flow.ops[3].cost_ns + step.host.link.copy_ns(kMiB));
}

TEST(Planner, AStepThatFitsOnlyGetsPlaces) {
  internal::Step step = chain_step(10);
  step.pressure = internal::Step::Pressure::kFits;
  const internal::Plan plan = internal::make_plan(step, 16 * kMiB, 0.01).value_or(internal::Plan());
  ASSERT_FALSE(plan.stages.empty());
  for (const auto& stage : plan.stages) {
    ASSERT_EQ(stage.size(), 1U);
    EXPECT_TRUE(stage[0].drops.empty());
  }
}

size_t fetches_in(const internal::Plan& plan) {
  size_t count = 0;
  for (const auto& stage : plan.stages) {
    for (const internal::Plan::Run& run : stage) count += run.fetches.size();
  }
  return count;
}

// Each op takes 100 us, and 24 of the 40 values must leave.
TEST(Planner, SendsWhatTheLinkCanHideAndRecomputesTheRest) {
  for (const bool ends_lineage : {false, true}) {
    internal::Step step = chain_step(40, ends_lineage);
    const auto plan_with = [&](size_t host_bytes, double ns_per_value) {
      step.host = {host_bytes, {.latency_ns = 1000, .ns_per_byte = ns_per_value / kMiB}};
      return internal::make_plan(step, 18 * kMiB, 0.02).value_or(internal::Plan());
    };
    const double alone_ns = plan_with(0, 0).overhead_ns;
    EXPECT_GE(alone_ns, 22 * 1e5);
    EXPECT_LE(plan_with(64 * kMiB, 5e4).overhead_ns, 1e5);
    EXPECT_NEAR(plan_with(64 * kMiB, 4e5).overhead_ns, alone_ns - 8.5e5, 1.6e5);
    EXPECT_EQ(plan_with(64 * kMiB, 1e7).overhead_ns, alone_ns);
    const internal::Plan small_host = plan_with(5 * kMiB, 5e4);
    EXPECT_EQ(fetches_in(small_host), 5U);
    EXPECT_NEAR(small_host.overhead_ns, alone_ns - 5e5, 1.1e5);
  }
}

TEST(Schedule, ItsPeakWithOffloadsIsThatOfItsBlocks) {
  size_t offloads = 0;
  for (unsigned seed = 0; seed < 20; ++seed) {
    std::mt19937 random(seed);
    internal::Step step = random_step(random);
    for (internal::Step::Event& event : step.events) event.cost_ns = 1e5;
    internal::Dataflow flow(step, 64 * kMiB);
    const internal::Step::Host host{64 * kMiB, {.latency_ns = 10, .ns_per_byte = 0.02}};
    flow.take_offloads(internal::choose_offloads(flow, internal::Layout(flow, {}), 0, host, {}));
    offloads += flow.offloads.size();
    internal::Schedule schedule(flow);
    for (int edit = 0; edit < 60; ++edit) {
      const auto stage = static_cast<uint32_t>(1 + random() % 29);
      const internal::Recomputation run{stage, static_cast<uint32_t>(random() % stage)};
      if (!flow.ops[run.op].can_run_again_at(stage)) continue;
      schedule.contains(run) ? schedule.remove(run) : schedule.add(run);
      const std::vector<size_t> levels = internal::Layout(flow, schedule.recomputations()).levels();
      ASSERT_EQ(schedule.peak(), *std::max_element(levels.begin(), levels.end()))
          << "seed " << seed << ", edit " << edit;
    }
  }
  EXPECT_GT(offloads, 50U);
}

TEST(Packer, PlacesBlocksApartAndWithinTheRoom) {
  std::mt19937 random(0);
  std::vector<internal::Interval> intervals;
  for (int i = 0; i < 80; ++i) {
    const auto first = static_cast<uint32_t>(random() % 60);
    intervals.push_back({first, first + static_cast<uint32_t>(random() % 20), static_cast<int64_t>(1 + random() % 9)});
  }
  for (const int64_t room : {40, 200}) {
    const internal::Packing packing = internal::pack(intervals, room, 100'000, {});
    EXPECT_EQ(packing.unplaced_bytes == 0, room == 200);
    std::set<std::pair<uint32_t, int64_t>> taken;
    for (size_t i = 0; i < intervals.size(); ++i) {
      if (packing.offsets[i] == internal::Packing::kUnplaced) continue;
      ASSERT_LE(packing.offsets[i] + intervals[i].bytes, room);
      for (uint32_t run = intervals[i].first; run <= intervals[i].last; ++run) {
        for (int64_t at = 0; at < intervals[i].bytes; ++at)
          ASSERT_TRUE(taken.emplace(run, packing.offsets[i] + at).second);
      }
    }
  }
}

}  // namespace
}  // namespace remat::testing
