#include <remat/ops/common.h>

namespace remat {
namespace internal {
namespace {

// Negative amounts cut, so this does the cutting and leaves only amounts to add.
Tensor cropped(Tensor tensor, Dims& amounts) {
  for (size_t pair = 0; 2 * pair < amounts.size(); ++pair) {
    const int64_t dim = -1 - static_cast<int64_t>(pair);
    const int64_t before = -std::min<int64_t>(amounts[2 * pair], 0);
    const int64_t after = -std::min<int64_t>(amounts[2 * pair + 1], 0);
    require(before + after <= tensor.size(dim), "pad: ", amounts, " cuts more than there is of shape ", tensor.sizes());
    if (before + after > 0) tensor = tensor.narrow(dim, before, tensor.size(dim) - before - after);
  }
  for (int64_t& amount : amounts) amount = std::max<int64_t>(amount, 0);
  return tensor;
}

Tensor pad_with_constant(const Tensor& input, const Dims& amounts, const Scalar& value) {
  Dims sizes = input.sizes();
  for (size_t i = 0; i < amounts.size(); ++i) sizes[sizes.size() - 1 - i / 2] += amounts[i];
  const auto middle = [amounts](Tensor padded) {
    for (size_t pair = 0; 2 * pair < amounts.size(); ++pair) {
      const int64_t dim = -1 - static_cast<int64_t>(pair);
      padded = padded.narrow(dim, amounts[2 * pair], padded.size(dim) - amounts[2 * pair] - amounts[2 * pair + 1]);
    }
    return padded;
  };
  const Dims order = memory_order(dense_like(spec_of(input), input.dtype()));
  Tensor result = full_with_spec(dense_in_order(sizes, input.dtype(), order), input.device(), value);
  middle(result.detach()).copy_(input.detach());
  if (wants_gradient({input})) {
    attach_gradient(result, "pad", {input}, {}, [middle](const Backward& b) { return Tensors{middle(b.grad)}; });
  }
  return result;
}

// Where each position of a padded dimension comes from.
Tensor sources(std::string_view mode, int64_t size, int64_t before, int64_t after, Device device) {
  const int64_t most = mode == "reflect" ? size - 1 : size;
  require(size > 0 && (mode == "replicate" || std::max(before, after) <= most), "pad: cannot ",
          mode == "circular" ? "wrap" : mode, " a dimension of size ", size, " by ", std::max(before, after));
  const Tensor positions = arange(-before, size + after, {.device = device});
  if (mode == "replicate") return positions.clamp(0, size - 1);
  if (mode == "reflect") return most - (most - positions.abs()).abs();
  return positions + (positions < 0) * size - (positions >= size) * size;
}

}  // namespace
}  // namespace internal

using namespace internal;

Tensor pad(const Tensor& input, const Dims& pad, std::string_view mode, const Scalar& value) {
  require(pad.size() % 2 == 0 && pad.size() <= 2 * input.sizes().size(),
          "pad: needs a pair of amounts for each of the last ", "dimensions of ", input.sizes(), ", got ", pad);
  require(mode == "constant" || mode == "reflect" || mode == "replicate" || mode == "circular",
          "pad: there is no mode \"", mode, "\"; choose constant, reflect, replicate or circular");
  for (const int64_t amount : pad)
    require(std::abs(amount / 2) < INT32_MAX, "pad: the amount ", amount, " is too large");
  Dims amounts = pad;
  Tensor result = cropped(input, amounts);
  if (mode == "constant" || pad.empty()) return pad_with_constant(result, amounts, value);
  for (size_t pair = 0; 2 * pair < amounts.size(); ++pair) {
    const int64_t dim = -1 - static_cast<int64_t>(pair);
    result = result.index_select(
        dim, sources(mode, result.size(dim), amounts[2 * pair], amounts[2 * pair + 1], input.device()));
  }
  return result;
}

}  // namespace remat
