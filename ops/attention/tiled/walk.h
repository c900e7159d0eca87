// Which tiles a block of threads visits, and where it keeps them.
#pragma once

#include <remat/ops/attention/tiled/masking.h>

namespace remat::internal::tiled {

// The choices that tune a kernel to a kind of GPU.
struct Tuning {
  int crews;   // in a block. They share what streams past, which spares the L2 cache
  int stages;  // places in shared memory that it streams through
  int blocks_per_multiprocessor;
};

template <Pass kWhich, int kWidth, Tuning kTuning>
struct BlockShape {
  static constexpr Pass kPass = kWhich;
  static constexpr bool kByKeys = kPass == Pass::kKeyGrad;
  static constexpr int kCrews = kTuning.crews;
  static constexpr int kStages = kTuning.stages;
  static constexpr int kBlocksPerMultiprocessor = kTuning.blocks_per_multiprocessor;
  static constexpr int kPanels = kWidth / kTile;
  static constexpr int kStaying = kPass == Pass::kForward ? 1 : 2;  // tensors; two always stream

  // Shared memory holds these in order. The barriers are Hopper's.
  static constexpr uint32_t kStreamingAt = kCrews * kStaying * kPanels * Panel::kBytes;
  static constexpr uint32_t kStatisticsAt = kStreamingAt + kStages * 2 * kPanels * Panel::kBytes;
  static constexpr uint32_t kBarriersAt = kStatisticsAt + (kByKeys ? kStages * sizeof(TileStatistics) : 0);
  static constexpr uint32_t kSharedBytes = kBarriersAt + (2 * kStages + 1) * sizeof(uint64_t);

  REMAT_DEVICE static uint32_t shared() {
    extern __shared__ __align__(1024) std::byte tiled_attention_memory[];
    return static_cast<uint32_t>(__cvta_generic_to_shared(tiled_attention_memory));
  }
  REMAT_DEVICE static int stage_of(int step) { return static_cast<int>(static_cast<unsigned>(step) % kStages); }
  REMAT_DEVICE static Panel staying(int crew, int tensor) {
    return Panel{shared() / 16} + (crew * kStaying + tensor) * kPanels;
  }
  REMAT_DEVICE static Panel streaming(int step, int tensor) {
    return Panel{shared() / 16 + kStreamingAt / 16} + (stage_of(step) * 2 + tensor) * kPanels;
  }
  REMAT_DEVICE static uint32_t statistics(int step) {
    return shared() + kStatisticsAt + static_cast<uint32_t>(stage_of(step) * sizeof(TileStatistics));
  }
};

// The heads that one launch serves, counted through the batch, and the blocks of threads that each head has.
// Causal blocks differ in length, so the longest start first. But only within a run of `together` heads, whose
// streams fit in the L2 cache.
struct Grid {
  int first_item, first_head;
  int heads_of_item, heads;
  int blocks_of_head;
  int together;
};

// One tile that streams past, for one of the query's heads.
struct Step {
  int number;
  int head, tile;
};

// One block's job.
template <class Shape>
struct Walk {
  static constexpr bool kByKeys = Shape::kByKeys;

  int item;
  int head, own_tile;     // that it writes. The tile is its first crew's
  int first_head, heads;  // the query's that it serves
  int key_head;
  int first_tile, tiles;  // that stream past, for each of those heads

  REMAT_DEVICE Walk(const Problem& problem, const Grid& grid) {
    const int run_blocks = grid.together * grid.blocks_of_head;
    const int run_start = static_cast<int>(blockIdx.x) / run_blocks * grid.together;
    const int in_run = static_cast<int>(blockIdx.x) % run_blocks;
    const int run_heads = min(grid.together, grid.heads - run_start);
    const int counted_head = run_start + in_run % run_heads;
    item = agreed(grid.first_item + counted_head / grid.heads_of_item);
    head = agreed(grid.first_head + counted_head % grid.heads_of_item);
    own_tile = agreed(kByKeys ? in_run / run_heads : grid.blocks_of_head - 1 - in_run / run_heads) * Shape::kCrews;
    heads = kByKeys ? agreed(problem.query.heads / problem.key_grad.heads) : 1;
    first_head = head * heads;
    key_head = agreed(first_head / (problem.query.heads / problem.key.heads));
    find_tiles(problem);
  }

