// An op of PyTorch's, with all that it takes to run any part of it at any later time.
#pragma once

#include <remat/python/torch/ops/aten_kernel.h>
#include <remat/python/torch/parts/rules.h>
#include <remat/python/torch/replay/rerun.h>
#include <remat/runtime/driver/aliased_memory.h>
#include <remat/runtime/fusion/fused_part.h>

namespace remat::internal {

// It holds no tensor.
struct AtenSplitOp final : FusibleSplitOp {
  explicit AtenSplitOp(const AtenKernel& kernel);

  std::shared_ptr<const SplitOp> with_split(const Split& other) const override;

  // That operand's kind of tensor, on other bytes.
  at::Tensor operand_on(size_t operand, c10::Storage storage, const View& view) const;
  // For an operand that is no input.
  c10::Storage own_storage(size_t operand) const;
  torch::jit::Stack call(std::span<const at::Tensor> operands) const;
  // The split's results, or for an op that writes in place, what it wrote.
  Tensors run(std::span<const at::Tensor> operands) const;

  Onward onward;
  BareArguments arguments;
  Switches switches;
  c10::Device device;
  std::vector<Binding> bindings;
  std::vector<std::string> own_bytes;    // by operand: the storage of a small one that remat does not manage
  std::vector<size_t> result_positions;  // among all that it returns
  PartsRule::Check check = PartsRule::Check::kShape;
  // Each part runs the whole op, and so gets the whole's kernel; see compute.cc.
  bool keeps_true_shape = false;
};

// In its scope, ATen's functions go straight to their kernels, whatever modes the program has turned on.
class PlainAten {
 public:
  PlainAten();

 private:
  c10::impl::ForceDispatchKeyGuard keys_;
};

View view_of(const c10::TensorImpl& tensor);
at::Tensor tensor_on(c10::Storage storage, c10::ScalarType dtype, const View& view);
// It frees nothing.
c10::Storage storage_at(void* address, size_t bytes, c10::Device device);
c10::Storage new_storage(size_t bytes, c10::Device device);
// Use it within a kernel's phase.
AliasedMemory::Source pages_of(DeviceArena& arena);
// To copy and compare bits.
c10::ScalarType integer_dtype(size_t item_bytes);
// Both have the same sizes. Along a stride of 0 in `to`, it copies one element.
void copy_bits(const c10::Storage& from, View from_view, const c10::Storage& to, View to_view, size_t item_bytes);

}  // namespace remat::internal
