#include <remat/ops/common.h>
#include <remat/ops/kernel/map.h>

namespace remat {
namespace internal {
namespace {

// A call takes N pairs of a row, or N of the features after them. A row's features are neighbours in memory.
template <class T, int N>
struct RotaryKernel {
  MapLayout<2> rows;  // of the input, which the output shares, and of the angles
  Divider calls_per_row;
  int64_t pairs;
  bool interleaved;  // only if N is 1
  float direction;
  const T* in;
  const float* cos;
  const float* sin;
  T* out;

  REMAT_KERNEL void operator()(int64_t index) const {
    const Divider::Result place = calls_per_row.divide(index);
    const Array<int64_t, 2> row = rows.offsets_of(place.quotient);
    const int64_t pair = place.remainder * N;
    if (pair >= pairs) return store_pack(out + row[0] + pairs + pair, load_pack<N>(in + row[0] + pairs + pair));
    const int64_t first = row[0] + (interleaved ? 2 * pair : pair);
    const int64_t second = first + (interleaved ? 1 : pairs);
    const Floats<N> x = load_floats<N>(in + first);
    const Floats<N> y = load_floats<N>(in + second);
    const Floats<N> c = load_floats<N>(cos + row[1] + pair);
    const Floats<N> s = load_floats<N>(sin + row[1] + pair);
    Floats<N> new_x;
    Floats<N> new_y;
    REMAT_UNROLL
    for (int i = 0; i < N; ++i) {
      new_x[i] = x[i] * c[i] - y[i] * s[i] * direction;
      new_y[i] = y[i] * c[i] + x[i] * s[i] * direction;
    }
    store_floats(out + first, new_x);
    store_floats(out + second, new_y);
  }
};

// Where each row starts.
Spec row_starts(const Spec& spec) {
  return {spec.dtype, without(spec.sizes, spec.rank() - 1), without(spec.strides, spec.rank() - 1)};
}

// Its inputs are the features in `layout`, and the cosines and the sines in contiguous float32.
class Rotary final : public Op {
 public:
  Rotary(const Spec& layout, bool interleaved, bool backward)
      : layout_(layout), interleaved_(interleaved), backward_(backward) {}
  const char* name() const override { return "rotary_embedding"; }
  uint64_t variant() const override { return interleaved_ ? 1 : 0; }
  Specs outputs(std::span<const Spec> /*inputs*/) const override { return {layout_}; }

  void run(const Launch& launch) const override {
    constexpr int kWide = kPackWidth<float>;
    if (layout_.numel() == 0) return;
    const bool packed =
        !interleaved_ && launch.inputs[1]->sizes.back() % kWide == 0 && layout_.sizes.back() % kWide == 0;
    visit_floating(layout_.dtype, [&](auto type) {
      packed ? run_as<decltype(type), kWide>(launch) : run_as<decltype(type), 1>(launch);
    });
  }

 private:
  template <class T, int N>
  void run_as(const Launch& launch) const {
    const Spec rows = row_starts(layout_);
    const Spec angles = row_starts(*launch.inputs[1].spec);
    const int64_t pairs = launch.inputs[1]->sizes.back();
    const int64_t calls_per_row = (layout_.sizes.back() - pairs) / N;
    for_each_index(launch, rows.numel() * calls_per_row, 2 * N,
                   RotaryKernel<T, N>{{rows, {{MapInput{{&angles, nullptr}}}}},
                                      calls_per_row,
                                      pairs,
                                      interleaved_,
                                      backward_ ? -1.F : 1.F,
                                      launch.inputs[0].as<T>(),
                                      launch.inputs[1].as<float>(),
                                      launch.inputs[2].as<float>(),
                                      launch.outputs[0].as<T>()});
  }

  Spec layout_;
  bool interleaved_;
  bool backward_;
};

// Dense, with the features innermost and the other dimensions in the order that they have, which saves a copy of
// heads that lie inside positions.
Spec with_whole_rows(const Spec& spec) {
  const auto last = static_cast<int64_t>(spec.rank()) - 1;
  Dims order;
  for (const int64_t dim : memory_order(spec)) {
    if (dim != last) order.push_back(dim);
  }
  order.push_back(last);
  return dense_in_order(spec.sizes, spec.dtype, order);
}

Tensors angle_gradients(const Tensor& input, const Tensor& grad, int64_t pairs, bool interleaved) {
  const auto part = [&](const Tensor& features, int64_t which) {
    return (interleaved ? features.slice(-1, which, 2 * pairs, 2) : features.narrow(-1, which * pairs, pairs))
        .to(kFloat32);
  };
  const std::array x{part(input, 0), part(input, 1)};
  const std::array g{part(grad, 0), part(grad, 1)};
  return {g[0] * x[0] + g[1] * x[1], g[1] * x[0] - g[0] * x[1]};
}

}  // namespace
}  // namespace internal

using namespace internal;

Tensor rotary_embedding(const Tensor& input, const Tensor& cos, const Tensor& sin, bool interleaved) {
  constexpr const char* kName = "rotary_embedding";
  require_same_device(kName, {input, cos, sin});
  for (const Tensor& operand : {input, cos, sin}) require_floating(kName, operand);
  const auto rows_of = [](const Tensor& tensor) { return row_starts(spec_of(tensor)).sizes; };
  require(input.dim() > 0 && cos.dim() > 0 && cos.sizes() == sin.sizes() && 2 * cos.size(-1) <= input.size(-1) &&
              broadcast_sizes(rows_of(input), rows_of(cos)) == rows_of(input),
          kName,
          ": needs an input [..., width], and cosines and sines [..., pairs] that broadcast to its rows, with at most "
          "width / 2 pairs; got ",
          input.sizes(), ", ", cos.sizes(), " and ", sin.sizes());
  const Spec layout = with_whole_rows(spec_of(input));
  const Tensors operands{with_spec(input, layout), as_float_vector(cos), as_float_vector(sin)};
  Tensor result = execute(std::make_shared<Rotary>(layout, interleaved, false), operands)[0];
  if (!wants_gradient(operands)) return result;
  const Tensor kept_input = wants_gradient({cos, sin}) ? operands[0] : Tensor();
  attach_gradient(result, kName, operands, {kept_input, operands[1], operands[2]}, [=](const Backward& b) {
    Tensors grads(3);
    if (b.needs(0))
      grads[0] = execute(std::make_shared<Rotary>(layout, interleaved, true),
                         {with_spec(b.grad, layout), b.saved[1], b.saved[2]})[0];
    if (b.needs(1) || b.needs(2))
      std::ranges::move(angle_gradients(b.saved[0], b.grad, b.saved[1].size(-1), interleaved), grads.begin() + 1);
    return grads;
  });
  return result;
}

}  // namespace remat