  REMAT_DEVICE int steps() const { return kByKeys ? heads * tiles : tiles; }
  REMAT_DEVICE Step first_step() const { return {0, first_head, first_tile}; }
  REMAT_DEVICE Step step_at(int number) const {
    return {number, first_head + (kByKeys ? number / tiles : 0), first_tile + (kByKeys ? number % tiles : number)};
  }
  REMAT_DEVICE Step after(Step step) const {
    const bool ends_head = kByKeys && step.tile + 1 == first_tile + tiles;
    return {step.number + 1, step.head + (ends_head ? 1 : 0), ends_head ? first_tile : step.tile + 1};
  }
  REMAT_DEVICE int streaming_head(Step step) const { return kByKeys ? step.head : key_head; }
  REMAT_DEVICE int staying_head() const { return kByKeys ? key_head : head; }
  REMAT_DEVICE TilePlace place(int crew, int query_head, int streaming_tile) const {
    return {item, query_head, kByKeys ? streaming_tile : own_tile + crew, kByKeys ? own_tile + crew : streaming_tile};
  }
  REMAT_DEVICE TilePlace place(int crew, Step step) const { return place(crew, step.head, step.tile); }
  REMAT_DEVICE const TileStatistics* statistics(const Problem& problem, TilePlace tile) const {
    return problem.statistics + (int64_t{item} * problem.query.heads + tile.head) * tiles_in(problem.query.positions) +
           tile.query_tile;
  }

 private:
  // From the first to the last that any crew sees some of. Every warp works it out for itself.
  REMAT_DEVICE void find_tiles(const Problem& problem) {
    const int nearest = own_tile * kTile + (kByKeys ? -problem.most_offset : problem.least_offset);
    const int farthest = (own_tile + Shape::kCrews) * kTile + (kByKeys ? -problem.least_offset : problem.most_offset);
    int first = max(nearest, 0) / kTile;
    int end = tiles_in(max(min(farthest, kByKeys ? problem.query.positions : problem.key.positions), 0));
    if (problem.documents != nullptr || problem.mask.data != nullptr) {
      const int masks = problem.mask.strides[1] == 0 ? 1 : heads;
      int first_seen = end;
      int end_seen = 0;
      for (int tile = first + lane(); tile < end; tile += kWarpThreads) {
        for (int i = 0; i < masks * Shape::kCrews; ++i) {
          if (coverage_of(problem, place(i % Shape::kCrews, first_head + i / Shape::kCrews, tile)) == Coverage::kNone)
            continue;
          first_seen = min(first_seen, tile);
          end_seen = tile + 1;
        }
      }
      first = __reduce_min_sync(~0U, first_seen);
      end = __reduce_max_sync(~0U, end_seen);
    }
    first_tile = agreed(first);
    tiles = agreed(max(end - first, 0));
  }
};

// Calls visit(number, place, is_whole) for each step whose tile this crew sees some of, once its operands are in shared
// memory. It must call feed.order_next() once, best while products are running.
// Each lane looks up one step's coverage, 32 steps ahead, which keeps those reads out of the loop.
template <class Shape, class Feed, class Visit>
REMAT_DEVICE void for_each_tile(const Problem& problem, const Walk<Shape>& walk, Feed& feed, Visit visit) {
  const int own = crew();
  for (Step step = walk.first_step(); step.number < walk.steps();) {
    const int end = min(step.number + kWarpThreads, walk.steps());
    const Coverage ahead = coverage_of(problem, walk.place(own, walk.step_at(min(step.number + lane(), end - 1))));
    unsigned seen = __ballot_sync(~0U, ahead != Coverage::kNone);
    unsigned whole = __ballot_sync(~0U, ahead == Coverage::kAll);
#pragma unroll 1
    for (; step.number < end; step = walk.after(step), seen >>= 1U, whole >>= 1U) {
      feed.acquire(step.number);
      (seen & 1U) != 0 ? visit(step.number, walk.place(own, step), (whole & 1U) != 0) : feed.order_next();
      feed.release(step.number);
    }
  }
}

}  // namespace remat::internal::tiled
