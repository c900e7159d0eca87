// Batch norm over [rows, channels], with an optional residual and ReLU. The statistics are [2, channels]: the mean,
// then 1 / sqrt(variance + eps).
#pragma once

#include <remat/ops/kernel/strips.h>

namespace remat::internal {

// The sums of the offsets from the image's first row, and of their squares. The variance is a difference of the two,
// which cancels most digits if that row is far from the others, so they are doubles.
template <class T, int N>
struct MomentsKernel {
  static constexpr int kWidth = N;
  const T* x;
  int64_t channels;

  REMAT_KERNEL StripSums<N, double> operator()(const Strip& strip) const {
    const Floats<N> origin = load_floats<N>(x + strip.image_row * channels + strip.channel);
    const auto load = [&](int64_t at) { return load_pack<N>(x + at); };
    StripSums<N, double> sums{};
#ifdef __CUDA_ARCH__
    // Most GPUs are too slow to add each element in double. A strip finds its own mean and spread by Welford's method,
    // in which nothing cancels, and turns those into the sums at its end.
    Floats<N> mean{};
    Floats<N> squares{};  // about the mean
    float count = 0;
    strip.walk(channels, load, [&](int64_t /*at*/, const Pack<T, N>& row) {
      const float share = __fdividef(1, ++count);
      REMAT_UNROLL
      for (int i = 0; i < N; ++i) {
        const float offset = widen(row[i]) - origin[i];
        const float surprise = offset - mean[i];
        mean[i] += surprise * share;
        squares[i] += surprise * (offset - mean[i]);
      }
    });
    REMAT_UNROLL
    for (int i = 0; i < N; ++i) {
      sums[0][i] = static_cast<double>(strip.rows) * mean[i];
      sums[1][i] = squares[i] + sums[0][i] * mean[i];
    }
#else
    strip.walk(channels, load, [&](int64_t /*at*/, const Pack<T, N>& row) {
      REMAT_UNROLL
      for (int i = 0; i < N; ++i) {
        const double offset = double{widen(row[i])} - origin[i];
        sums[0][i] += offset;
        sums[1][i] += offset * offset;
      }
    });
#endif
    return sums;
  }
};

// Null where there is nothing to update, as when recomputing.
struct RunningStatistics {
  float* mean;
  float* variance;
  int64_t* batches;
  double momentum;
};

template <class T>
struct FinishMomentsKernel {
  const T* x;
  const double* partials;
  StripGrid grid;
  double eps;
  float* statistics;
  RunningStatistics running;

  REMAT_KERNEL void operator()(int64_t channel) const {
    const bool updates = running.mean != nullptr;
    const double origin = widen(x[channel]);
    const double old_mean = updates ? running.mean[channel] : 0;
    const double old_variance = updates ? running.variance[channel] : 0;
    const Array<double, 2> sums = grid.totals(partials, channel);
    if (Team::lane() != 0) return;
    const auto count = static_cast<double>(grid.rows);
    const double offset = sums[0] / count;
    const double variance = greater(sums[1] / count - offset * offset, 0.0);
    statistics[channel] = static_cast<float>(origin + offset);
    statistics[grid.channels + channel] = static_cast<float>(1 / ::sqrt(variance + eps));
    if (!updates) return;
    const auto blend = [&](double kept, double seen) {
      return static_cast<float>((1 - running.momentum) * kept + running.momentum * seen);
    };
    running.mean[channel] = blend(old_mean, origin + offset);
    running.variance[channel] = blend(old_variance, variance * count / (count - 1));
    if (channel == 0 && running.batches != nullptr) ++*running.batches;
  }
};

struct FromRunningKernel {
  const float* mean;
  const float* variance;
  int64_t channels;
  double eps;
  float* statistics;

