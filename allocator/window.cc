#include <remat/allocator/window.h>

#include <remat/allocator/score.h>

#include <absl/container/inlined_vector.h>

#include <algorithm>
#include <cassert>
#include <utility>

namespace remat::internal {
namespace {

constexpr size_t kSeedHoles = 4;
constexpr size_t kDestinationHoles = 8;

enum class Action { kEvict, kRelocate, kSlide };
enum class Growth { kCheaperSide, kDown, kUp };

struct Strategy {
  Growth growth;
  bool evict_before_sliding;  // a slide is cheaper than an eviction, but gains no bytes
  bool may_relocate;
};

struct Step {
  Block* block = nullptr;
  Action action = Action::kSlide;
  double price = kInfinity;
};

struct Window {
  size_t begin = 0;
  size_t end = 0;
  double price = kInfinity;
  absl::InlinedVector<Step, 8> steps{};
};

// Many windows are tried over the same few blocks, and a price can take a long walk.
class Prices {
 public:
  explicit Prices(Tenants& tenants) : tenants_(tenants) {}

  double of_evicting(const Block& block, double ceiling) {
    auto* quote =
        std::find_if(quotes_.begin(), quotes_.end(), [&](const Quote& known) { return known.block == &block; });
    if (quote == quotes_.end()) {
      if (quotes_.size() == kMostQuotes) return tenants_.eviction_price(block, ceiling);
      quote = &quotes_.emplace_back(Quote{&block});
    }
    if (!quote->is_exact && quote->price < ceiling) {
      quote->price = tenants_.eviction_price(block, ceiling);
      quote->is_exact = quote->price < ceiling;
    }
    return quote->price;
  }

 private:
  static constexpr size_t kMostQuotes = 128;

  struct Quote {
    const Block* block;
    double price = 0;  // at least
    bool is_exact = false;
  };

  Tenants& tenants_;
  absl::InlinedVector<Quote, kMostQuotes> quotes_;
};

// Grows one window outwards from a hole until it holds enough bytes.
class WindowBuilder {
 public:
  WindowBuilder(Block* seed, const std::vector<Block*>& holes, Prices& prices, Strategy strategy)
      : prices_(prices), strategy_(strategy), low_(seed), high_(seed), gained_(seed->bytes) {
    for (Block* hole : holes) {
      if (hole != seed && strategy.may_relocate) destinations_.push_back({hole, hole->bytes});
    }
  }

  // The result's price is infinite unless it is under `ceiling`.
  Window build(size_t bytes, double ceiling) {
    Window window{.price = 0};
    while (gained_ < bytes) {
      const Step step = next_step(ceiling - window.price);
      window.price += step.price;
      if (window.price >= ceiling) return {};
      window.steps.push_back(step);
      take(step);
    }
    window.begin = low_->offset;
    window.end = high_->end();
    return window;
  }

 private:
  struct Destination {
    Block* hole;
    size_t room;
  };

  Step next_step(double ceiling) {
    const auto if_movable = [](Block* block) { return block != nullptr && block->anchors == 0 ? block : nullptr; };
    Block* below = if_movable(low_->below);
    Block* above = if_movable(high_->above);
    if (below == nullptr && above == nullptr) return {};
    if (above == nullptr || (below != nullptr && strategy_.growth == Growth::kDown)) return price(below, ceiling);
    if (below == nullptr || strategy_.growth == Growth::kUp) return price(above, ceiling);
    const Step down = price(below, ceiling);
    const Step up = price(above, ceiling);
    return down.price * gain(up, above->above) <= up.price * gain(down, below->below) ? down : up;
  }

  static double gain(const Step& step, const Block* beyond) {
    const size_t from_block = step.action == Action::kSlide ? 0 : step.block->bytes;
    return static_cast<double>(1 + from_block + (beyond != nullptr && beyond->is_hole() ? beyond->bytes : 0));
  }

  Step price(Block* block, double ceiling) {
    const double move = move_cost_ns(block->bytes);
    const bool relocatable = destination_for(block->bytes) != nullptr;
    const double worth = !relocatable && strategy_.evict_before_sliding ? ceiling : move;
    const double evict = prices_.of_evicting(*block, worth);
    if (evict < worth) return {block, Action::kEvict, evict};
    return {block, relocatable ? Action::kRelocate : Action::kSlide, move};
  }

