// The three passes. `Gpu` is Hopper or Ampere.
#pragma once

#include <remat/ops/attention/tiled/walk.h>

namespace remat::internal::tiled {

template <class Gpu, class T, class Shape>
struct PassKernel {
  static constexpr int kThreads = Shape::kCrews * kCrewThreads;
  static constexpr int kBlocksPerMultiprocessor = Shape::kBlocksPerMultiprocessor;
  static constexpr int kPanels = Shape::kPanels;
  static constexpr bool kByKeys = Shape::kByKeys;
  using Feed = typename Gpu::template Feed<Shape>;
  using Rows = Array<Sums, kPanels>;  // 64 positions of a head

  Array<typename Gpu::Source, 4> sources;
  Problem problem;
  Grid grid;

  REMAT_DEVICE void operator()() const {
    if constexpr (Gpu::kIsTargeted) {
      run();
    } else {
      __trap();
    }
  }

  REMAT_DEVICE void run() const {
    const Walk<Shape> walk(problem, grid);
    Feed feed(problem, sources, walk);
    if constexpr (Shape::kPass == Pass::kForward) forward(walk, feed);
    if constexpr (Shape::kPass == Pass::kQueryGrad) query_grad(walk, feed);
    if constexpr (Shape::kPass == Pass::kKeyGrad) key_grad(walk, feed);
  }

  // A query's weights are taken relative to its largest score so far. When that rises, what was summed is scaled down.
  REMAT_DEVICE void forward(const Walk<Shape>& walk, Feed& feed) const {
    const int own = crew();
    const Panel queries = Shape::staying(own, 0);
    Rows result{};
    RowPair peaks{{-INFINITY, -INFINITY}};
    RowPair totals{};
    for_each_tile(problem, walk, feed, [&](int step, TilePlace tile, bool is_whole) {
      Sums scores = start_scores(queries, Shape::streaming(step, 0));
      feed.order_next();
      Gpu::template await<0>(scores);
      const float scale = apply_masks<T, false>(problem, tile, is_whole, scores);
      RowPair largest{{-INFINITY, -INFINITY}};
      REMAT_UNROLL
      for (int i = 0; i < kHeld; ++i) largest[which_row(i)] = fmaxf(largest[which_row(i)], scores[i]);
      RowPair bases;
      RowPair shrink;
      REMAT_UNROLL
      for (int row = 0; row < 2; ++row) {
        const float peak = fmaxf(peaks[row], quad_max(largest[row]) * scale);
        bases[row] = peak == -INFINITY ? 0 : peak;
        shrink[row] = power_of_2(peaks[row] - bases[row]);
        peaks[row] = peak;
        totals[row] *= shrink[row];
      }
      REMAT_UNROLL
      for (int i = 0; i < kHeld; ++i) {
        scores[i] = power_of_2(fmaf(scores[i], scale, -bases[which_row(i)]));
        totals[which_row(i)] += scores[i];
      }
      REMAT_UNROLL
      for (int i = 0; i < kPanels * kHeld; ++i) result[i / kHeld][i % kHeld] *= shrink[which_row(i)];
      if (problem.dropout.drops()) mark_dropped<false>(problem, tile, scores);
      start_sum(pack<T, true>(scores), Shape::streaming(step, 1), result);
      await_sum(result);
    });

    RowPair scales;
    REMAT_UNROLL
    for (int row = 0; row < 2; ++row) {
      const float total = quad_sum(totals[row]);
      // As in PyTorch, a query that sees nothing gives zeros.
      scales[row] = total == 0 ? 0 : problem.dropout.rescale / total;
      const int query = (walk.own_tile + own) * kTile + own_row(row);
      if (first_column() != 0 || query >= problem.query.positions) continue;
      const int64_t at = (int64_t{walk.item} * problem.query.heads + walk.head) * problem.query.positions + query;
      const float log_total = total == 0 ? INFINITY : peaks[row] + __log2f(total);
      problem.log_totals[at] = log_total;
      if (problem.corrections != nullptr)
        problem.corrections[at] = total == 0 ? 0 : power_of_2(log_total - peaks[row]) / total;
    }
    store(result, scales, 0, problem.result, walk);
  }

  REMAT_DEVICE void query_grad(const Walk<Shape>& walk, Feed& feed) const {
    const int own = crew();
    const Panel queries = Shape::staying(own, 0);
    const Panel grads = Shape::staying(own, 1);
    const TileStatistics& statistics = *walk.statistics(
        problem, {walk.item, walk.head, min(walk.own_tile + own, tiles_in(problem.query.positions) - 1), 0});
    const RowPair log_totals{{statistics.log_totals[own_row(0)], statistics.log_totals[own_row(1)]}};
    const RowPair means{{statistics.mean_gradients[own_row(0)], statistics.mean_gradients[own_row(1)]}};
    Rows total{};
    for_each_tile(problem, walk, feed, [&](int step, TilePlace tile, bool is_whole) {
      Sums weights = start_scores(queries, Shape::streaming(step, 0));
      Sums grad = start_scores(grads, Shape::streaming(step, 1));
      feed.order_next();
      differentiate(
          tile, is_whole, [&](int i) { return log_totals[which_row(i)]; }, [&](int i) { return means[which_row(i)]; },
          weights, grad);
      if (problem.full_bias_grad != nullptr) add_to_full_bias(tile, grad);
      start_sum(pack<T>(grad), Shape::streaming(step, 0), total);
      await_sum(total);
    });
    store(total, {{problem.scale, problem.scale}}, 0, problem.query_grad, walk);
  }