  REMAT_KERNEL void operator()(int64_t channel) const {
    statistics[channel] = mean[channel];
    statistics[channels + channel] = static_cast<float>(1 / ::sqrt(variance[channel] + eps));
  }
};

struct NormParameters {
  const float* statistics;
  const float* weight;  // may be null
  const float* bias;    // may be null
  int64_t channels;
};

// One pack's constants. Both directions normalize through this, so backward finds the same side of the ReLU.
template <int N>
struct Normalizer {
  Array<float, N> mean, scale, shift;

  REMAT_KERNEL Normalizer(const NormParameters& p, int64_t channel) {
    REMAT_UNROLL
    for (int i = 0; i < N; ++i) {
      mean[i] = p.statistics[channel + i];
      scale[i] = p.statistics[p.channels + channel + i] * (p.weight != nullptr ? p.weight[channel + i] : 1.F);
      shift[i] = p.bias != nullptr ? p.bias[channel + i] : 0.F;
    }
  }

  REMAT_KERNEL float operator()(int i, float x) const {
#ifdef __CUDA_ARCH__
    return fmaf(x - mean[i], scale[i], shift[i]);
#else
    return (x - mean[i]) * scale[i] + shift[i];
#endif
  }
};

// Without a residual, backward finds which elements passed the ReLU from the input, which it reads anyway. With one,
// forward writes a mask: a byte for each pack, a bit for each element. The last kind normalizes the residual too, and
// rounds it as if it had been written; its backward is kAddRelu's, for each of the two.
enum class Epilogue { kNone, kRelu, kAddRelu, kAddNormRelu };

constexpr bool adds(Epilogue epilogue) { return epilogue >= Epilogue::kAddRelu; }

template <class T, int N, Epilogue kEpilogue>
struct NormalizeKernel {
  static constexpr int kWidth = N;
  static constexpr bool kAdds = adds(kEpilogue);
  NormParameters parameters;
  NormParameters residual_parameters;
  const T* x;
  const T* residual;
  T* y;
  uint8_t* mask;

  struct Row {
    Pack<T, N> x, residual;
  };

  REMAT_KERNEL void operator()(const Strip& strip) const {
    const Normalizer<N> normalize(parameters, strip.channel);
    const Normalizer<N> normalize_residual(residual_parameters, strip.channel);
    const auto load = [&](int64_t at) {
      return Row{load_pack<N>(x + at), kAdds ? load_pack<N>(residual + at) : Pack<T, N>{}};
    };
    strip.walk(parameters.channels, load, [&](int64_t at, const Row& row) {
      Pack<T, N> result;
      unsigned passed = 0;
      REMAT_UNROLL
      for (int i = 0; i < N; ++i) {
        float value = normalize(i, widen(row.x[i]));
        const float added = widen(row.residual[i]);
        if (kAdds) value += kEpilogue == Epilogue::kAddRelu ? added : widen(narrow<T>(normalize_residual(i, added)));
        const bool blocked = kEpilogue != Epilogue::kNone && value <= 0;
        passed |= blocked ? 0U : 1U << static_cast<unsigned>(i);
        result[i] = narrow<T>(blocked ? 0.F : value);
      }
      store_pack(y + at, result);
      if (kAdds) mask[static_cast<uint64_t>(at) / N] = static_cast<uint8_t>(passed);
    });
  }
};

// What both backward passes read.
template <class T, int N, Epilogue kEpilogue>
struct GradientSource {
  static constexpr int kWidth = N;
  NormParameters parameters;
  const T* x;
  const T* grad;
  const uint8_t* mask;

  struct Row {
    Pack<T, N> x, grad;
    unsigned passed;
  };

  REMAT_KERNEL Row load(int64_t at) const {
    return {load_pack<N>(x + at), load_pack<N>(grad + at),
            kEpilogue == Epilogue::kAddRelu ? mask[static_cast<uint64_t>(at) / N] : 0U};
  }

