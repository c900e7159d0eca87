// The small kernels that run before a pass.
#include <remat/ops/attention/tiled/problem.h>
#include <remat/ops/kernel/launch.h>

namespace remat::internal::tiled {
namespace {

struct DocumentRangesKernel {
  const int64_t* documents;
  int positions;
  DocumentRange* ranges;

  REMAT_KERNEL void operator()(int64_t tile) const {
    const int64_t* row = documents + tile / tiles_in(positions) * positions;
    const int first = static_cast<int>(tile % tiles_in(positions)) * kTile;
    DocumentRange range{row[first], row[first]};
    for (int at = first + 1; at < lesser(first + kTile, positions); ++at)
      range = {lesser(range.least, row[at]), greater(range.most, row[at])};
    ranges[tile] = range;
  }
};

template <class Element>
struct MaskTilesKernel {
  Mask mask;

  REMAT_KERNEL void operator()(int64_t tile) const {
    int64_t rest = tile;
    const auto next = [&](int size) {
      const auto index = static_cast<int>(rest % size);
      rest /= size;
      return index;
    };
    const int first_key = next(tiles_in(mask.sizes[3])) * kTile;
    const int first_query = next(tiles_in(mask.sizes[2])) * kTile;
    const int64_t head = next(mask.sizes[1]);
    const Element* values =
        reinterpret_cast<const Element*>(mask.data) + rest * mask.strides[0] + head * mask.strides[1];
    bool shows = false;
    bool changes = false;
    for (int key = first_key + Team::lane(); key < lesser(first_key + kTile, mask.sizes[3]); key += Team::size()) {
      for (int query = first_query; query < lesser(first_query + kTile, mask.sizes[2]); ++query) {
        const auto value = static_cast<float>(values[query * mask.strides[2] + key * mask.strides[3]]);
        const float bias = !std::is_same_v<Element, bool> ? value : value != 0 ? 0 : -INFINITY;
        shows |= bias != -INFINITY;
        changes |= bias != 0;
      }
    }
    shows = Team::sum(int{shows}) > 0;
    changes = Team::sum(int{changes}) > 0;
    if (Team::lane() == 0) mask.tiles[tile] = !shows ? Coverage::kNone : changes ? Coverage::kSome : Coverage::kAll;
  }
};

// A block takes one tile, and four threads share each query.
template <class T>
struct StatisticsKernel : CudaKernel {
  static constexpr int kSharing = kThreads / kTile;

  Heads result, grad;
  const float* log_totals;
  TileStatistics* statistics;

  __device__ void operator()() const {
    const int tiles = tiles_in(result.positions);
    const int counted_head = static_cast<int>(blockIdx.x) / tiles;
    const int item = counted_head / result.heads;
    const int head = counted_head % result.heads;
    const int row = static_cast<int>(threadIdx.x) / kSharing;
    const int query = static_cast<int>(blockIdx.x) % tiles * kTile + row;
    const bool exists = query < result.positions;
    constexpr int kPack = kPackWidth<T>;
    float mean = 0;
    REMAT_UNROLL
    for (int first = 0; first < kWidestHead; first += kSharing * kPack) {
      const int column = first + static_cast<int>(threadIdx.x) % kSharing * kPack;
      if (!exists || column >= result.width) break;
      const auto values = load_floats<kPack>(reinterpret_cast<const T*>(result.row(item, head, query)) + column);
      const auto grads = load_floats<kPack>(reinterpret_cast<const T*>(grad.row(item, head, query)) + column);
      REMAT_UNROLL
      for (int i = 0; i < kPack; ++i) mean += values[i] * grads[i];
    }
    for (int step = 1; step < kSharing; step *= 2) mean += __shfl_xor_sync(~0U, mean, step);
    if (threadIdx.x % kSharing != 0) return;
    statistics[blockIdx.x].mean_gradients[row] = mean;
    statistics[blockIdx.x].log_totals[row] =
        exists ? log_totals[int64_t{counted_head} * result.positions + query] : INFINITY;
  }
};

}  // namespace

void summarize_masks(const Launch& launch, const Problem& problem) {
  if (problem.documents != nullptr) {
    for_each_index(launch, int64_t{problem.batch} * tiles_in(problem.key.positions), kTile,
                   DocumentRangesKernel{problem.documents, problem.key.positions, problem.document_ranges});
  }
  const Mask& mask = problem.mask;
  if (mask.data == nullptr) return;
  const auto summarize = [&](auto type) {
    for_each_row(launch, mask.tile_count(), kTile * kTile, MaskTilesKernel<decltype(type)>{mask});
  };
  mask.dtype == kBool ? summarize(bool{}) : visit_floating(mask.dtype, summarize);
}

void gather_statistics(const Launch& launch, const Problem& problem) {
  const auto gather = [&](auto type) {
    launch_kernel(
        launch, static_cast<unsigned>(problem.batch * problem.query.heads * tiles_in(problem.query.positions)),
        kBlockThreads,
        StatisticsKernel<decltype(type)>{{}, problem.result, problem.grad, problem.log_totals, problem.statistics});
  };
  problem.dtype == kBFloat16 ? gather(BFloat16{}) : gather(Float16{});
}

}  // namespace remat::internal::tiled
