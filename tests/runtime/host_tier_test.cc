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

struct TimedLink final : Link {
  double ns_per_unit = 1000;
  double work_ns_per_unit = 1000;
  uint64_t copies = 0;
  uint64_t failing_copy = 0;

  Ticket start(Direction /*direction*/, size_t /*device_offset*/, size_t /*host_offset*/, size_t /*bytes*/) override {
    if (++copies == failing_copy) throw Error("the link failed");
    return copies;
  }
  void join(Direction /*direction*/, Ticket /*ticket*/) noexcept override {}
  void move_on_host(size_t /*to*/, size_t /*from*/, size_t /*bytes*/) override {}
  void set_capacity(size_t /*bytes*/) override {}
  double copy_ns(Direction /*direction*/, size_t bytes) const override {
    return ns_per_unit * static_cast<double>(bytes) / kUnit;
  }
  void work_on_host(Tickets /*after*/, size_t /*bytes*/, absl::FunctionRef<void(std::byte*)> work) override {
    std::byte host{};
    work(&host);
  }
  double work_ns(size_t bytes) const override { return work_ns_per_unit * static_cast<double>(bytes) / kUnit; }
};

struct IdleTask final : Task {
  void run(const Placement& /*placement*/) override {}
};

// 64 weights of a unit each, in an arena of 24.
class HostTierTest : public ::testing::Test {
 protected:
  static constexpr double kOpNs = 2000;

  HostTierTest() {
    engine.set_host_capacity(link, 256 * kUnit);
    for (int i = 0; i < 64; ++i) weights.push_back(engine.allocate(kUnit, "weight"));
  }

  void read(Value* value) {
    engine.execute({.task = std::make_unique<IdleTask>(), .inputs = {&value, 1}, .cost_ns = kOpNs});
  }
  void write(Value* value) {
    engine.execute({.task = std::make_unique<IdleTask>(), .state = {&value, 1}, .cost_ns = kOpNs});
  }

  // Returns how long the device waited in the last of some training steps.
  double stall_of_updates(double work_ns_per_unit) {
    link.work_ns_per_unit = work_ns_per_unit;
    return steady([&] {
             read(weights[0]);
             for (Value* weight : weights)
               engine.execute({.task = std::make_unique<IdleTask>(),
                               .state = {&weight, 1},
                               .cost_ns = 1,
                               .may_run_on_host = true});
           })
        .stall_ns;
  }

  // What a round costs, once it is known.
  template <class Round>
  Counters steady(Round round) {
    for (int i = 0; i < 3; ++i) round();
    engine.residency().restart_counters();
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
      engine.residency().anchor(anchors.back());
    }
    for (Value* weight : weights) write(weight);
    return anchors;
  }

  TimedLink link;
  Memory memory;
  Engine engine{memory, 24 * kUnit};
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
  const double link_ns = link.copy_ns(Direction::kToDevice, round.reloaded_bytes);
  EXPECT_GE(round.stall_ns + 128 * kOpNs, link_ns);
  EXPECT_LE(round.stall_ns + 128 * kOpNs, 1.15 * link_ns);
}

TEST_F(HostTierTest, TheHostTakesAShareOfAnUpdateThatSuitsItsSpeed) {
  const double alone_ns = stall_of_updates(1e9);
  EXPECT_EQ(engine.counters().updated_on_host_bytes, 0U);
  EXPECT_LT(stall_of_updates(link.ns_per_unit), 0.65 * alone_ns);
  EXPECT_LT(stall_of_updates(link.ns_per_unit / 4), 0.45 * alone_ns);

  const double slow_ns = 10 * link.ns_per_unit;
  const double stall_ns = stall_of_updates(slow_ns);
  EXPECT_LT(stall_ns, alone_ns);
  EXPECT_LE(link.work_ns(engine.counters().updated_on_host_bytes), stall_ns);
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
  engine.residency().lend(lent, [&] {
    ++joins;
    EXPECT_EQ(lent->block->offset, offset);
  });
  for (Value* weight : std::span(weights).subspan(1)) write(weight);
  engine.evict_all();
  EXPECT_EQ(joins, 0);
  engine.allocate(24 * kUnit, "the whole arena");
  EXPECT_EQ(joins, 1);
  engine.residency().end_loan(lent);
  EXPECT_EQ(joins, 1);
}

TEST_F(HostTierTest, LoansKeepToAShareOfAShortArena) {
  std::vector<size_t> joined;
  for (size_t i = 0; i < 5; ++i) {
    engine.locate_for_writing(weights[i]);
    engine.residency().lend(weights[i], [&joined, i] { joined.push_back(i); });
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
  engine.residency().restart_counters();
  read(values.back());
  EXPECT_GT(engine.counters().recomputations, kWidth);
  EXPECT_LE(engine.counters().recomputations, kWidth * kDepth);
}

TEST(HostBeforeItIsInUse, TakesOnlyWhatIsFarDearerToRebuild) {
  for (const double op_ns : {2000.0, 20'000.0}) {
    TimedLink link;
    Memory memory;
    Engine engine(memory, 4 * kUnit);
    engine.set_host_capacity(link, 16 * kUnit);
    std::vector<Value*> values;
    for (int i = 0; i < 6; ++i)
      values.push_back(
          engine.execute({.task = std::make_unique<IdleTask>(), .output_bytes = {&kUnit, 1}, .cost_ns = op_ns})[0]);
    engine.materialize({values.data(), 1});
    EXPECT_FALSE(engine.residency().uses_host());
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
      ASSERT_EQ(engine.residency().claim(*weight).pins, 0U);
      resident += weight->resident ? kUnit : 0;
    }
    ASSERT_EQ(engine.arena().used_bytes(), resident);
    ASSERT_EQ(engine.residency().host().sole_bytes(), 64 * kUnit - resident);
  }
}

}  // namespace
}  // namespace remat::testing