  REMAT_KERNEL static float before_relu(const Normalizer<N>& normalize, const Row& row, int i) {
    const float g = widen(row.grad[i]);
    if (kEpilogue == Epilogue::kAddRelu) return zero_if((row.passed >> static_cast<unsigned>(i) & 1U) == 0, g);
    return zero_if(kEpilogue == Epilogue::kRelu && normalize(i, widen(row.x[i])) <= 0, g);
  }

  // A CPU's compiler would branch on a choice, and the processor would guess wrong half the time.
  REMAT_KERNEL static float zero_if(bool blocked, float value) {
#ifdef __CUDA_ARCH__
    return blocked ? 0.F : value;
#else
    return same_bits_as<float>(same_bits_as<uint32_t>(value) & (static_cast<uint32_t>(blocked) - 1U));
#endif
  }
};

template <class T, int N, Epilogue kEpilogue>
struct GradientSumsKernel : GradientSource<T, N, kEpilogue> {
  using Row = typename GradientSource<T, N, kEpilogue>::Row;

  REMAT_KERNEL StripSums<N> operator()(const Strip& strip) const {
    const Normalizer<N> normalize(this->parameters, strip.channel);
    StripSums<N> sums{};
    strip.walk(
        this->parameters.channels, [&](int64_t at) { return this->load(at); },
        [&](int64_t /*at*/, const Row& row) {
          REMAT_UNROLL
          for (int i = 0; i < N; ++i) {
            const float g = this->before_relu(normalize, row, i);
            sums[0][i] += g;
            sums[1][i] += g * (widen(row.x[i]) - normalize.mean[i]);
          }
        });
    return sums;
  }
};

struct FinishGradientSumsKernel {
  const float* partials;
  StripGrid grid;
  const float* statistics;
  float* weight_grad;
  float* bias_grad;

  REMAT_KERNEL void operator()(int64_t channel) const {
    const float inverse_deviation = statistics[grid.channels + channel];
    const Array<double, 2> sums = grid.totals(partials, channel);
    if (Team::lane() != 0) return;
    bias_grad[channel] = static_cast<float>(sums[0]);
    weight_grad[channel] = static_cast<float>(sums[1] * inverse_deviation);
  }
};

template <class T, int N, Epilogue kEpilogue>
struct InputGradientKernel : GradientSource<T, N, kEpilogue> {
  using Row = typename GradientSource<T, N, kEpilogue>::Row;
  const float* weight_grad;
  const float* bias_grad;
  float row_share;  // 1 / rows in training; 0 in evaluation, where the statistics are constants
  T* x_grad;
  T* residual_grad;  // may be null

  REMAT_KERNEL void operator()(const Strip& strip) const {
    const NormParameters& p = this->parameters;
    const Normalizer<N> normalize(p, strip.channel);
    Array<float, N> slope;
    Array<float, N> level;
    REMAT_UNROLL
    for (int i = 0; i < N; ++i) {
      slope[i] = row_share == 0
                     ? 0.F
                     : weight_grad[strip.channel + i] * p.statistics[p.channels + strip.channel + i] * row_share;
      level[i] = row_share == 0 ? 0.F : bias_grad[strip.channel + i] * row_share;
    }
    strip.walk(
        p.channels, [&](int64_t at) { return this->load(at); },
        [&](int64_t at, const Row& row) {
          Pack<T, N> to_x;
          Pack<T, N> to_residual;
          REMAT_UNROLL
          for (int i = 0; i < N; ++i) {
            const float g = this->before_relu(normalize, row, i);
            // In evaluation the gradient does not depend on the input, even on an infinite one.
            const float centred = row_share == 0 ? 0.F : widen(row.x[i]) - normalize.mean[i];
            to_x[i] = narrow<T>((g - level[i] - centred * slope[i]) * normalize.scale[i]);
            to_residual[i] = narrow<T>(g);
          }
          store_pack(x_grad + at, to_x);
          if (kEpilogue == Epilogue::kAddRelu && residual_grad != nullptr) store_pack(residual_grad + at, to_residual);
        });
  }
};

}  // namespace remat::internal
