// The kernels between the matrix products of one block of queries. Its scores are float32 [batch, heads, rows, keys].
#pragma once

#include <remat/ops/attention/dropout_pattern.h>
#include <remat/ops/kernel/divider.h>
#include <remat/ops/softmax/row_statistics.h>

namespace remat::internal {

struct QueryBlock {
  int64_t batch, heads;
  int64_t first;  // its first query
  int64_t rows;
  int64_t first_key;
  int64_t keys;  // from that one on; its queries can see no others

  REMAT_KERNEL int64_t all_rows() const { return batch * heads * rows; }
};

// Turns products of queries and keys into weights, in place. `Mask` is bool, or the type of a bias.
template <class Mask>
struct AttentionWeightsKernel {
  QueryBlock block;
  Divider rows, heads;
  float scale;
  bool causal;
  int64_t window;            // 0 for none
  const int64_t* documents;  // may be null
  int64_t positions;         // in each of its rows
  const Mask* mask;          // may be null
  Array<int64_t, 4> mask_strides;
  float* scores;

  REMAT_KERNEL bool sees(int64_t item, int64_t query, int64_t key) const {
    if (causal && key > query) return false;
    if (window > 0 && greater(query - key, key - query) >= window) return false;
    return documents == nullptr || documents[item * positions + query] == documents[item * positions + key];
  }

  REMAT_KERNEL float masked(float score, int64_t at) const {
    if (mask == nullptr) return score;
    if constexpr (std::is_same_v<Mask, bool>) {
      return mask[at] ? score : -INFINITY;
    } else {
      return score + widen(mask[at]);
    }
  }

  // Each pass gives a thread the same elements, so it reads only what it wrote itself.
  REMAT_KERNEL void operator()(int64_t row) const {
    const Divider::Result in_head = rows.divide(row);
    const Divider::Result in_batch = heads.divide(in_head.quotient);
    const int64_t query = block.first + in_head.remainder;
    const int64_t mask_row =
        in_batch.quotient * mask_strides[0] + in_batch.remainder * mask_strides[1] + query * mask_strides[2];
    const int64_t begin = row * block.keys;
    walk_row(scores, begin, block.keys, [&](auto run, const auto& products) {
      run.store(scores, [&](int i) {
        const int64_t key = block.first_key + run.at - begin + i;
        return sees(in_batch.quotient, query, key) ? masked(products[i] * scale, mask_row + key * mask_strides[3])
                                                   : -INFINITY;
      });
    });
    const RowStatistics statistics = row_statistics(scores, begin, block.keys);
    // As in PyTorch, a query that may see nothing gives zeros.
    const bool sees_nothing = statistics.log_total == -INFINITY;
    walk_row(scores, begin, block.keys, [&](auto run, const auto& logits) {
      run.store(scores, [&](int i) { return sees_nothing ? 0.F : statistics.probability(logits[i]); });
    });
  }
};

// Applies dropout to the weights or to their gradient, perhaps in place. A call takes one draw of the pattern.
struct DropWeightsKernel {
  static constexpr int kSide = DropoutPattern::kSide;

  QueryBlock block;
  DropoutPattern pattern;
  const float* in;
  float* out;

  REMAT_KERNEL int64_t count() const {
    return block.batch * block.heads * ceil_div(block.rows, kSide) * ceil_div(block.keys, kSide) *
           DropoutPattern::kDraws;
  }

  REMAT_KERNEL void operator()(int64_t index) const {
    const auto lane = static_cast<int>(index % DropoutPattern::kDraws);
    const int64_t square = index / DropoutPattern::kDraws;
    const int64_t across = ceil_div(block.keys, kSide);
    const int64_t down = ceil_div(block.rows, kSide);
    const int64_t head = square / across / down;
    const int64_t top = square / across % down * kSide;
    const int64_t left = square % across * kSide;
    const RandomWords numbers =
        pattern.numbers(head, (block.first + top) / kSide, (block.first_key + left) / kSide, lane);
    REMAT_UNROLL
    for (int i = 0; i < DropoutPattern::kNumbers; ++i) {
      const int64_t row = top + DropoutPattern::query_of(lane, i);
      const int64_t key = left + DropoutPattern::key_of(lane, i);
      if (row >= block.rows || key >= block.keys) continue;
      const int64_t at = (head * block.rows + row) * block.keys + key;
      out[at] = pattern.keeps(numbers, i) ? in[at] * pattern.rescale : 0.F;
    }
  }
};

// Turns the weights' gradient into the scores', in place.
struct ScoresGradientKernel {
  int64_t keys;
  const float* weights;
  float* grad;

  REMAT_KERNEL void operator()(int64_t row) const {
    double own_total = 0;
    walk_row(grad, weights, row * keys, keys, [&](auto run, const auto& g, const auto& w) {
      own_total += sum_over(run, [&](int i) { return w[i] == 0 ? 0.F : w[i] * g[i]; });
    });
    const float total = Team::sum(static_cast<float>(own_total));
    walk_row(grad, weights, row * keys, keys, [&](auto run, const auto& g, const auto& w) {
      run.store(grad, [&](int i) { return w[i] == 0 ? 0.F : w[i] * (g[i] - total); });
    });
  }
};

// Adds the scores' gradient to a contiguous bias's. A call takes one element of the bias that the block reads, and
// sums over the dimensions along which that is broadcast.
struct BiasGradientKernel {
  QueryBlock block;
  Array<int64_t, 4> sizes;  // the bias's; only the keys cannot be broadcast
  const float* scores_grad;
  float* bias_grad;

  REMAT_KERNEL int64_t rows() const { return sizes[2] == 1 ? 1 : block.rows; }
  REMAT_KERNEL int64_t count() const { return sizes[0] * sizes[1] * rows() * block.keys; }

  REMAT_KERNEL void operator()(int64_t index) const {
    const int64_t key = index % block.keys;
    const int64_t row = index / block.keys % rows();
    const int64_t head = index / block.keys / rows() % sizes[1];
    const int64_t item = index / block.keys / rows() / sizes[1];
    double total = 0;
    for (int64_t b = item; b < block.batch; b += sizes[0]) {
      for (int64_t h = head; h < block.heads; h += sizes[1]) {
        const float* column = scores_grad + (b * block.heads + h) * block.rows * block.keys + key;
        for (int64_t r = row, step = rows(); r < block.rows; r += step) total += column[r * block.keys];
      }
    }
    const int64_t query = sizes[2] == 1 ? 0 : block.first + row;
    bias_grad[((item * sizes[1] + head) * sizes[2] + query) * sizes[3] + block.first_key + key] +=
        static_cast<float>(total);
  }
};

// Adds each head's part, scaled, to that head's rows of a total.
struct AddPartKernel {
  Divider part_size;
  int64_t total_size;  // for each head, too
  float scale;
  const float* part;
  float* total;

  REMAT_KERNEL void operator()(int64_t index) const {
    const Divider::Result place = part_size.divide(index);
    total[place.quotient * total_size + place.remainder] += scale * part[index];
  }
};

}  // namespace remat::internal
