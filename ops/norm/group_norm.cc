// Group norm over channels-last [images, pixels, channels]. Sums are taken for each channel of each image (a slot), as
// in batch norm, and then over each group's slots.
#include <remat/ops/batch_norm/kernels.h>
#include <remat/ops/common.h>
#include <remat/ops/norm/row_norm_kernels.h>

namespace remat {
namespace internal {
namespace {

struct Grouping {
  int64_t channels;
  int64_t pixels;
  Divider group_width;

  REMAT_KERNEL int64_t group_of(int64_t slot) const { return group_width.divide(slot).quotient; }
  REMAT_KERNEL double group_size() const { return static_cast<double>(pixels * group_width.value()); }

  // The whole Team calls this.
  template <class Term>
  REMAT_KERNEL double sum_over_slots(int64_t group, Term term) const {
    double total = 0;
    for (int64_t i = Team::lane(); i < group_width.value(); i += Team::size())
      total += term(group * group_width.value() + i);
    return Team::sum(total);
  }
};

// MomentsKernel's sums are about each slot's first pixel.
template <class T>
struct GroupSpreadKernel {
  Grouping grouping;
  const T* x;
  const double* sums;
  const double* squares;
  double eps;
  Spread* spreads;

  REMAT_KERNEL void operator()(int64_t group) const {
    const auto pixels = static_cast<double>(grouping.pixels);
    const auto origin = [&](int64_t slot) {
      return double{
          widen(x[slot / grouping.channels * grouping.pixels * grouping.channels + slot % grouping.channels])};
    };
    const double mean = grouping.sum_over_slots(group, [&](int64_t slot) {
      return origin(slot) * pixels + sums[slot];
    }) / grouping.group_size();
    const double variance = grouping.sum_over_slots(group, [&](int64_t slot) {
      const double shift = origin(slot) - mean;
      return squares[slot] + shift * (2.0 * sums[slot] + shift * pixels);
    }) / grouping.group_size();
    if (Team::lane() == 0)
      spreads[group] = {static_cast<float>(mean), static_cast<float>(1 / ::sqrt(greater(variance, 0.0) + eps))};
  }
};

// What the passes over the pixels read.
template <class T, int N>
struct GroupedPixels {
  static constexpr int kWidth = N;
  Grouping grouping;
  const T* x;
  const T* grad;  // null going forward
  const float* weight;
  const Spread* spreads;

  using Both = Array<Pack<T, N>, 2>;
  REMAT_KERNEL Both load_both(int64_t at) const { return {{load_pack<N>(x + at), load_pack<N>(grad + at)}}; }

  REMAT_KERNEL Array<Spread, N> spreads_of(const Strip& strip) const {
    Array<Spread, N> found;
    REMAT_UNROLL
    for (int i = 0; i < N; ++i) found[i] = spreads[grouping.group_of(strip.slot + i)];
    return found;
  }
};

template <class T, int N>
struct GroupNormKernel : GroupedPixels<T, N> {
  const float* bias;
  T* y;

  REMAT_KERNEL void operator()(const Strip& strip) const {
    const Array<Spread, N> spread = this->spreads_of(strip);
    const Floats<N> scale = load_or<N>(this->weight, strip.channel, 1);
    const Floats<N> shift = load_or<N>(bias, strip.channel, 0);
    strip.walk(
        this->grouping.channels, [&](int64_t at) { return load_pack<N>(this->x + at); },
        [&](int64_t at, const Pack<T, N>& row) {
          Run<N>{at}.store(y, [&](int i) { return spread[i].normalized(widen(row[i])) * scale[i] + shift[i]; });
        });
  }
};

// For each slot, the sums that go to the weight and to the bias.
template <class T, int N>
struct GroupGradientSumsKernel : GroupedPixels<T, N> {
  REMAT_KERNEL StripSums<N> operator()(const Strip& strip) const {
    const Array<Spread, N> spread = this->spreads_of(strip);
    StripSums<N> sums{};
    strip.walk(
        this->grouping.channels, [&](int64_t at) { return this->load_both(at); },
        [&](int64_t /*at*/, const auto& row) {
          REMAT_UNROLL
          for (int i = 0; i < N; ++i) {
            sums[0][i] += widen(row[1][i]) * spread[i].normalized(widen(row[0][i]));
            sums[1][i] += widen(row[1][i]);
          }
        });
    return sums;
  }
};

// The first calls finish the parameters' gradients, a channel each; the rest give each group its slope and level.
struct FinishGroupGradientKernel {
  Grouping grouping;
  int64_t images;
  const float* weight;
  Array<const float*, 2> sums;
  Array<float*, 2> parameter_grads;
  Floats<2>* trends;

