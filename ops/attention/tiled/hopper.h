// Loads and products with Hopper's instructions. Both run in the background: the copy engine (TMA) fills panels, and
// the tensor cores read them for a whole crew at once (wgmma).
#pragma once

#include <remat/device/cuda/driver.h>
#include <remat/ops/attention/tiled/walk.h>

namespace remat::internal::tiled {

// A barrier in shared memory. Each time that its arrivals and the bytes it expects are all in, a round ends.
struct Barrier {
  uint32_t address;

  REMAT_DEVICE void set_up(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  REMAT_DEVICE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }
  REMAT_DEVICE void arrive_expecting(uint32_t bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  REMAT_DEVICE void wait_for(int round) const {
    asm volatile(
        "{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1; @!ended bra again; }" ::
            "r"(address),
        "r"(round & 1)
        : "memory");
  }
};

// True for one thread of the warp.
REMAT_DEVICE bool is_elected() {
  uint32_t elected;
  asm volatile("{ .reg .pred is; elect.sync _|is, 0xFFFFFFFF; selp.u32 %0, 1, 0, is; }" : "=r"(elected));
  return elected != 0;
}

struct Hopper {
  // A file is also compiled for the build's other GPUs, where these kernels are never launched.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  static constexpr bool kIsTargeted = true;
#else
  static constexpr bool kIsTargeted = false;
#endif

  // The copy engine's description of a tensor. It reads zeros past any end.
  using Source = CUtensorMap;

  static Source source_of(const Heads& tensor, int batch) {
    static auto* const encode = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
    const auto count = [](int64_t number) { return static_cast<cuuint64_t>(number); };
    const std::array sizes{count(tensor.width), count(tensor.positions), count(tensor.heads), count(batch)};
    const std::array bytes{2 * count(tensor.position_stride), 2 * count(tensor.head_stride),
                           2 * count(tensor.item_stride)};
    const std::array<cuuint32_t, 4> box{kTile, kTile, 1, 1};
    const std::array<cuuint32_t, 4> steps{1, 1, 1, 1};
    Source source{};
    check_driver(encode(&source, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, tensor.data, sizes.data(), bytes.data(), box.data(),
                        steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                        CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
                 "cuTensorMapEncodeTiled");
    return source;
  }

  // The block's first warp orders all copies. A stage's `filled` barrier tells the crews that its bytes are in, and
  // its `emptied` barrier tells that warp that every warp is done with them.
  template <class Shape>
  class Feed {
   public:
    // The sources are the two that stay and then the two that stream. Those that stay are in when it returns.
    REMAT_DEVICE Feed(const Problem& problem, const Array<Source, 4>& sources, const Walk<Shape>& walk)
        : problem_(problem), sources_(sources), walk_(walk), orders_(warp() == 0), next_(walk.first_step()) {
      const Barrier stayers = barrier(2 * Shape::kStages);
      if (orders_ && is_elected()) {
        for (int stage = 0; stage < Shape::kStages; ++stage) {
          filled(stage).set_up(1);
          emptied(stage).set_up(Shape::kCrews * kCrewThreads / (kAllArrive ? 1 : kWarpThreads));
        }
        stayers.set_up(1);
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        stayers.arrive_expecting(Shape::kStreamingAt);
        for (int crew = 0; crew < Shape::kCrews; ++crew) {
          for (int tensor = 0; tensor < Shape::kStaying; ++tensor)
            copy(sources[tensor], walk.staying_head(), walk.own_tile + crew, Shape::staying(crew, tensor), stayers);
        }
      }
      __syncwarp();
#pragma unroll 1
      for (int step = 0; step < kAhead; ++step) order_next();
      __syncthreads();
      stayers.wait_for(0);
    }

    REMAT_DEVICE void acquire(int step) const { filled(step).wait_for(round_of(step)); }
    REMAT_DEVICE void release(int step) const {
      // Ordinary reads are not ordered with the copy engine's writes without this.
      if constexpr (kAllArrive) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
      __syncwarp();
      if (kAllArrive || is_elected()) emptied(step).arrive();
    }

    REMAT_DEVICE void order_next() {
      if (orders_ && next_.number < walk_.steps()) {
        // A fresh barrier counts the round before its first as ended.
        emptied(next_.number).wait_for(round_of(next_.number) - 1);
        if (is_elected()) order(next_);
      }
      next_ = walk_.after(next_);
    }

   private:
    // One stage is left over where there are several crews, so that they can drift apart: the tensor cores then serve
    // one while another works on its scores.
    static constexpr int kAhead = Shape::kStages - (Shape::kCrews > 1 ? 2 : 1);

    // One thread speaks for its warp's products. But each thread reads the statistics itself.
    static constexpr bool kAllArrive = Shape::kByKeys;

    REMAT_DEVICE static Barrier barrier(int index) {
      return {Shape::shared() + Shape::kBarriersAt + static_cast<uint32_t>(index * sizeof(uint64_t))};
    }
    REMAT_DEVICE static Barrier filled(int step) { return barrier(Shape::stage_of(step)); }
    REMAT_DEVICE static Barrier emptied(int step) { return barrier(Shape::kStages + Shape::stage_of(step)); }
    REMAT_DEVICE static int round_of(int step) {
      return static_cast<int>(static_cast<unsigned>(step) / Shape::kStages);
    }

    REMAT_DEVICE void copy(const Source& source, int head, int tile, Panel to, Barrier done) const {
      REMAT_UNROLL
      for (int panel = 0; panel < Shape::kPanels; ++panel) {
        asm volatile(
            "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], "
            "[%6];" ::"r"((to + panel).address()),
            "l"(&source), "r"(panel * kTile), "r"(tile * kTile), "r"(head), "r"(walk_.item), "r"(done.address)
            : "memory");
      }
    }

    REMAT_DEVICE void order(Step step) const {
      const Barrier done = filled(step.number);
      done.arrive_expecting(2 * Shape::kPanels * Panel::kBytes + (Shape::kByKeys ? sizeof(TileStatistics) : 0));
      REMAT_UNROLL
      for (int tensor = 0; tensor < 2; ++tensor) {
        copy(sources_[2 + tensor], walk_.streaming_head(step), step.tile, Shape::streaming(step.number, tensor), done);
      }
      if constexpr (Shape::kByKeys) {
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                         Shape::statistics(step.number)),
                     "l"(walk_.statistics(problem_, walk_.place(0, step))), "n"(sizeof(TileStatistics)),
                     "r"(done.address)
                     : "memory");
      }
    }

