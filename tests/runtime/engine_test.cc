// The engine on fake recipes: no tensors and no bytes.
#include <remat/allocator/modelled_link.h>
#include <remat/runtime/account/labels.h>
#include <remat/runtime/engine/engine.h>
#include <remat/runtime/planning/autopilot.h>

#include <map>

#include "support/device_test.h"

namespace remat::internal {
namespace {

using remat::testing::error_of;
using remat::testing::has_parts;

constexpr size_t kSlot = size_t{1} << 20U;

// Values have one-letter names. The logs list what was recomputed and what was evicted, in order.
class FakeProgram : private Observer {
 public:
  explicit FakeProgram(size_t units) : engine(memory_, units * kSlot) {}

  void constant(char name, size_t units = 1) { values_[name] = engine.allocate(units * kSlot, "constants"); }

  void op(char name, const std::string& inputs, double cost = 1000, size_t units = 1, Call call = {}) {
    const std::vector<Value*> read = named(inputs);
    const size_t bytes = units * kSlot;
    call.task = std::make_unique<Logger>(*this, name);
    call.name = "fake";
    call.inputs = read;
    call.output_bytes = {&bytes, 1};
    call.cost_ns = cost;
    values_[name] = engine.execute(std::move(call))[0];
  }

  void release(const std::string& names) {
    for (Value* value : named(names)) engine.release(value);
  }
  void evict(const std::string& names) {
    for (Value* value : named(names)) engine.evict(value);
    evicted.clear();
  }
  void read(const std::string& names) { engine.materialize(named(names)); }
  void write(const std::string& names) { engine.make_writable(named(names)); }
  void end_lineage(char name) { engine.end_lineage(values_.at(name)); }
  const Value& operator[](char name) const { return *values_.at(name); }
  size_t used_units() const { return engine.arena().used_bytes() / kSlot; }

  std::string recomputed;
  std::string evicted;

 private:
  struct Logger : Task {
    Logger(FakeProgram& owner, char letter) : program(owner), name(letter) {}
    void run(const Placement& placement) override {
      if (!placement.first_run) program.recomputed += name;
    }
    FakeProgram& program;
    char name;
  };

  void on_evict(const Value& value) override {
    if (value.has_lineage) evicted += static_cast<Logger&>(*value.producer->task).name;
  }

  std::vector<Value*> named(const std::string& names) const {
    std::vector<Value*> values;
    for (const char name : names) values.push_back(values_.at(name));
    return values;
  }