  REMAT_KERNEL void operator()(int64_t task) const {
    const int64_t channels = grouping.channels;
    for (int which = 0; which < 2; ++which) {
      const float* slots = sums[which];
      if (task < channels) {
        double total = 0;
        for (int64_t image = Team::lane(); image < images; image += Team::size())
          total += slots[image * channels + task];
        total = Team::sum(total);
        if (Team::lane() == 0) parameter_grads[which][task] = static_cast<float>(total);
      } else {
        const double total = grouping.sum_over_slots(
            task - channels, [&](int64_t slot) { return slots[slot] * load_or<1>(weight, slot % channels, 1)[0]; });
        if (Team::lane() == 0) trends[task - channels][which] = static_cast<float>(total / grouping.group_size());
      }
    }
  }
};

template <class T, int N>
struct GroupInputGradientKernel : GroupedPixels<T, N> {
  const Floats<2>* trends;
  T* x_grad;

  REMAT_KERNEL void operator()(const Strip& strip) const {
    const Array<Spread, N> spread = this->spreads_of(strip);
    const Floats<N> scale = load_or<N>(this->weight, strip.channel, 1);
    Array<Floats<2>, N> trend;
    REMAT_UNROLL
    for (int i = 0; i < N; ++i) trend[i] = trends[this->grouping.group_of(strip.slot + i)];
    strip.walk(
        this->grouping.channels, [&](int64_t at) { return this->load_both(at); },
        [&](int64_t at, const auto& row) {
          Run<N>{at}.store(x_grad, [&](int i) {
            const float unexplained =
                widen(row[1][i]) * scale[i] - trend[i][0] * spread[i].normalized(widen(row[0][i])) - trend[i][1];
            return unexplained * spread[i].inverse_deviation;
          });
        });
  }
};

// Forward: x, the weight and the bias give the result and the groups' spreads.
// Backward: x, the weight, the spreads and the result's gradient give the gradients of those first three.
class GroupNorm final : public Op {
 public:
  GroupNorm(int64_t groups, double eps, bool backward) : groups_(groups), eps_(eps), backward_(backward) {}
  const char* name() const override { return backward_ ? "group_norm_backward" : "group_norm"; }

  Specs outputs(std::span<const Spec> inputs) const override {
    const Spec& x = inputs[0];
    const Spec result = dense_along(x.sizes, 1, x.dtype);
    if (backward_) return {result, contiguous_spec(x.sizes[1], kFloat32), contiguous_spec(x.sizes[1], kFloat32)};
    return {result, contiguous_spec({x.sizes[0], groups_, 2}, kFloat32)};
  }

  // The strips' partial sums; two totals for each slot; and going backward, two numbers for each group.
  Preparation prepare(const Problem& problem) const override {
    const StripGrid grid = grid_of(problem.inputs[0], problem.on_cuda);
    if (!backward_) return {grid.partials_bytes<double>() + 2 * static_cast<size_t>(grid.slots()) * sizeof(double)};
    return {grid.partials_bytes() + 4 * static_cast<size_t>(grid.slots()) * sizeof(float)};
  }

  void run(const Launch& launch) const override {
    visit_channel_packs(launch.inputs[0]->dtype, launch.inputs[0]->sizes[1],
                        [&](auto pack) { run_as<typename decltype(pack)::Element, decltype(pack)::kWidth>(launch); });
  }

 private:
  static StripGrid grid_of(const Spec& x, bool on_cuda) {
    return {x.numel() / x.sizes[0] / x.sizes[1], x.sizes[1], x.dtype, on_cuda, x.sizes[0]};
  }

