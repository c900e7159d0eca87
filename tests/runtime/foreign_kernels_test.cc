// What the engine does for kernels that are not ours: blocks that cannot move, tasks that allocate as they run, and
// inputs that lie outside the arena.
#include <remat/runtime/account/labels.h>
#include <remat/runtime/engine/engine.h>

#include <cstring>
#include <random>

#include "support/device_test.h"

namespace remat::internal {
namespace {

constexpr size_t kPage = 4096;

// Each value is filled with one byte, which follows from its input's.
class AllocatingProgram : private Memory {
 public:
  explicit AllocatingProgram(size_t pages) : bytes_(pages * kPage, 0), engine(*this, pages * kPage) {}

  Value* constant(size_t pages, char fill) {
    Value* value = engine.allocate(pages * kPage, "constants");
    std::memset(&bytes_[value->block->offset], fill, value->bytes);
    return value;
  }

  // The engine is told of neither the result nor the temporary beforehand.
  Value* successor(Value* input, size_t pages, size_t temporary_pages = 1) {
    return engine.execute({.task = std::make_unique<Successor>(*this, pages, temporary_pages, input->is_external()),
                           .name = "successor",
                           .inputs = {&input, 1},
                           .cost_ns = 1000,
                           .allocates = true})[0];
  }

  bool holds(Value* value, char fill) {
    engine.materialize({&value, 1});
    return std::string_view(&bytes_[value->block->offset], value->bytes).find_first_not_of(fill) == std::string::npos;
  }

  char outside = 0;

 private:
  struct Successor : Task {
    Successor(AllocatingProgram& owner, size_t result, size_t temporary, bool from_outside)
        : program(owner), pages(result), temporary_pages(temporary), reads_outside(from_outside) {}

    void run(const Placement& placement) override {
      Engine& engine = program.engine;
      Value* temporary = engine.allocate_inside(temporary_pages * kPage, "temporary", PlacementHint::kAnywhere);
      engine.anchor(temporary);
      std::memset(&program.bytes_[temporary->block->offset], '?', temporary->bytes);
      try {
        if (placement.first_run) made = engine.allocate_inside(pages * kPage, "result", PlacementHint::kAnywhere);
      } catch (const OutOfMemory&) {
        engine.release_inside(temporary);
        throw;
      }
      const char input = reads_outside ? program.outside : program.bytes_[placement.inputs[0]];
      const size_t offset = placement.first_run ? made->block->offset : placement.outputs[0];
      std::memset(&program.bytes_[offset], input + 1, pages * kPage);
      engine.release_inside(temporary);
    }
    void conclude(Call& /*call*/, Values& outputs) override { outputs = {made}; }

    AllocatingProgram& program;
    size_t pages;
    size_t temporary_pages;
    bool reads_outside;
    Value* made = nullptr;
  };

  void copy(size_t to, size_t from, size_t bytes) override { std::memmove(&bytes_[to], &bytes_[from], bytes); }
  void discard(size_t offset, size_t bytes) override { std::memset(&bytes_[offset], '!', bytes); }

  std::string bytes_;

 public:
  Engine engine;
  Labels labels{engine};
};

TEST(ForeignKernels, AResultThatWasNotForeseenIsEvictedAndRecomputed) {
  AllocatingProgram p(8);
  Value* root = p.constant(1, 'a');
  Value* first = p.successor(root, 4);
  Value* second = p.successor(root, 4);
  EXPECT_FALSE(first->resident);
  EXPECT_TRUE(p.holds(first, 'b'));
  EXPECT_FALSE(second->resident);
  EXPECT_EQ(p.engine.counters().recomputations, 1U);
}

TEST(ForeignKernels, AKernelThatRunsOutOfMemoryLeavesNothingBehind) {
  AllocatingProgram p(8);
  Value* root = p.constant(2, 'a');
  EXPECT_THROW(p.successor(root, 4, 3), OutOfMemory);
  EXPECT_EQ(p.engine.arena().used_bytes(), 2 * kPage);
  EXPECT_FALSE(p.engine.arena().has_anchors());
  EXPECT_TRUE(p.holds(p.successor(root, 4, 2), 'b'));
}

TEST(ForeignKernels, AnAnchorThatSplitsTheFreeBytesIsNamedInTheError) {
  AllocatingProgram p(9);
  Value* middle = p.engine.allocate_inside(kPage, "pointer", 4 * kPage);
  p.engine.anchor(middle);
  EXPECT_TRUE(testing::has_parts(testing::error_of([&] { p.constant(5, 'a'); }), {"blocks that cannot move"}));
  p.engine.unanchor(middle);
  EXPECT_TRUE(p.holds(p.constant(8, 'a'), 'a'));
}

TEST(ForeignKernels, AnAnchoredValueKeepsItsLineageAndIsNotEvicted) {
  AllocatingProgram p(8);
  Value* lent = p.successor(p.constant(1, 'a'), 2);
  p.engine.anchor(lent);
  p.engine.evict_all();
  EXPECT_TRUE(lent->resident);
  p.engine.unanchor(lent);
  p.engine.evict_all();
  EXPECT_FALSE(lent->resident);
}

TEST(ForeignKernels, ASpareHoleIsOpenedByFreeingRetainedInputsAndNeverByEvicting) {
  AllocatingProgram p(8);
  Value* upload = p.constant(2, 'a');
  Value* result = p.successor(upload, 3);
  p.engine.release(upload);
  p.engine.open_spare_hole(100 * kPage);
  EXPECT_NE(p.engine.arena().best_hole_outside(5 * kPage, 0, 0), nullptr);
  EXPECT_EQ(p.engine.counters().evictions, 0U);
  EXPECT_EQ(p.engine.counters().peak_bytes, 6 * kPage);
  EXPECT_TRUE(p.holds(result, 'b'));
}

TEST(ForeignKernels, AWriteToAnExternalValueFirstRecomputesWhatWasMadeFromIt) {
  AllocatingProgram p(8);
  p.outside = 'a';
  Value* weights = p.engine.add_external("weights");
  Value* result = p.successor(weights, 2);
  p.engine.evict(result);
  p.engine.make_writable({&weights, 1});
  p.outside = 'x';
  EXPECT_FALSE(result->is_evictable());
  EXPECT_TRUE(p.holds(result, 'b'));
}

TEST(ForeignKernels, AnchoredBlocksStayPutWhileAllElseMovesAndIsEvicted) {
  struct Held {
    Value* value;
    char fill;
  };
  uint64_t moves = 0;
  uint64_t recomputations = 0;
  for (unsigned seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    AllocatingProgram p(64);
    std::vector<Held> held{{p.constant(1, 'a'), 'a'}};
    std::vector<std::pair<Value*, size_t>> anchored;
    for (int turn = 0; turn < 60; ++turn) {
      const Held chosen = held[random() % held.size()];
      ASSERT_TRUE(p.holds(chosen.value, chosen.fill));
      if (turn % 25 == 20) {
        p.engine.make_writable({&chosen.value, 1});
        p.engine.anchor(chosen.value);
        anchored.emplace_back(chosen.value, chosen.value->block->offset);
      } else {
        held.push_back(
            {p.successor(chosen.value, 1 + random() % 4, 1 + random() % 3), static_cast<char>(chosen.fill + 1)});
      }
      for (const auto& [value, offset] : anchored) ASSERT_EQ(value->block->offset, offset);
    }
    moves += p.engine.counters().moves;
    recomputations += p.engine.counters().recomputations;
  }
  EXPECT_GT(moves, 0U);
  EXPECT_GT(recomputations, 100U);
}

}  // namespace
}  // namespace remat::internal