  ModelledMemory memory_{{.latency_ns = 10'000, .ns_per_byte = 0.1}};
  std::map<char, Value*> values_;

 public:
  Engine engine;
  Labels labels{engine};
  Subscription subscription{engine.observers(), *this};
};

TEST(Engine, EvictsTheStalestOfEquals) {
  FakeProgram p(3);
  for (const char name : std::string("abc")) p.op(name, "");
  p.op('d', "a");
  p.op('e', "");
  p.op('f', "");
  EXPECT_EQ(p.evicted, "bca");
}

TEST(Engine, APlanDoesNotRecomputeWhatHasLostItsLineageAndLeft) {
  FakeProgram p(2);
  p.engine.set_host_budget(4 * kSlot);
  Autopilot autopilot(p.engine);
  Plan::Run make_a{};
  make_a.output_count = 1;
  Plan::Run make_b = make_a;
  make_b.first_output = 1;
  autopilot.impose(std::make_shared<Plan>(Plan{.stages = {{make_a}, {make_a, make_b}}}));
  p.op('a', "");
  p.end_lineage('a');
  p.engine.evict_all();
  ASSERT_FALSE(p['a'].resident);
  p.op('b', "a");
  EXPECT_EQ(p.engine.counters().planned_stages, 2U);
  EXPECT_EQ(p.recomputed, "");
}

TEST(Engine, EvictsTheCheapestOfEquals) {
  FakeProgram p(4);
  p.op('a', "", 300);
  p.op('b', "", 100);
  p.op('c', "", 200);
  p.op('t', "abc", 1e9);
  p.op('x', "", 1, 3);
  EXPECT_EQ(p.evicted, "bca");
}

TEST(Engine, EvictsTheLargestOfEquals) {
  FakeProgram p(7);
  p.op('a', "", 100, 1);
  p.op('b', "", 100, 3);
  p.op('c', "", 100, 2);
  p.op('t', "abc", 1e9);
  p.op('x', "", 1, 6);
  EXPECT_EQ(p.evicted, "bca");
}

TEST(Engine, CostCountsEvictedProducersAndConsumers) {
  FakeProgram p(6);
  p.op('P', "", 5000);
  p.op('a', "P", 10);  // cheap, but made from P
  p.op('b', "", 20);   // cheap, but C is made from it
  p.op('C', "b", 3000);
  p.op('c', "", 1000);
  p.op('t', "abc", 1e9);
  p.evict("PC");
  p.op('x', "", 1, 5);
  EXPECT_EQ(p.evicted, "cba");
}

TEST(Engine, AReleasedValueLosesItsBytesAndKeepsItsLineage) {
  FakeProgram p(8);
  p.op('a', "");
  p.op('b', "a");
  p.release("a");
  EXPECT_EQ(p.used_units(), 1U);
  p.evict("b");
  p.read("b");
  EXPECT_EQ(p.recomputed, "ab");
  EXPECT_EQ(p.used_units(), 1U);
  p.release("b");
  EXPECT_EQ(p.engine.lineage().value_count() + p.engine.lineage().recipe_count(), 0U);
}

TEST(Engine, RebuildsAResidualChainInConstantMemory) {
  FakeProgram p(3);
  p.op('a', "");
  std::string expected = "a";
  for (char stream = 'a'; stream < 'y'; stream += 2) {
    const std::string inputs{stream, static_cast<char>(stream + 1)};
    p.op(inputs[1], {stream});
    p.op(static_cast<char>(stream + 2), inputs);
    p.release(inputs);
    expected += {inputs[1], static_cast<char>(stream + 2)};
  }
  p.evict("y");
  p.read("y");
  EXPECT_EQ(p.recomputed, expected);
}

TEST(Engine, AWaitingInputIsEvictedWhenNothingElseCanBe) {
  FakeProgram p(4);
  p.op('a', "", 1000, 3);
  p.op('b', "a");
  p.release("a");
  p.op('w', "");
  p.evict("b");
  p.op('c', "wb");
  EXPECT_EQ(p.evicted, "w");
  EXPECT_EQ(p.recomputed, "abw");
}

TEST(Engine, RebuildsInTheOriginalOrderAndRunsEachAncestorOnce) {
  // Two strands that feed each other, as an LSTM's do. One is far cheaper, and is the score's choice.
  FakeProgram p(4);
  p.op('A', "", 1);
  p.op('a', "", 1e6);
  std::string expected = "Aa";
  for (char h = 'B', c = 'b'; h <= 'Z'; ++h, ++c) {
    const std::string inputs{static_cast<char>(h - 1), static_cast<char>(c - 1)};
    p.op(h, inputs, 1);
    p.op(c, inputs, 1e6);
    expected += {h, c};
  }
  p.engine.evict_all();
  p.recomputed.clear();
  p.read("Zz");
  EXPECT_EQ(p.recomputed, expected);
}

TEST(Engine, OfWaitingInputsTheOneWantedLatestIsEvicted) {
  FakeProgram p(4);
  p.op('a', "", 1000, 2);
  p.op('b', "a");
  p.release("a");
  p.op('s', "", 1);  // cheap, but wanted soon
  p.op('c', "bs");
  p.op('l', "", 1e9);
  p.evict("bc");
  p.read("cl");
  EXPECT_EQ(p.evicted.substr(0, 1), "l");
  EXPECT_EQ(p.recomputed, "abcl");
}

// Forward makes a to h. Backward reads them in reverse and releases them, which leaves only the gradient, A.
void run_forward_and_backward(FakeProgram& p) {
  p.op('a', "");
  for (char name = 'b'; name <= 'h'; ++name) p.op(name, {static_cast<char>(name - 1)});
  p.op('I', "");
  for (char saved = 'h', gradient = 'H'; saved >= 'a'; --saved, --gradient) {
    const std::string inputs{saved, static_cast<char>(gradient + 1)};
    p.op(gradient, inputs);
    p.release(inputs);
  }
  p.evicted.clear();
}

TEST(Engine, AValueWhoseRebuildWouldNotFitIsNeverEvicted) {
  FakeProgram p(4);
  run_forward_and_backward(p);
  EXPECT_ERROR(p.op('x', "", 1, 4), "1.00 MiB (1048576 bytes) cannot be evicted", "recomputation would not fit");
  EXPECT_THROW(p.engine.set_capacity(kSlot / 2), OutOfMemory);
  EXPECT_EQ(p.engine.arena().capacity(), 4 * kSlot);
  EXPECT_TRUE(p['A'].resident);
}

TEST(Engine, AValueWithLostAncestryIsEvictedLastIfItsRebuildFits) {
  FakeProgram p(12);
  run_forward_and_backward(p);
  p.op('x', "", 1e12);
  p.op('y', "", 1, 11);
  EXPECT_EQ(p.evicted, "x");
  p.op('z', "", 1, 12);
  EXPECT_EQ(p.evicted, "xyA");
  p.read("A");
}

TEST(Engine, InputsThatCannotBeResidentTogetherEndInAnError) {
  FakeProgram p(4);
  for (const std::string pair : {"Aa", "Bb"}) {
    p.op(pair[0], "", 1000, 3);
    p.op(pair[1], {pair[0]});
    p.release({pair[0]});
  }
  EXPECT_THROW(p.read("ab"), OutOfMemory);
  for (const char name : {'a', 'b'}) {
    const Claim& claim = p.engine.claim(p[name]);
    EXPECT_EQ(claim.pins + claim.urgency, 0U) << name;
  }
  p.read("a");
  p.read("b");
}

TEST(Engine, RunawayRecomputationMeetsTheLimit) {
  FakeProgram p(2);
  p.op('a', "");
  for (char name = 'b'; name <= 'z'; ++name) p.op(name, {static_cast<char>(name - 1)});
  p.engine.evict_all();
  p.engine.set_recompute_limit(25);
  EXPECT_ERROR(p.read("z"), "more than 25 recomputations", "set_recompute_limit");
  p.engine.set_recompute_limit(0);
  p.read("z");
  EXPECT_TRUE(p['z'].resident);
}

TEST(Engine, ManySmallVictimsDoNotTripItsThrashGuard) {
  struct Nothing : Task {
    void run(const Placement& /*placement*/) override {}
  };
  Memory memory;
  constexpr size_t kValues = 20'000;
  Engine engine(memory, kValues * kAlignment);
  engine.set_recompute_limit(1);
  std::vector<Value*> chain;
  for (size_t i = 0; i < kValues; ++i) {
    const std::span<Value* const> previous = std::span(chain).last(i % 256 == 0 ? 0 : 1);
    chain.push_back(engine.execute(
        {.task = std::make_unique<Nothing>(), .inputs = previous, .output_bytes = {&kAlignment, 1}, .cost_ns = 1})[0]);
  }
  engine.set_capacity(kAlignment);
  EXPECT_EQ(engine.counters().evictions, kValues - 1);
}

TEST(Engine, OpsThatEachStayUnderTheLimitCannotCrawlForEver) {
  FakeProgram p(2);
  const std::string names = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
  p.op('a', "");
  for (size_t i = 1; i < names.size(); ++i) p.op(names[i], {names[i - 1]});
  p.engine.set_recompute_limit(names.size());
  const auto reread = [&](int times) {
    for (int i = 0; i < times; ++i) {
      p.engine.evict_all();
      p.read("Z");
    }
  };
  reread(10);
  EXPECT_ERROR(reread(100), "recent ops needed more than 416 recomputations");
}

TEST(Engine, AnOpThatCannotBeReplayedIsNeverEvicted) {
  FakeProgram p(2);
  p.op('a', "", 1, 1, {.replayable = false});
  p.op('b', "", 1e9);
  p.op('c', "");
  EXPECT_EQ(p.evicted, "b");
  EXPECT_ERROR(p.op('d', "", 1, 2), "2.00 MiB", "1.00 MiB (1048576 bytes) cannot be evicted", "fake");
}

TEST(Engine, WorkspaceCountsAndIsGivenBack) {
  FakeProgram p(4);
  p.op('a', "");
  p.op('b', "", 1000, 1, {.workspace_bytes = 3 * kSlot});
  EXPECT_EQ(p.evicted, "a");
  EXPECT_EQ(p.engine.counters().peak_bytes, 4 * kSlot);
  EXPECT_EQ(p.used_units(), 1U);
}

TEST(Engine, AWriteCutsOffSmallDependentsAndPreservesForLargeOnes) {
  FakeProgram p(32);
  p.constant('w', 2);
  p.op('h', "w", 1e6, 8);  // long enough to pay for a copy
  p.op('l', "h");
  p.write("w");
  EXPECT_EQ(p.engine.counters().preserved_bytes, 2 * kSlot);
  EXPECT_TRUE(p['h'].has_lineage);
  p.release("hl");
  EXPECT_EQ(p.used_units(), 2U);

  p.op('h', "w", 1000, 8);
  p.op('l', "h");
  p.release("h");
  p.write("w");
  EXPECT_FALSE(p['l'].has_lineage);
  EXPECT_EQ(p.engine.counters().preserved_bytes, 2 * kSlot);
  EXPECT_EQ(p.engine.lineage().recipe_count(), 0U);
  EXPECT_EQ(p.recomputed, "");
}

TEST(Engine, ReleasedConstantsDoNotPileUpBehindARunningSum) {
  FakeProgram p(6);
  p.op('s', "");
  for (int batch = 0; batch < 200; ++batch) {
    const std::string names = batch % 2 == 0 ? "st" : "ts";
    p.constant('x');
    p.op(names[1], {names[0], 'x'});
    p.release({names[0], 'x'});
  }
  EXPECT_LE(p.engine.lineage().recipe_count(), 5U);
}

TEST(Engine, AnObserverHearsAnOpInTheDocumentedOrder) {
  struct Listener : Observer {
    void on_create(const Value& /*value*/, const char* /*name*/, size_t /*asked_bytes*/) override { log += "create "; }
    void on_evict(const Value& /*value*/) override { log += "evict "; }
    void on_drop(const Value& /*value*/) override { log += "drop "; }
    void on_place(const Value& /*value*/) override { log += "place "; }
    void on_run(const Recipe& /*recipe*/, bool first_run) override { log += first_run ? "run " : "recompute "; }
    void on_call(const Call& /*call*/, std::span<Value* const> /*outputs*/) override { log += "call "; }
    std::string log;
  } listener;
  FakeProgram p(2);
  for (const char name : std::string("abc")) p.op(name, "");
  {
    const Subscription subscription(p.engine.observers(), listener);
    p.op('d', "a");
  }
  p.op('e', "");
  EXPECT_EQ(listener.log, "create evict drop place recompute evict drop place run call ");
}

TEST(Engine, AdviceIsFollowedWhereItCanBe) {
  struct AlwaysThere : Advisor {
    PlacementHints before_call(const Call& /*call*/) override { return offsets; }
    std::array<size_t, 2> offsets{2 * kSlot, PlacementHint::kAnywhere};
  } advisor;
  FakeProgram p(4);
  p.engine.set_advisor(&advisor);
  p.op('a', "");
  p.op('b', "a");
  EXPECT_EQ(p['a'].block->offset, 2 * kSlot);
  EXPECT_NE(p['b'].block->offset, 2 * kSlot);
}

TEST(Engine, ASideTableForgetsAValueWhoseSlotIsTakenAgain) {
  FakeProgram p(4);
  p.op('a', "");
  PerValue<int> table(p.engine.values());
  p.op('b', "");
  table[p['a']] = 1;
  table[p['b']] = 2;
  const uint32_t slot = p['a'].slot;
  p.release("a");
  p.op('c', "");
  ASSERT_EQ(p['c'].slot, slot);
  EXPECT_EQ(table[p['c']], 0);
  EXPECT_EQ(table[p['b']], 2);
}

TEST(Engine, ChoosesWellAmongManyValues) {
  Memory memory;
  Engine engine(memory, 2000 * kAlignment + 4 * kSlot);
  struct Nothing : Task {
    void run(const Placement& /*placement*/) override {}
  };
  const auto make = [&](size_t bytes) {
    return engine.execute({.task = std::make_unique<Nothing>(), .output_bytes = {&bytes, 1}, .cost_ns = 1000})[0];
  };
  const Value* large = make(4 * kSlot);
  for (int i = 0; i <= 2000; ++i) make(kAlignment);
  EXPECT_FALSE(large->resident);
  EXPECT_EQ(engine.counters().evictions, 1U);
}

}  // namespace
}  // namespace remat::internal