  // Its tiles are transposed, with a row for each key.
  REMAT_DEVICE void key_grad(const Walk<Shape>& walk, Feed& feed) const {
    const int own = crew();
    const Panel keys = Shape::staying(own, 0);
    const Panel values = Shape::staying(own, 1);
    Rows key_total{};
    Rows value_total{};
    for_each_tile(problem, walk, feed, [&](int step, TilePlace tile, bool is_whole) {
      Sums weights = start_scores(keys, Shape::streaming(step, 0));
      Sums grad = start_scores(values, Shape::streaming(step, 1));
      feed.order_next();
      const auto of_column = [&](size_t field) {
        const float2* pairs = shared_at<float2>(Shape::statistics(step) + field) + first_column() / 2;
        return [pairs](int i) { return i % 2 == 0 ? pairs[i / 4 * 4].x : pairs[i / 4 * 4].y; };
      };
      differentiate(tile, is_whole, of_column(offsetof(TileStatistics, log_totals)),
                    of_column(offsetof(TileStatistics, mean_gradients)), weights, grad);
      if (problem.key_bias_grad != nullptr) add_to_key_bias(tile, grad);
      start_sum(pack<T, true>(weights), Shape::streaming(step, 1), value_total);
      start_sum(pack<T>(grad), Shape::streaming(step, 0), key_total);
      await_sum(value_total);
      await_sum(key_total);
    });
    store(key_total, {{problem.scale, problem.scale}}, 0, problem.key_grad, walk);
    store(value_total, {{problem.dropout.rescale, problem.dropout.rescale}}, 1, problem.value_grad, walk);
  }

  // Turns scores into weights, and the weights' gradient into the scores'. Both products may still be running.
  template <class LogTotal, class Mean>
  REMAT_DEVICE void differentiate(TilePlace tile, bool is_whole, LogTotal log_total, Mean mean, Sums& weights,
                                  Sums& grad) const {
    Gpu::template await<1>(weights);
    const float scale = apply_masks<T, kByKeys>(problem, tile, is_whole, weights);
    REMAT_UNROLL
    for (int i = 0; i < kHeld; ++i) weights[i] = power_of_2(fmaf(weights[i], scale, -log_total(i)));
    // The assembler would move a wait before this branch up above the powers, which are to run beside the product.
    Gpu::hold(weights);
    if (problem.dropout.drops()) {
      const float rescale = problem.dropout.rescale;
      mark_dropped<kByKeys>(problem, tile, weights);
      Gpu::template await<0>(grad);
      REMAT_UNROLL
      for (int i = 0; i < kHeld; ++i)
        grad[i] = fabsf(weights[i]) * fmaf(weights[i] > 0 ? grad[i] : 0.F, rescale, -mean(i));
    } else {
      Gpu::template await<0>(grad);
      REMAT_UNROLL
      for (int i = 0; i < kHeld; ++i) grad[i] = weights[i] * (grad[i] - mean(i));
    }
  }

  REMAT_DEVICE void add_to_full_bias(TilePlace tile, const Sums& grad) const {
    const OwnScores<false> own(problem, tile);
    const int64_t head = int64_t{tile.item - grid.first_item} * problem.heads_at_once + tile.head - grid.first_head;
    REMAT_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      const int query = own.row + 8 * which_row(i);
      float* row = problem.full_bias_grad + (head * own.rows + query) * own.columns + own.column;
      // No other thread adds to it. An atomic addition just does not wait for the old value.
      if (query < own.rows && own.column + column_step(i) < own.columns) atomicAdd(row + column_step(i), grad[i]);
    }
  }

  REMAT_DEVICE void add_to_key_bias(TilePlace tile, const Sums& grad) const {
    const OwnScores<true> own(problem, tile);
    float* head = problem.key_bias_grad + (int64_t{tile.item} * problem.query.heads + tile.head) * own.rows;
    RowPair totals{};
    REMAT_UNROLL
    for (int i = 0; i < kHeld; ++i) totals[which_row(i)] += grad[i];
    REMAT_UNROLL
    for (int row = 0; row < 2; ++row) {
      const float total = quad_sum(totals[row]);
      if (first_column() == 0 && own.row + 8 * row < own.rows) head[own.row + 8 * row] += total;
    }
  }

  // Each of our rows times each of the other's. Ours stay in shared memory: kept in registers they are no faster, and
  // the assembler of CUDA 13.0 overwrites those registers with the next product's operand.
  REMAT_DEVICE static Sums start_scores(Panel rows, Panel other) {
    Sums scores{};
    Gpu::start_products();
    REMAT_UNROLL
    for (int panel = 0; panel < kPanels; ++panel)
      Gpu::template multiply<T, true>(rows + panel, other + panel, panel > 0, scores);
    Gpu::end_products();
    return scores;
  }

  // Adds the other's rows, weighted, to each of ours.
  REMAT_DEVICE static void start_sum(Packed weights, Panel other, Rows& total) {
    Gpu::hold(weights);
    REMAT_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) Gpu::hold(total[panel]);
    Gpu::start_products();
    REMAT_UNROLL
    for (int panel = 0; panel < kPanels; ++panel)
      Gpu::template multiply<T, false>(weights, other + panel, true, total[panel]);
    Gpu::end_products();
  }
  REMAT_DEVICE static void await_sum(Rows& total) {
    REMAT_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) Gpu::template await<0>(total[panel]);
  }

  REMAT_DEVICE static void store(const Rows& rows, RowPair scales, int tensor, const Heads& to,
                                 const Walk<Shape>& walk) {
    store_rows<T>(rows, scales, Shape::staying(crew(), tensor), to, walk.item, walk.head, walk.own_tile + crew());
  }
};

}  // namespace remat::internal::tiled
