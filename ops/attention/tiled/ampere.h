// Loads and products with Ampere's instructions, behind the interface that hopper.h explains. Every thread copies, and
// each warp multiplies on its own, at once.
#pragma once

#include <remat/ops/attention/tiled/walk.h>

namespace remat::internal::tiled {

struct Ampere {
#if __CUDA_ARCH__ >= 800
  static constexpr bool kIsTargeted = true;
#else
  static constexpr bool kIsTargeted = false;
#endif

  using Source = Heads;

  static Source source_of(const Heads& tensor, int /*batch*/) { return tensor; }

  template <class Shape>
  class Feed {
   public:
    REMAT_DEVICE Feed(const Problem& problem, const Array<Source, 4>& sources, const Walk<Shape>& walk)
        : problem_(problem), sources_(sources), walk_(walk), next_(walk.first_step()) {
      REMAT_UNROLL
      for (int tensor = 0; tensor < Shape::kStaying; ++tensor)
        copy(sources[tensor], walk.staying_head(), walk.own_tile, Shape::staying(0, tensor));
      order(next_);
      wait_for_copies();
    }

    // The products would not run in the background, so this orders the next step before them.
    REMAT_DEVICE void acquire(int /*step*/) {
      wait_for_copies();
      next_ = walk_.after(next_);
      order(next_);
    }
    REMAT_DEVICE void order_next() const {}
    REMAT_DEVICE void release(int /*step*/) const {}

   private:
    // An Ada or a consumer Ampere has no shared memory for more.
    static_assert(Shape::kCrews == 1 && Shape::kStages == 2);

    // Every warp is then also done with the step before.
    REMAT_DEVICE static void wait_for_copies() {
      asm volatile("cp.async.wait_all;" ::: "memory");
      __syncthreads();
    }
    // It writes zeros, and reads nothing, unless the chunk `exists`.
    REMAT_DEVICE static void copy_chunk(uint32_t to, const void* from, bool exists) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(exists ? 16 : 0)
                   : "memory");
    }

    REMAT_DEVICE void copy(const Source& source, int head, int tile, Panel to) const {
      constexpr int kRowChunks = Shape::kPanels * Panel::kChunks;
      const int chunk = static_cast<int>(threadIdx.x) % kRowChunks;
      const int column = chunk * Panel::kChunkWidth;
      REMAT_UNROLL
      for (int first = 0; first < kTile; first += kCrewThreads / kRowChunks) {
        const int row = first + static_cast<int>(threadIdx.x) / kRowChunks;
        const bool exists = tile * kTile + row < source.positions && column < source.width;
        copy_chunk((to + chunk / Panel::kChunks).chunk(row, chunk % Panel::kChunks),
                   exists ? source.row(walk_.item, head, tile * kTile + row) + column : source.data, exists);
      }
    }

    REMAT_DEVICE void order(Step step) const {
      if (step.number >= walk_.steps()) return;
      REMAT_UNROLL
      for (int tensor = 0; tensor < 2; ++tensor)
        copy(sources_[2 + tensor], walk_.streaming_head(step), step.tile, Shape::streaming(step.number, tensor));
      if (Shape::kByKeys && threadIdx.x < sizeof(TileStatistics) / 16) {
        const auto* statistics = reinterpret_cast<const uint4*>(walk_.statistics(problem_, walk_.place(0, step)));
        copy_chunk(Shape::statistics(step.number) + 16 * threadIdx.x, statistics + threadIdx.x, true);
      }
    }

    const Problem& problem_;
    const Array<Source, 4>& sources_;
    const Walk<Shape>& walk_;
    Step next_;
  };

  REMAT_DEVICE static void start_products() {}
  REMAT_DEVICE static void end_products() {}
  template <int kRunning>
  REMAT_DEVICE static void await(Sums& /*sums*/) {}
  template <class Registers>
  REMAT_DEVICE static void hold(Registers& /*registers*/) {}

  template <class T, bool kTransposed>
  REMAT_DEVICE static void multiply(Panel left, Panel right, bool adds, Sums& sums) {
    multiply<T, kTransposed>(load_packed(left), right, adds, sums);
  }

  // Each step takes 16 of the summed dimension, and each load brings 16 of the result's columns for it.
  template <class T, bool kTransposed>
  REMAT_DEVICE static void multiply(const Packed& left, Panel right, bool adds, Sums& sums) {
    if (!adds) sums = {};
    REMAT_UNROLL
    for (int step = 0; step < 4; ++step) {
      REMAT_UNROLL
      for (int columns = 0; columns < 4; ++columns) {
        const Array<uint32_t, 4> words = load_squares<!kTransposed>(
            kTransposed ? right.chunk(16 * columns + lane() / 16 * 8 + lane() % 8, 2 * step + lane() / 8 % 2)
                        : right.chunk(16 * step + lane() % 16, 2 * columns + lane() / 16));
        REMAT_UNROLL
        for (int half = 0; half < 2; ++half) {
          const int at = 8 * columns + 4 * half;
#define REMAT_PRODUCT(type)                                                                             \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                            \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                            \
      : "+f"(sums[at]), "+f"(sums[at + 1]), "+f"(sums[at + 2]), "+f"(sums[at + 3])                      \
      : "r"(left[4 * step]), "r"(left[4 * step + 1]), "r"(left[4 * step + 2]), "r"(left[4 * step + 3]), \
        "r"(words[2 * half]), "r"(words[2 * half + 1]))
          if constexpr (std::is_same_v<T, BFloat16>) REMAT_PRODUCT("bf16");
          if constexpr (std::is_same_v<T, Float16>) REMAT_PRODUCT("f16");
#undef REMAT_PRODUCT
        }
      }
    }
  }
};

}  // namespace remat::internal::tiled
