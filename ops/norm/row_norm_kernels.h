// Layer norm and RMS norm over [rows, columns]. RMS norm is layer norm with the mean taken as 0.
#pragma once

#include <remat/ops/kernel/divider.h>
#include <remat/ops/kernel/row.h>
#include <remat/ops/kernel/strips.h>

namespace remat::internal {

struct alignas(8) Spread {
  float mean;
  float inverse_deviation;

  REMAT_KERNEL float normalized(float x) const { return (x - mean) * inverse_deviation; }
  // `level` and `slope` are the row's means of the weighted gradient, and of its product with the normalized x.
  REMAT_KERNEL float input_gradient(float x, float weighted_grad, float level, float slope) const {
    return (weighted_grad - level - normalized(x) * slope) * inverse_deviation;
  }
};

// A weight or a bias, which may be null.
template <int N>
REMAT_KERNEL Floats<N> load_or(const float* vector, int64_t at, float otherwise) {
  if (vector != nullptr) return load_floats<N>(vector + at);
  Floats<N> values;
  REMAT_UNROLL
  for (int i = 0; i < N; ++i) values[i] = otherwise;
  return values;
}

// What all three kernels read.
template <class In>
struct NormedRows {
  const In* x;
  const float* weight;
  Spread* spreads;
  int64_t columns;
  bool centres;
};

template <class In, class Out, int N>
struct RowNormKernel : NormedRows<In> {
  const float* bias;
  float eps;
  Out* y;

  REMAT_KERNEL void operator()(int64_t row) const {
    const int64_t begin = row * this->columns;
    const auto load = [&](auto run) { return run.load(this->x); };
    const auto average = [&](auto term) {
      double total = 0;
      walk_row<N>(begin, this->columns, load, [&](auto run, const auto& values) {
        total += sum_over(run, [&](int i) { return term(values[i]); });
      });
      return Team::sum(static_cast<float>(total)) / static_cast<float>(this->columns);
    };
    // Summing offsets from one element keeps a large mean exact to its last digit, so that a level row gives zeros.
    const float origin = widen(this->x[begin]);
    const float mean = this->centres ? origin + average([&](float value) { return value - origin; }) : 0;
    const Spread spread{mean, 1 / sqrtf(average([&](float value) { return (value - mean) * (value - mean); }) + eps)};
    if (Team::lane() == 0) this->spreads[row] = spread;
    walk_row<N>(begin, this->columns, load, [&](auto run, const auto& values) {
      const auto scale = load_or<decltype(run)::kWidth>(this->weight, run.at - begin, 1);
      const auto shift = load_or<decltype(run)::kWidth>(bias, run.at - begin, 0);
      run.store(y, [&](int i) { return spread.normalized(values[i]) * scale[i] + shift[i]; });
    });
  }
};

template <class In, class Out, int N>
struct RowNormInputGradientKernel : NormedRows<In> {
  const Out* grad;
  const In* addend;  // may be null
  In* x_grad;

  REMAT_KERNEL void operator()(int64_t row) const {
    const int64_t begin = row * this->columns;
    const Spread spread = this->spreads[row];
    const auto load = [&](auto run) {
      constexpr int kWidth = decltype(run)::kWidth;
      return Array<Floats<kWidth>, 3>{
          {run.load(this->x), run.load(grad), load_or<kWidth>(this->weight, run.at - begin, 1)}};
    };
    Array<double, 2> totals{};
    walk_row<N>(begin, this->columns, load, [&](auto run, const auto& in) {
      totals[0] += sum_over(run, [&](int i) { return in[1][i] * in[2][i]; });
      totals[1] += sum_over(run, [&](int i) { return in[1][i] * in[2][i] * spread.normalized(in[0][i]); });
    });
    const auto count = static_cast<float>(this->columns);
    const float level = this->centres ? Team::sum(static_cast<float>(totals[0])) / count : 0;
    const float slope = Team::sum(static_cast<float>(totals[1])) / count;
    const auto load_with_addend = [&](auto run) {
      auto in = load(run);
      REMAT_UNROLL
      for (int i = 0; i < run.kWidth; ++i) in[1][i] *= in[2][i];
      in[2] = addend != nullptr ? run.load(addend) : Floats<decltype(run)::kWidth>{};
      return in;
    };
    walk_row<N>(begin, this->columns, load_with_addend, [&](auto run, const auto& in) {
      run.store(x_grad, [&](int i) { return spread.input_gradient(in[0][i], in[1][i], level, slope) + in[2][i]; });
    });
  }
};

// The weight's sums, then the bias's.
template <class In, class Out, int N>
struct RowNormParameterSumsKernel : NormedRows<In> {
  static constexpr int kWidth = N;
  const Out* grad;
  Divider row_length;

  struct Row {
    Pack<In, N> x;
    Pack<Out, N> grad;
    Spread spread;
  };

  REMAT_KERNEL StripSums<N> operator()(const Strip& strip) const {
    StripSums<N> sums{};
    strip.walk(
        this->columns,
        [&](int64_t at) {
          return Row{load_pack<N>(this->x + at), load_pack<N>(grad + at),
                     this->spreads[row_length.divide(at).quotient]};
        },
        [&](int64_t /*at*/, const Row& row) {
          REMAT_UNROLL
          for (int i = 0; i < N; ++i) {
            sums[0][i] += widen(row.grad[i]) * row.spread.normalized(widen(row.x[i]));
            sums[1][i] += widen(row.grad[i]);
          }
        });
    return sums;
  }
};

}  // namespace remat::internal
