// aten::_foreach_mul_ by a tensor of one element, with which clip_grad_norm_ scales the gradients before a step.
#include <remat/base/vectors.h>
#include <remat/python/torch/host/float_formats.h>
#include <remat/python/torch/host/host_op.h>

namespace remat::internal {
namespace {

template <class Format>
void scale_chunk(Format /*format*/, std::byte* data, const std::byte* factor_bytes, int64_t begin, int count) {
  const float factor = load_as<Format>(factor_bytes, 0);
#pragma omp simd
  for (int i = 0; i < count; ++i) store_as<Format>(data, begin + i, load_as<Format>(data, begin + i) * factor);
}

class Scaling final : public HostKernel {
 public:
  Scaling(const at::Tensor& factor, size_t count) : dtype_(factor.scalar_type()), count_(count) {
    extra_input = factor;
  }

  void run(std::span<const Bytes> operands, const std::byte* extra) const override {
    for_each_chunk(operands.first(count_), threads, [&](size_t tensor, int64_t begin, int count) {
      with_format(dtype_, [&](auto format) {
        with_widest_vectors([&] { scale_chunk(format, operands[tensor].first, extra, begin, count); });
      });
    });
  }

 private:
  c10::ScalarType dtype_;
  size_t count_;
};

}  // namespace

std::optional<HostOp> scaling_on_host(const ListCall& call) {
  if (call.schema.name() != "aten::_foreach_mul_" || call.schema.overload_name() != "Tensor") return std::nullopt;
  const at::Tensor& factor = call.arguments[1].toTensor();
  if (!factor.is_cuda() || factor.dim() != 0 || factor.storage_offset() != 0 ||
      factor.scalar_type() != common_format(call.arguments.first(1)))
    return std::nullopt;
  const auto set_up = [&](std::span<c10::IValue> trial) {
    trial[1] = factor.clone().fill_(0.37);
    return std::make_unique<Scaling>(trial[1].toTensor(), 1);
  };
  if (!gives_the_same_bits(call, 1, 0, set_up)) return std::nullopt;
  return HostOp{[factor](size_t first, size_t end) { return std::make_unique<Scaling>(factor, end - first); }, true};
}

}  // namespace remat::internal
