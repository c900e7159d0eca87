// The engine alone, over a link that only keeps time, or fails.
#include <remat/base/error.h>
#include <remat/runtime/engine/engine.h>

#include <gtest/gtest.h>

#include <array>
#include <random>

namespace remat::testing {
namespace {

using namespace internal;

constexpr size_t kUnit = size_t{1} << 20U;

struct TimedLink final : ModelledLink, Memory {
  TimedLink() : ModelledLink({}) {}

  double ns_per_unit = 1000;
  double work_ns_per_unit = 1000;
  uint64_t copies = 0;
  uint64_t failing_copy = 0;

  Ticket start_copy(Lane /*lane*/, size_t /*device_offset*/, size_t /*host_offset*/, size_t /*bytes*/,
                    Tickets /*after*/) override {
    if (++copies == failing_copy) throw Error("the link failed");
    return copies;
  }
  double time_ns(Lane lane, size_t bytes) const override {
    return (lane == Lane::kOnHost ? work_ns_per_unit : ns_per_unit) * static_cast<double>(bytes) / kUnit;
  }
  bool has_host() const override { return true; }
  Link* link() override { return this; }
};

struct IdleTask final : Task {
  void run(const Placement& /*placement*/) override {}
};

struct CountedTask final : Task {
  explicit CountedTask(int& runs) : count(runs) {}
  void run(const Placement& /*placement*/) override { ++count; }
  int& count;
};

// 64 weights of a unit each, in an arena of 24.
class HostTierTest : public ::testing::Test {
 protected:
  static constexpr double kOpNs = 2000;

  HostTierTest() {
    engine.set_host_budget(256 * kUnit);
    for (int i = 0; i < 64; ++i) weights.push_back(engine.allocate(kUnit, "weight"));
  }

  void read(Value* value) {
    engine.execute({.task = std::make_unique<IdleTask>(), .inputs = {&value, 1}, .cost_ns = kOpNs});
  }
  void write(Value* value) {
    engine.execute({.task = std::make_unique<IdleTask>(), .state = {&value, 1}, .cost_ns = kOpNs});
  }

  void write_later(std::span<Value* const> inputs, Value* value, bool may_run_on_host) {
    engine.execute({.task = std::make_unique<CountedTask>(updates),
                    .inputs = inputs,
                    .state = {&value, 1},
                    .cost_ns = 1,
                    .only_writes = true,
                    .may_wait = true,
                    .may_run_on_host = may_run_on_host});
  }
  // Each weight's update reads a gradient, which the program then releases.
  void update(std::span<Value* const> which) {
    for (Value* weight : which) {
      Value* gradient = engine.allocate(kUnit / 64, "gradient");
      write_later({&gradient, 1}, weight, true);
      engine.release(gradient);
    }
  }

  // Returns how long the device waited in the last of some training steps, whose updates also write a moment.
  double stall_of_training(double work_ns_per_unit, bool may_wait = true) {
    link.work_ns_per_unit = work_ns_per_unit;
    const std::span<Value* const> trained = std::span(weights).first(16);
    return steady([&] {
             for (Value* weight : trained) read(weight);
             for (size_t i = 0; i < trained.size(); ++i) {
               const std::array state{weights[i], weights[16 + i], weights[32 + i], weights[48 + i]};
               engine.execute({.task = std::make_unique<IdleTask>(),
                               .state = state,
                               .cost_ns = 1,
                               .only_writes = true,
                               .may_wait = may_wait,
                               .may_run_on_host = true});
             }
           })
        .stall_ns;
  }

  // What a round costs, once it is known.
  template <class Round>
  Counters steady(Round round) {
    for (int i = 0; i < 3; ++i) round();
    engine.restart_counters();
    round();
    return engine.counters();
  }
  void there_and_back() {
    for (Value* weight : weights) read(weight);
    for (size_t i = weights.size(); i-- > 0;) read(weights[i]);
  }

  // Fills the arena with weights around anchors in the middle of these units, beside which no weight fits.
  std::vector<Value*> anchor_at(const std::vector<size_t>& units) {
    engine.evict_all();
    std::vector<Value*> anchors;
    for (const size_t unit : units) {
      anchors.push_back(engine.allocate_inside(kUnit / 8, "pointer", unit * kUnit + kUnit / 2));
      engine.anchor(anchors.back());
    }
    for (Value* weight : weights) write(weight);
    return anchors;
  }

