// Lets the host's processor take parts of an op on lists of tensors, where it can give the GPU's bits.
#pragma once

#include <remat/python/torch/ops/kernel.h>

#include <ATen/core/function_schema.h>
#include <absl/functional/function_ref.h>

#include <functional>
#include <optional>

namespace remat::internal {

struct HostOp {
  // For the positions [first, end) of the op's lists.
  std::function<std::unique_ptr<HostKernel>(size_t first, size_t end)> part;
  // Whether each position should be a part. Then a later write follows only the parts of its own tensors.
  bool goes_singly = false;
};

struct ListCall {
  const c10::FunctionSchema& schema;
  std::span<const c10::IValue> arguments;
  // Runs the op on other arguments, at once.
  absl::FunctionRef<void(std::span<const c10::IValue>)> run;
};

// Nothing if the host cannot take it. This runs a few small ops, so the thread must not hold the op lock.
std::optional<HostOp> host_op_for(const ListCall& call);

// ---- The ops, each in a file of its own, and what they share.

std::optional<HostOp> fused_adam_on_host(const ListCall& call);
std::optional<HostOp> scaling_on_host(const ListCall& call);

// The type of all the tensors in these lists, if they are dense, on a GPU, and of one type that the host knows.
std::optional<c10::ScalarType> common_format(std::span<const c10::IValue> lists);

// Another release of PyTorch, or another card, may have another formula. So the first call of each kind is tried on
// both processors, with samples in its first `lists` arguments. `set_up` sets the others, and returns the host's
// kernel. Calls are of one kind if they have the same op, card, type and `variant`.
bool gives_the_same_bits(const ListCall& call, size_t lists, int variant,
                         absl::FunctionRef<std::unique_ptr<HostKernel>(std::span<c10::IValue>)> set_up);

// Shares the tensors' elements among threads, in chunks. It makes no CUDA call and takes no lock of PyTorch's or
// Python's, so a CUDA host function may call it.
void for_each_chunk(std::span<const HostKernel::Bytes> tensors, int threads,
                    absl::FunctionRef<void(size_t tensor, int64_t begin, int count)> run) noexcept;

}  // namespace remat::internal