  Destination* destination_for(size_t bytes) {
    Destination* best = nullptr;
    for (Destination& destination : destinations_) {
      if (destination.room >= bytes && (best == nullptr || destination.room < best->room)) best = &destination;
    }
    return best;
  }

  void take(const Step& step) {
    if (step.action == Action::kRelocate) destination_for(step.block->bytes)->room -= step.block->bytes;
    if (step.action != Action::kSlide) gained_ += step.block->bytes;
    const bool down = step.block == low_->below;
    Block*& edge = down ? low_ : high_;
    edge = step.block;
    Block* beyond = down ? edge->below : edge->above;
    if (beyond == nullptr || !beyond->is_hole()) return;
    edge = beyond;
    size_t room = beyond->bytes;
    for (Destination& destination : destinations_) {
      if (destination.hole == beyond) room = std::exchange(destination.room, 0);
    }
    gained_ += room;
  }

  Prices& prices_;
  Strategy strategy_;
  Block* low_;
  Block* high_;
  size_t gained_;
  absl::InlinedVector<Destination, kDestinationHoles> destinations_;
};

Window cheapest_window(const Arena& arena, size_t bytes, Tenants& tenants, bool may_relocate) {
  const std::vector<Block*> holes = arena.largest_holes(kDestinationHoles);
  Prices prices(tenants);
  Window best;
  for (const bool evict_before_sliding : {true, false}) {
    for (size_t seed = 0; seed < holes.size() && seed < kSeedHoles; ++seed) {
      for (const Growth growth : {Growth::kCheaperSide, Growth::kDown, Growth::kUp}) {
        const Strategy strategy{growth, evict_before_sliding, may_relocate};
        Window window = WindowBuilder(holes[seed], holes, prices, strategy).build(bytes, best.price);
        if (window.price < best.price) best = std::move(window);
      }
    }
  }
  return best;
}

std::vector<Block*> movable_blocks(const Arena& arena) {
  std::vector<Block*> used;
  for (Block* block = arena.lowest(); block != nullptr; block = block->above) {
    if (!block->is_hole() && block->anchors == 0) used.push_back(block);
  }
  return used;
}

void slide_down(Block* block, Tenants& tenants) {
  if (block->below != nullptr && block->below->is_hole()) tenants.move(block, nullptr, block->below->offset);
}

void clear(Arena& arena, const Window& window, Tenants& tenants) {
  absl::InlinedVector<Block*, 8> staying;
  for (const Step& step : window.steps) {
    Block* hole = step.action == Action::kRelocate
                      ? arena.best_hole_outside(step.block->bytes, window.begin, window.end)
                      : nullptr;
    if (step.action == Action::kEvict) {
      tenants.evict(step.block);
    } else if (hole != nullptr) {
      tenants.move(step.block, hole, hole->offset);
    } else {
      staying.push_back(step.block);
    }
  }
  std::sort(staying.begin(), staying.end(), [](const Block* a, const Block* b) { return a->offset < b->offset; });
  for (Block* block : staying) slide_down(block, tenants);
}

}  // namespace

void open_hole(Arena& arena, size_t bytes, Tenants& tenants) {
  assert(arena.free_bytes() >= bytes);
  // A planned relocation can find its hole gone. The second round only evicts and slides, which cannot fall short.
  for (const bool may_relocate : {true, false}) {
    if (arena.best_hole_outside(bytes, 0, 0) != nullptr) return;
    clear(arena, cheapest_window(arena, bytes, tenants, may_relocate), tenants);
  }
}

void compact(Arena& arena, Tenants& tenants) { compact_within(arena, 0, SIZE_MAX, tenants); }

void compact_within(Arena& arena, size_t begin, size_t end, Tenants& tenants) {
  for (Block* block : movable_blocks(arena)) {
    if (block->offset >= begin && block->offset < end) slide_down(block, tenants);
  }
}

void compact_upwards(Arena& arena, Tenants& tenants) {
  std::vector<Block*> used = movable_blocks(arena);
  for (auto next = used.rbegin(); next != used.rend(); ++next) {
    const Block* above = (*next)->above;
    if (above != nullptr && above->is_hole()) tenants.move(*next, nullptr, above->end() - (*next)->bytes);
  }
  arena.mark_all_lasting();
}

}  // namespace remat::internal
