#include <gtest/gtest.h>
#include <remat/allocator/arena.h>
#include <remat/allocator/window.h>

#include <algorithm>
#include <limits>
#include <list>
#include <random>
#include <string>

namespace remat::internal {
namespace {

constexpr size_t kUnit = size_t{1} << 20U;
constexpr double kNever = std::numeric_limits<double>::infinity();

// An arena beside a naive model of it: one letter for each unit, and '.' where it is free.
class ModelledArena : public Tenants {
 public:
  struct Tenant {
    char letter;
    double eviction_price;
    Block* block = nullptr;
  };

  explicit ModelledArena(size_t units) : arena(units * kUnit), model(units, '.') {}

  // Each run of a letter is a block. Lower-case ones can be evicted, at `price`.
  ModelledArena(const std::string& picture, double price) : ModelledArena(picture.size()) {
    for (size_t at = 0, end = 0; at < picture.size(); at = end) {
      end = std::min(picture.find_first_not_of(picture[at], at), picture.size());
      if (picture[at] == '.') continue;
      Tenant& tenant = tenants.emplace_back(Tenant{picture[at], picture[at] >= 'a' ? price : kNever});
      tenant.block = arena.carve(arena.highest(), at * kUnit, (end - at) * kUnit, &tenant);
      paint(tenant.block, '.', tenant.letter);
    }
  }

  bool allocate(size_t units, Lifetime lifetime, char letter, double price = kNever) {
    Tenant& tenant = tenants.emplace_back(Tenant{letter, price});
    tenant.block = arena.allocate(units * kUnit, lifetime, &tenant);
    const bool served = tenant.block != nullptr;
    served ? paint(tenant.block, '.', letter) : tenants.pop_back();
    return served;
  }

  double eviction_price(const Block& block, double /*ceiling*/) override { return tenant_of(&block).eviction_price; }

  void evict(Block* block) override {
    paint(block, tenant_of(block).letter, '.');
    tenants.remove_if([&](const Tenant& tenant) { return tenant.block == block; });
    arena.release(block);
  }

  void move(Block* block, Block* hole, size_t offset) override {
    Tenant& tenant = tenant_of(block);
    const size_t bytes = block->bytes;
    paint(block, tenant.letter, '.');
    tenant.block = arena.carve(hole != nullptr ? hole : arena.release(block), offset, bytes, &tenant);
    if (hole != nullptr) arena.release(block);
    paint(tenant.block, '.', tenant.letter);
  }

  void expect_agreement() const {
    std::string picture;
    for (const Block* block = arena.lowest(); block != nullptr; block = block->above) {
      ASSERT_EQ(block->offset, picture.size() * kUnit);
      ASSERT_FALSE(block->is_hole() && block->above != nullptr && block->above->is_hole());
      picture.append(block->bytes / kUnit, block->is_hole() ? '.' : tenant_of(block).letter);
    }
    ASSERT_EQ(picture, model);
    ASSERT_EQ(arena.free_bytes(), static_cast<size_t>(std::count(model.begin(), model.end(), '.')) * kUnit);
  }

  bool model_has_hole(size_t units) const { return model.find(std::string(units, '.')) != std::string::npos; }

  Arena arena;
  std::string model;
  std::list<Tenant> tenants;

 private:
  static Tenant& tenant_of(const Block* block) { return *static_cast<Tenant*>(block->owner); }

  void paint(const Block* block, char was, char now) {
    const size_t units = block->bytes / kUnit;
    ASSERT_EQ(model.substr(block->offset / kUnit, units), std::string(units, was));
    model.replace(block->offset / kUnit, units, units, now);
  }
};

TEST(Arena, AgreesWithANaiveModel) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    ModelledArena both(96);
    for (int turn = 0; turn < 500 && !HasFailure(); ++turn) {
      const size_t units = 1 + random() % (random() % 4 == 0 ? 24 : 5);
      const auto choice = random() % 100;
      if (choice < 40 && !both.tenants.empty()) {
        both.evict(std::next(both.tenants.begin(), static_cast<ptrdiff_t>(random() % both.tenants.size()))->block);
      } else if (choice == 40) {
        compact(both.arena, both);
        both.model.resize(both.arena.used_bytes() / kUnit + random() % 64, '.');
        both.arena.resize(both.model.size() * kUnit);
      } else {
        if (choice > 70 && both.arena.free_bytes() >= units * kUnit) {
          open_hole(both.arena, units * kUnit, both);
          ASSERT_TRUE(both.model_has_hole(units));
        }
        const bool fits = both.model_has_hole(units);
        ASSERT_EQ(both.allocate(units, random() % 3 == 0 ? Lifetime::kLasting : Lifetime::kTransient,
                                static_cast<char>('a' + turn % 26), random() % 2 == 0 ? kNever : 1e3 * (turn % 30)),
                  fits);
      }
      both.expect_agreement();
    }
  }
}

TEST(Arena, KeepsLastingBlocksApartFromTransientOnes) {
  ModelledArena both(10);
  both.allocate(2, Lifetime::kTransient, 'a');
  both.allocate(1, Lifetime::kLasting, 'W');
  both.allocate(2, Lifetime::kTransient, 'b');
  both.evict(both.tenants.front().block);
  both.allocate(1, Lifetime::kLasting, 'X');
  EXPECT_EQ(both.model, "..bb....XW");
}

TEST(Arena, TakesTheSmallestHoleThatFits) {
  ModelledArena both("...A..B....", kNever);
  both.allocate(2, Lifetime::kTransient, 'c');
  EXPECT_EQ(both.model, "...AccB....");
}

std::string after_opening(const std::string& picture, size_t units, double eviction_price) {
  ModelledArena both(picture, eviction_price);
  open_hole(both.arena, units * kUnit, both);
  return both.model;
}

TEST(Window, EvictsWhenThatIsCheaperThanMoving) { EXPECT_EQ(after_opening("..a.BBBB.", 4, 1), "....BBBB."); }
TEST(Window, MovesWhenThatIsCheaperThanEvicting) { EXPECT_EQ(after_opening("..a.BBBB.", 4, 1e9), "....BBBBa"); }
TEST(Window, SlidesABlockThatFitsNowhereElse) { EXPECT_EQ(after_opening(".AAA.", 2, kNever), "AAA.."); }
TEST(Window, TakesTheCheapestWindow) { EXPECT_EQ(after_opening(".AAAAAA.BB.", 2, kNever), ".AAAAAABB.."); }

}  // namespace
}  // namespace remat::internal