  template <class Sum>
  static std::array<Sum*, 3> sums_in(std::byte* workspace, const StripGrid& grid) {
    auto* totals = reinterpret_cast<Sum*>(workspace + grid.partials_bytes<Sum>());
    return {reinterpret_cast<Sum*>(workspace), totals, totals + grid.slots()};
  }

  template <class T, int N>
  void run_as(const Launch& launch) const {
    const std::span<const Operand> in = launch.inputs;
    const std::span<const Operand> out = launch.outputs;
    const StripGrid grid = grid_of(*in[0].spec, launch.on_cuda);
    const Grouping grouping{grid.channels, grid.rows, grid.channels / groups_};
    if (!backward_) {
      const auto [partials, first, second] = sums_in<double>(launch.workspace, grid);
      for_each_strip(launch, grid, MomentsKernel<T, N>{in[0].as<T>(), grid.channels}, partials);
      finish_strip_sums(launch, grid, partials, first, second);
      for_each_row(launch, grid.images * groups_, grid.channels / groups_,
                   GroupSpreadKernel<T>{grouping, in[0].as<T>(), first, second, eps_, out[1].as<Spread>()});
      const GroupedPixels<T, N> pixels{grouping, in[0].as<T>(), nullptr, in[1].as<float>(), out[1].as<Spread>()};
      return for_each_strip(launch, grid, GroupNormKernel<T, N>{pixels, in[2].as<float>(), out[0].as<T>()});
    }
    const auto [partials, first, second] = sums_in<float>(launch.workspace, grid);
    auto* trends = reinterpret_cast<Floats<2>*>(second + grid.slots());
    const GroupedPixels<T, N> pixels{grouping, in[0].as<T>(), in[3].as<T>(), in[1].as<float>(), in[2].as<Spread>()};
    for_each_strip(launch, grid, GroupGradientSumsKernel<T, N>{pixels}, partials);
    finish_strip_sums(launch, grid, partials, first, second);
    for_each_row(launch, grid.channels + grid.images * groups_, 1,
                 FinishGroupGradientKernel{grouping,
                                           grid.images,
                                           pixels.weight,
                                           {{first, second}},
                                           {{out[1].as<float>(), out[2].as<float>()}},
                                           trends});
    for_each_strip(launch, grid, GroupInputGradientKernel<T, N>{pixels, trends, out[0].as<T>()});
  }

  int64_t groups_;
  double eps_;
  bool backward_;
};

}  // namespace
}  // namespace internal

using namespace internal;

Tensor group_norm(const Tensor& input, int64_t num_groups, const Tensor& weight, const Tensor& bias, double eps) {
  require_same_device("group_norm", {input, weight, bias});
  require_floating("group_norm", input);
  require(input.dim() >= 2 && num_groups > 0 && input.size(1) % num_groups == 0,
          "group_norm: needs an input [N, C, ...] whose ", "channels divide into ", num_groups, " groups, got ",
          input.sizes());
  for (const Tensor& parameter : {weight, bias}) {
    if (!parameter.defined()) continue;
    require(parameter.sizes() == input.size(1), "group_norm: an input of shape ", input.sizes(),
            " does not go with parameters of shape ", parameter.sizes());
  }
  if (input.numel() == 0) return input.clone();
  const Tensor x = as_channels_last(input, input.dtype());
  const Tensor scale = as_float_vector(weight);
  const Tensor shift = as_float_vector(bias);
  const Results results = execute(std::make_shared<GroupNorm>(num_groups, eps, false), {x, scale, shift});
  if (wants_gradient({x, scale, shift})) {
    attach_gradient(results[0], "group_norm", {x, scale, shift}, {x, scale, results[1]}, [=](const Backward& b) {
      const Results grads = execute(std::make_shared<GroupNorm>(num_groups, eps, true),
                                    {b.saved[0], b.saved[1], b.saved[2], as_channels_last(b.grad, b.grad.dtype())});
      return Tensors(grads.begin(), grads.end());
    });
  }
  return results[0];
}

}  // namespace remat
