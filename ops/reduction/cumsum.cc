// Running sums along the middle dimension of [outer, length, inner]. So that a long line has many threads, it is cut
// into chunks: one pass totals each chunk, and a second starts each from the totals before it. The chunks depend on the
// length alone, so every device adds in the same order.
#include <remat/ops/common.h>
#include <remat/ops/kernel/launch.h>

namespace remat {
namespace internal {
namespace {

struct ScanShape {
  int64_t outer, length, inner;
  int64_t chunk;  // elements in each
  bool reversed;

  REMAT_KERNEL int64_t chunks() const { return ceil_div(length, chunk); }
  int64_t all_chunks() const { return outer * chunks() * inner; }
};

template <class T>
struct ScanKernel {
  // Unsigned, so that an overflow wraps around.
  using Total = std::conditional_t<std::is_integral_v<T>, uint64_t, double>;
  ScanShape shape;
  const T* in;
  T* out;         // null in the first pass
  Total* totals;  // [outer, chunks, inner]

  REMAT_KERNEL void operator()(int64_t index) const {
    const int64_t chunk = index / shape.inner % shape.chunks();
    const int64_t line = index / shape.inner / shape.chunks() * shape.length * shape.inner + index % shape.inner;
    Total total = 0;
    for (int64_t back = chunk; out != nullptr && back > 0; --back) total += totals[index - back * shape.inner];
    const int64_t end = lesser((chunk + 1) * shape.chunk, shape.length);
    for (int64_t i = chunk * shape.chunk; i < end; ++i) {
      const int64_t at = line + (shape.reversed ? shape.length - 1 - i : i) * shape.inner;
      total += static_cast<Total>(widen(in[at]));
      if (out != nullptr) out[at] = narrow<T>(total);
    }
    if (out == nullptr) totals[index] = total;
  }
};

class Cumsum final : public Op {
 public:
  explicit Cumsum(const ScanShape& shape) : shape_(shape) {}
  const char* name() const override { return "cumsum"; }
  uint64_t variant() const override { return static_cast<uint64_t>(shape_.inner); }
  Specs outputs(std::span<const Spec> inputs) const override {
    return {contiguous_spec(inputs[0].sizes, inputs[0].dtype)};
  }
  Preparation prepare(const Problem& /*problem*/) const override {
    return {shape_.chunks() > 1 ? static_cast<size_t>(shape_.all_chunks()) * sizeof(double) : 0};
  }

  void run(const Launch& launch) const override {
    visit_arithmetic(launch.inputs[0]->dtype, [&](auto type) {
      using T = decltype(type);
      ScanKernel<T> kernel{shape_, launch.inputs[0].as<T>(), nullptr,
                           reinterpret_cast<typename ScanKernel<T>::Total*>(launch.workspace)};
      if (shape_.chunks() > 1) for_each_index(launch, shape_.all_chunks(), shape_.chunk, kernel);
      kernel.out = launch.outputs[0].as<T>();
      for_each_index(launch, shape_.all_chunks(), std::min(shape_.chunk, shape_.length), kernel);
    });
  }

 private:
  ScanShape shape_;
};

ScanShape scan_shape(const Dims& sizes, size_t axis) {
  constexpr int64_t kShortestChunk = 128;
  ScanShape shape{1, 1, 1, kShortestChunk, false};
  for (size_t dim = 0; dim < sizes.size(); ++dim)
    (dim < axis ? shape.outer : dim == axis ? shape.length : shape.inner) *= sizes[dim];
  // With no more chunks than elements in one, adding the earlier totals keeps the work linear.
  while (shape.chunks() > shape.chunk) shape.chunk *= 2;
  return shape;
}

Tensor scan(const Tensor& input, const ScanShape& shape) {
  return execute(std::make_shared<Cumsum>(shape), {as_contiguous(input)})[0];
}

}  // namespace
}  // namespace internal

using namespace internal;

Tensor Tensor::cumsum(int64_t dim, std::optional<DType> dtype) const {
  ScanShape shape = scan_shape(sizes(), wrap_dim("cumsum", dim, sizes()));
  const Tensor given = dtype ? to(*dtype) : autocast(*this, kFloat32);
  const Tensor input = given.is_floating_point() ? given : given.to(kInt64);
  const Tensor result = scan(input, shape);
  if (wants_gradient({input})) {
    shape.reversed = true;
    attach_gradient(result, "cumsum", {input}, {}, [shape](const Backward& b) { return Tensors{scan(b.grad, shape)}; });
  }
  return result.to(dtype.value_or(result.dtype()));
}

}  // namespace remat
