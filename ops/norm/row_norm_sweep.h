// All three gradients of a row norm in one pass over memory, on a GPU. A thread keeps one pack of columns for all of
// its block's rows, so that the weight's and the bias's sums stay in its registers.
#pragma once

#include <remat/ops/norm/row_norm_kernels.h>

namespace remat::internal {

// It follows from the shape, and so does the order of all sums.
struct RowSweepGrid {
  static constexpr int kMostThreads = 512;
  static constexpr int kRowsAtOnce = 2;
  // The threads that a multiprocessor has registers for.
  static constexpr int resident_threads(int pack_width) { return pack_width > 4 ? 512 : 1024; }

  int64_t rows;
  int64_t columns;
  int64_t threads;
  int64_t blocks;

  RowSweepGrid(int64_t row_count, int64_t column_count, DType dtype)
      : rows(row_count),
        columns(column_count),
        threads(ceil_div(columns / channel_pack_width(dtype, columns), Team::kWarp) * Team::kWarp),
        // One wave on a card of 132 multiprocessors.
        blocks(std::min(ceil_div(rows, kRowsAtOnce),
                        132 * std::max<int64_t>(resident_threads(channel_pack_width(dtype, columns)) / threads, 1))) {}

  bool is_possible() const { return rows > 0 && threads <= kMostThreads; }
  size_t partials_bytes() const { return static_cast<size_t>(blocks * 2 * columns) * sizeof(float); }
};

#ifdef __CUDACC__
template <class In, class Out, int N>
struct RowSweepKernel : RowNormInputGradientKernel<In, Out, N> {
  static constexpr int kThreads = RowSweepGrid::kMostThreads;
  static constexpr int kBlocksPerMultiprocessor = RowSweepGrid::resident_threads(N) / kThreads;
  static constexpr int kRows = RowSweepGrid::kRowsAtOnce;
  int64_t rows;
  float* partials;  // [block, weight or bias, column]

  __device__ void operator()() const {
    // Two sets take turns, so that one barrier a round is enough.
    __shared__ float of_warps[2][2 * kRows][kThreads / Team::kWarp];
    // Beyond the tensor a thread loads some other element, since a branch would make each load wait for the last.
    const bool is_inside = threadIdx.x * N < this->columns;
    const int64_t column = is_inside ? threadIdx.x * N : 0;
    const Floats<N> weight = load_or<N>(this->weight, column, 1);
    const In* const addends = this->addend != nullptr ? this->addend : this->x;
    const float share = 1 / static_cast<float>(this->columns);
    StripSums<N> sums{};
    int turn = 0;
    for (int64_t first = blockIdx.x * kRows; first < rows; first += gridDim.x * kRows, turn = 1 - turn) {
      Array<Pack<In, N>, kRows> x, addend;
      Array<Pack<Out, N>, kRows> grad;
      Array<Spread, kRows> spread;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const int64_t row = lesser(first + r, rows - 1);
        x[r] = load_pack<N>(this->x + row * this->columns + column);
        grad[r] = load_pack<N>(this->grad + row * this->columns + column);
        addend[r] = load_pack<N>(addends + row * this->columns + column);
        spread[r] = this->spreads[row];
      }
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        Floats<2> totals{};
#pragma unroll
        for (int i = 0; i < N; ++i) {
          const float g = widen(grad[r][i]);
          const float product = g * spread[r].normalized(widen(x[r][i]));
          sums[0][i] += first + r < rows ? product : 0;
          sums[1][i] += first + r < rows ? g : 0;
          totals[0] += g * weight[i];
          totals[1] += product * weight[i];
        }
        totals = {{Team::sum(is_inside ? totals[0] : 0), Team::sum(is_inside ? totals[1] : 0)}};
        if (Team::lane() < 2)
          of_warps[turn][2 * r + Team::lane()][threadIdx.x / Team::kWarp] = Team::lane() == 0 ? totals[0] : totals[1];
      }
      __syncthreads();
      float total = 0;  // each lane adds up one of the sums
      for (unsigned warp = 0; warp < blockDim.x / Team::kWarp; ++warp)
        total += of_warps[turn][Team::lane() % (2 * kRows)][warp];
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const float level = this->centres ? __shfl_sync(~0U, total, 2 * r) * share : 0;
        const float slope = __shfl_sync(~0U, total, 2 * r + 1) * share;
        if (!is_inside || first + r >= rows) continue;
        Run<N>{(first + r) * this->columns + column}.store(this->x_grad, [&](int i) {
          return spread[r].input_gradient(widen(x[r][i]), widen(grad[r][i]) * weight[i], level, slope) +
                 (this->addend != nullptr ? widen(addend[r][i]) : 0);
        });
      }
    }
    if (!is_inside) return;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
#pragma unroll
      for (int i = 0; i < N; ++i) partials[(blockIdx.x * 2 + which) * this->columns + column + i] = sums[which][i];
    }
  }
};

// A block takes 8 neighbouring sums, which fill a sector of memory.
struct FinishRowSweepKernel : CudaKernel {
  static constexpr int kSums = 8;
  RowSweepGrid grid;
  const float* partials;
  float* weight_grad;
  float* bias_grad;

  __device__ void operator()() const {
    __shared__ double parts[kThreads];
    const int64_t sum = blockIdx.x * kSums + threadIdx.x % kSums;
    double total = 0;
#pragma unroll 8
    for (int64_t block = threadIdx.x / kSums; block < grid.blocks; block += kThreads / kSums)
      total += sum < 2 * grid.columns ? partials[block * 2 * grid.columns + sum] : 0.F;
    parts[threadIdx.x] = total;
    __syncthreads();
    if (threadIdx.x >= kSums || sum >= 2 * grid.columns) return;
    for (int other = threadIdx.x + kSums; other < kThreads; other += kSums) total += parts[other];
    (sum < grid.columns ? weight_grad[sum] : bias_grad[sum - grid.columns]) = static_cast<float>(total);
  }
};

template <class In, class Out, int N>
void sweep_rows(const Launch& launch, const RowSweepGrid& grid, const RowNormInputGradientKernel<In, Out, N>& operands,
                float* weight_grad, float* bias_grad) {
  auto* const partials = reinterpret_cast<float*>(launch.workspace);
  launch_kernel(launch, static_cast<unsigned>(grid.blocks), static_cast<unsigned>(grid.threads),
                RowSweepKernel<In, Out, N>{operands, grid.rows, partials});
  launch_kernel(launch, static_cast<unsigned>(ceil_div(2 * grid.columns, FinishRowSweepKernel::kSums)), kBlockThreads,
                FinishRowSweepKernel{{}, grid, partials, weight_grad, bias_grad});
}
#endif

}  // namespace remat::internal
