// Copies: between dtypes, layouts and devices, and into existing tensors.
#include <remat/ops/common.h>
#include <remat/ops/copy/copy_op.h>
#include <remat/runtime/tensor/transfer.h>

namespace remat {
namespace internal {
namespace {

const char* name_of_copy(DType to, const Tensor& source) { return to == source.dtype() ? "copy" : "cast"; }

Tensor densely(const Tensor& tensor) { return spec_of(tensor).is_dense() ? tensor : tensor.clone(); }

}  // namespace

Tensor copy_with_spec(const Tensor& source, const Spec& spec) {
  Tensor copy = execute(std::make_shared<Copy>(spec, name_of_copy(spec.dtype, source)), {source})[0];
  if (wants_gradient({source})) {
    attach_elementwise_gradient(copy, "copy", {source}, {}, [](const Backward& b) { return Tensors{b.grad}; });
  }
  return copy;
}

}  // namespace internal

using namespace internal;

Tensor Tensor::clone() const { return copy_with_spec(*this, dense_like(spec_of(*this), dtype())); }

Tensor Tensor::contiguous(MemoryFormat format) const {
  if (is_contiguous(format)) return *this;
  return copy_with_spec(*this, format == MemoryFormat::Contiguous ? contiguous_spec(sizes(), dtype())
                                                                  : channels_last_spec(sizes(), dtype()));
}

Tensor Tensor::to(DType dtype) const {
  return dtype == this->dtype() ? *this : copy_with_spec(*this, dense_like(spec_of(*this), dtype));
}

Tensor Tensor::to(Device device, bool /*non_blocking*/) const {
  if (device == this->device()) return *this;
  Tensor moved = transfer(densely(detach()), device);
  if (wants_gradient({*this})) {
    attach_gradient(moved, "to", {*this}, {},
                    [origin = this->device()](const Backward& b) { return Tensors{b.grad.to(origin)}; });
  }
  return moved;
}

// The narrower dtype is the one that travels.
Tensor Tensor::to(Device device, DType dtype) const {
  return element_size(dtype) < element_size(this->dtype()) ? to(dtype).to(device) : to(device).to(dtype);
}

Tensor Tensor::copy_(const Tensor& source) const {
  require_writable("copy_", *this, {source});
  require(broadcast_sizes(sizes(), source.sizes()) == sizes(), "copy_: cannot broadcast shape ", source.sizes(), " to ",
          sizes());
  if (is_same(source)) return *this;
  const Tensor input = unaliased(source.to(device()), *this);
  execute_in_place(std::make_shared<Copy>(spec_of(*this), name_of_copy(dtype(), input)), {input}, *this);
  if (wants_gradient({*this, input})) {
    attach_gradient_in_place(*this, "copy_", {input}, {}, [](const Backward& b) {
      return Tensors{b.needs(0) ? zeros_like(b.grad) : Tensor(), b.grad};
    });
  }
  return *this;
}

// Rearranged on the host, so that reading takes nothing from the budget.
void Tensor::read(DType dtype, void* host) const {
  const Spec& spec = spec_of(*this);
  if (dtype == spec.dtype && spec.is_contiguous()) return download(*this, host);
  Spec stretch = contiguous_spec(spec.extent(), spec.dtype);
  stretch.offset = spec.offset;
  const Tensor on_host =
      device() == kCPU ? *this : alias(transfer(alias(*this, stretch), kCPU), {spec.dtype, spec.sizes, spec.strides});
  download(copy_with_spec(on_host.detach(), contiguous_spec(sizes(), dtype)), host);
}

std::ostream& operator<<(std::ostream& out, const Tensor& tensor) {
  constexpr size_t kShown = 16;
  if (!tensor.defined()) return out << "Tensor(undefined)";
  const auto print = [&](const auto& values) {
    for (size_t i = 0; i < values.size() && i < kShown; ++i) out << (i == 0 ? "" : ", ") << values[i];
    if (values.size() > kShown) out << ", ...";
  };
  out << "Tensor({";
  tensor.is_floating_point() ? print(tensor.to_vector<float>()) : print(tensor.to_vector<int64_t>());
  return out << "}, " << tensor.sizes() << ", " << tensor.dtype() << ", " << tensor.device() << ')';
}

}  // namespace remat