  TimedLink link;
  int updates = 0;
  Engine engine{link, 24 * kUnit};
  std::vector<Value*> weights;
};

TEST_F(HostTierTest, FetchesThatAreForeseenAreHidden) {
  const Counters round = steady([&] { there_and_back(); });
  EXPECT_EQ(round.stall_ns, 0);
  EXPECT_EQ(round.offloads, 0U);
  EXPECT_LE(round.reloaded_bytes, 2 * (64 - 24 + 4) * kUnit);
}

TEST_F(HostTierTest, BothDirectionsRunAtOnce) {
  link.ns_per_unit = 0.9 * kOpNs;
  const Counters round = steady([&] {
    for (Value* weight : weights) write(weight);
  });
  EXPECT_GE(round.offloaded_bytes, 40 * kUnit);
  EXPECT_LT(round.stall_ns, 0.05 * 64 * kOpNs);
}

TEST_F(HostTierTest, ALinkTenTimesSlowerIsKeptBusy) {
  link.ns_per_unit = 10'000;
  const Counters round = steady([&] { there_and_back(); });
  const double link_ns = link.time_ns(Lane::kToDevice, round.reloaded_bytes);
  EXPECT_GE(round.stall_ns + 128 * kOpNs, link_ns);
  EXPECT_LE(round.stall_ns + 128 * kOpNs, 1.15 * link_ns);
}

TEST_F(HostTierTest, AnUpdatesCopiesRunBesideTheNextForwardPass) {
  const double at_once_ns = stall_of_training(1e9, false);
  EXPECT_LT(stall_of_training(1e9), at_once_ns - 8 * kOpNs);
  EXPECT_EQ(engine.counters().updated_on_host_bytes, 0U);
}

TEST_F(HostTierTest, TheHostTakesAShareOfAnUpdateThatSuitsItsSpeed) {
  link.ns_per_unit = 10 * kOpNs;
  const double alone_ns = stall_of_training(1e9);
  EXPECT_LT(stall_of_training(link.ns_per_unit), 0.7 * alone_ns);
  EXPECT_LT(stall_of_training(link.ns_per_unit / 4), 0.45 * alone_ns);
  EXPECT_LE(stall_of_training(10 * link.ns_per_unit), alone_ns + kOpNs);
}

TEST_F(HostTierTest, TheHostTakesAWriteOnlyWithThoseThatItFollows) {
  link.work_ns_per_unit = 0;
  for (const bool first_may_run_on_host : {false, true}) {
    engine.evict_all();
    engine.restart_counters();
    Value* gradient = weights[0];
    write_later({}, gradient, first_may_run_on_host);
    write_later({&gradient, 1}, weights[1], true);
    write_later({}, gradient, false);
    read(weights[1]);
    EXPECT_EQ(engine.counters().updated_on_host_bytes, first_may_run_on_host ? 2 * kUnit : 0);
    engine.finish();
  }
}

TEST_F(HostTierTest, AWriteThatFindsNoRoomRunsOnceTheBudgetHasGrown) {
  engine.evict_all();
  write_later({}, weights[0], false);
  engine.anchor(engine.allocate_inside(23 * kUnit + kUnit / 2, "pointer", 0));
  EXPECT_THROW(engine.finish(), OutOfMemory);
  engine.set_host_budget(512 * kUnit);
  engine.set_capacity(32 * kUnit);
  read(weights[0]);
  EXPECT_EQ(updates, 1);
}

TEST_F(HostTierTest, AWriteToAReleasedValueDoesNotOutlastTheOthers) {
  write_later({}, weights[0], false);
  write_later({}, weights[1], false);
  engine.release(weights[1]);
  read(weights[0]);
  EXPECT_EQ(engine.live_bytes(), 63 * kUnit);
}

TEST_F(HostTierTest, AUseFinishesTheWritesToItsValueAndNoOthers) {
  link.work_ns_per_unit = 1e9;
  update(weights);
  update(std::span(weights).first(1));
  EXPECT_EQ(updates, 0);
  read(weights[0]);
  EXPECT_EQ(updates, 2);
  engine.make_writable({&weights[1], 1});
  EXPECT_EQ(updates, 3);
  engine.finish();
  EXPECT_EQ(updates, 65);
  EXPECT_EQ(engine.live_bytes(), 64 * kUnit);
}

TEST_F(HostTierTest, AWriteToWhatAPendingOneReadsFinishesThatOne) {
  write_later({weights.data(), 1}, weights[1], false);
  read(weights[0]);
  EXPECT_EQ(updates, 0);
  write(weights[0]);
  EXPECT_EQ(updates, 1);
}

TEST_F(HostTierTest, WritesThatNobodyReadsDoNotPileUp) {
  link.work_ns_per_unit = 1e9;
  for (int step = 0; step < 100; ++step) update(std::span(weights).first(1));
  EXPECT_GT(updates, 90);
  for (Value* weight : weights) engine.release(weight);
  EXPECT_EQ(engine.live_bytes(), 0U);
}

TEST_F(HostTierTest, PendingWritesRunBeforeTheProgramTakesTheirRoom) {
  link.work_ns_per_unit = 1e9;
  ASSERT_NE(engine.prepare_parts({}, weights, 2 * kUnit), SIZE_MAX);
  update(weights);
  EXPECT_THROW(while (true) engine.allocate(kUnit, "more"), OutOfMemory);
  EXPECT_EQ(updates, 64);
}

TEST_F(HostTierTest, ALoopOverTheWeightsKeepsASlowLinkBusyWithFewBytes) {
  link.ns_per_unit = 3 * kOpNs;
  const Counters round = steady([&] {
    for (Value* weight : weights) read(weight);
  });
  EXPECT_LE(round.reloaded_bytes, (64 - 24 + 6) * kUnit);
  EXPECT_LE(round.stall_ns + 64 * kOpNs, 1.05 * link.time_ns(Lane::kToDevice, round.reloaded_bytes));
}

TEST_F(HostTierTest, AValueThatEachLayerUsesStaysOnTheDevice) {
  link.ns_per_unit = 3 * kOpNs;
  steady([&] {
    for (Value* weight : std::span(weights).subspan(1)) {
      read(weight);
      if (engine.counters().reloaded_bytes > 150 * kUnit) {
        EXPECT_TRUE(weights[0]->resident);
      }
      write(weights[0]);
    }
  });
}

TEST_F(HostTierTest, NewGradientsAreForeseenLikeTheLastOnes) {
  const Counters round = steady([&] {
    std::vector<Value*> gradients;
    for (Value* weight : weights) {
      const size_t bytes = kUnit;
      gradients.push_back(engine.execute({.task = std::make_unique<IdleTask>(),
                                          .inputs = {&weight, 1},
                                          .output_bytes = {&bytes, 1},
                                          .cost_ns = kOpNs})[0]);
      engine.end_lineage(gradients.back());
    }
    for (Value* gradient : gradients) read(gradient);
    for (Value* gradient : gradients) engine.release(gradient);
  });
  EXPECT_GE(round.offloaded_bytes, 40 * kUnit);
  EXPECT_LT(round.stall_ns, 0.05 * 128 * kOpNs);
}

TEST_F(HostTierTest, WhatIsLentStaysInPlaceUntilItsRoomIsNeeded) {
  Value* lent = weights[0];
  const size_t offset = engine.locate_for_writing(lent);
  int joins = 0;
  engine.lend(lent, [&] {
    ++joins;
    EXPECT_EQ(lent->block->offset, offset);
  });
  for (Value* weight : std::span(weights).subspan(1)) write(weight);
  engine.evict_all();
  EXPECT_EQ(joins, 0);
  engine.allocate(24 * kUnit, "the whole arena");
  EXPECT_EQ(joins, 1);
  engine.end_loan(lent);
  EXPECT_EQ(joins, 1);
}

TEST_F(HostTierTest, LoansKeepToAShareOfAFullArena) {
  std::vector<size_t> joined;
  for (size_t i = 0; i < 5; ++i) {
    engine.locate_for_writing(weights[i]);
    engine.lend(weights[i], [&joined, i] { joined.push_back(i); });
  }
  EXPECT_EQ(joined, (std::vector<size_t>{0, 1}));
}

TEST_F(HostTierTest, WeightsLeaveForWhateverFitsBetweenTwoAnchors) {
  for (unsigned seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const size_t low = 2 + random() % 8;
    const size_t high = 13 + random() % 8;
    const std::vector<Value*> anchors = anchor_at({low, high});
    const size_t bytes = std::max({low, high - low - 1, 23 - high}) * kUnit;
    // The inputs may lie in that stretch, and must stay on the device.
    const std::array inputs{weights[random() % 32], weights[32 + random() % 32]};
    engine.release(engine.execute(
        {.task = std::make_unique<IdleTask>(), .inputs = inputs, .output_bytes = {&bytes, 1}, .cost_ns = kOpNs})[0]);
    EXPECT_EQ(anchors[0]->block->offset / kUnit, low);
    EXPECT_EQ(anchors[1]->block->offset / kUnit, high);
    for (Value* anchor : anchors) engine.release_inside(anchor);
    for (const Value* weight : weights) ASSERT_TRUE(weight->is_at_hand());
  }
}

TEST_F(HostTierTest, WeightsLeaveIfAnchorsKeepThemFromASmallerArena) {
  anchor_at({1, 3});
  Value* wide = engine.allocate(3 * kUnit, "wide");
  for (Value* weight : weights) engine.release(weight);
  engine.set_capacity(5 * kUnit);
  EXPECT_TRUE(wide->on_host && !wide->resident);
}

TEST_F(HostTierTest, ARebuildThatIsWiderThanTheArenaRunsEachOpOnce) {
  link.ns_per_unit = 1000 * kOpNs;  // so that any one recomputation looks cheaper than a copy
  constexpr size_t kWidth = 32;
  constexpr size_t kDepth = 12;
  const auto combine = [&](Value* left, Value* right) {
    const std::array inputs{left, right};
    return engine.execute(
        {.task = std::make_unique<IdleTask>(), .inputs = inputs, .output_bytes = {&kUnit, 1}, .cost_ns = kOpNs})[0];
  };
  // Butterflies, so that the last value depends on the whole of each early level.
  std::vector<Value*> values(weights.begin(), weights.begin() + kWidth);
  for (size_t level = 0; level < kDepth; ++level) {
    for (size_t i = 0; i < kWidth; ++i)
      values.push_back(combine(values[level * kWidth + i], values[level * kWidth + (i ^ (1U << level % 5))]));
  }
  for (size_t i = kWidth; i + 1 < values.size(); ++i) engine.release(values[i]);
  engine.evict_all();
  engine.restart_counters();
  read(values.back());
  EXPECT_GT(engine.counters().recomputations, kWidth);
  EXPECT_LE(engine.counters().recomputations, kWidth * kDepth);
}

TEST(HostBesideWeightsThatFit, TakesWhatIsDearerToRebuild) {
  for (const double op_ns : {1500.0, 20'000.0}) {
    TimedLink link;
    Engine engine(link, 4 * kUnit);
    engine.set_host_budget(16 * kUnit);
    std::vector<Value*> values;
    for (int i = 0; i < 6; ++i)
      values.push_back(
          engine.execute({.task = std::make_unique<IdleTask>(), .output_bytes = {&kUnit, 1}, .cost_ns = op_ns})[0]);
    engine.materialize({values.data(), 1});
    EXPECT_FALSE(engine.is_streaming());
    EXPECT_EQ(engine.counters().offloads > 0, op_ns > 8000);
    EXPECT_EQ(engine.counters().recomputations > 0, op_ns < 8000);
  }
}

TEST_F(HostTierTest, AFailureAtAnyCopyLosesNoValue) {
  for (uint64_t later = 1; later < 200; ++later) {
    link.failing_copy = link.copies + later;
    EXPECT_THROW(
        while (true) {
          for (Value* weight : weights) write(weight);
        },
        Error);
    size_t resident = 0;
    for (const Value* weight : weights) {
      ASSERT_TRUE(weight->is_at_hand()) << later;
      ASSERT_EQ(engine.claim(*weight).pins, 0U);
      resident += weight->resident ? kUnit : 0;
    }
    ASSERT_EQ(engine.arena().used_bytes(), resident);
    ASSERT_EQ(engine.host().sole_bytes(), 64 * kUnit - resident);
  }
}

}  // namespace
}  // namespace remat::testing