    const Problem& problem_;
    const Array<Source, 4>& sources_;
    const Walk<Shape>& walk_;
    bool orders_;
    Step next_;
  };

  // Products go between start_products() and end_products(), as one batch. Their sums are not to be touched until
  // await() says so.
  REMAT_DEVICE static void start_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
  REMAT_DEVICE static void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
  // Waits for all but the last `kRunning` batches.
  template <int kRunning>
  REMAT_DEVICE static void await(Sums& sums) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kRunning) : "memory");
    hold(sums);
  }
  // Keeps the compiler from moving work on these sums across this point.
  REMAT_DEVICE static void hold(Sums& sums) {
    REMAT_UNROLL
    for (int i = 0; i < kHeld; ++i) asm volatile("" : "+f"(sums[i])::"memory");
  }
  REMAT_DEVICE static void hold(Packed& packed) {
    REMAT_UNROLL
    for (int i = 0; i < kHeld / 2; ++i) asm volatile("" : "+r"(packed[i])::"memory");
  }

  // sums = left x right, with `right` transposed if `kTransposed`; and plus the old sums if `adds`.
  template <class T, bool kTransposed, class Left>
  REMAT_DEVICE static void multiply(const Left& left, Panel right, bool adds, Sums& sums) {
    REMAT_UNROLL
    for (int step = 0; step < 4; ++step) {
      const uint64_t from = describe(right, kTransposed ? 32 * step : 16 * step * Panel::kRowBytes);
      const int keeps = adds || step > 0 ? 1 : 0;
#define REMAT_EIGHT(at)                                                                                               \
  "+f"(sums[at]), "+f"(sums[at + 1]), "+f"(sums[at + 2]), "+f"(sums[at + 3]), "+f"(sums[at + 4]), "+f"(sums[at + 5]), \
      "+f"(sums[at + 6]), "+f"(sums[at + 7])
#define REMAT_PRODUCT(type, operands, ...)                                                                       \
  asm volatile(                                                                                                  \
      "{ .reg .pred keeps; setp.ne.b32 keeps, %32, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type \
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, "   \
      "%22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, " operands ", %34; }"                                  \
      : REMAT_EIGHT(0), REMAT_EIGHT(8), REMAT_EIGHT(16), REMAT_EIGHT(24)                                         \
      : "r"(keeps), "l"(from), "n"(kTransposed ? 0 : 1), __VA_ARGS__)
#define REMAT_PRODUCT_OF_T(...)                                                  \
  if constexpr (std::is_same_v<T, BFloat16>) REMAT_PRODUCT("bf16", __VA_ARGS__); \
  if constexpr (std::is_same_v<T, Float16>) REMAT_PRODUCT("f16", __VA_ARGS__)
      if constexpr (std::is_same_v<Left, Panel>) {
        REMAT_PRODUCT_OF_T("%35, %33, keeps, 1, 1, 0", "l"(describe(left, 32 * step)));
      } else {
        REMAT_PRODUCT_OF_T("{%35, %36, %37, %38}, %33, keeps, 1, 1", "r"(left[4 * step]), "r"(left[4 * step + 1]),
                           "r"(left[4 * step + 2]), "r"(left[4 * step + 3]));
      }
#undef REMAT_PRODUCT_OF_T
#undef REMAT_PRODUCT
#undef REMAT_EIGHT
    }
  }

 private:
  // PTX ISA, "Matrix Descriptor Format": the address and the distance between runs of eight rows, both in units of 16
  // bytes, and the kind of shuffle.
  REMAT_DEVICE static uint64_t describe(Panel panel, uint32_t offset) {
    constexpr uint32_t kLayout = 8 * Panel::kRowBytes / 16 | 1U << 30U;
    uint64_t description;
    asm("mov.b64 %0, {%1, %2};" : "=l"(description) : "r"(panel.sixteenths + offset / 16), "n"(kLayout));
    return description;
  }
};

}  // namespace remat::internal::tiled
