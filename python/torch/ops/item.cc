#include <remat/python/torch/ops/item.h>

#include <remat/python/torch/arena/device_arena.h>

#include <ATen/ops/bitwise_or.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

namespace remat::internal {

std::optional<c10::Scalar> read_item_beside_sends(const at::Tensor& tensor) {
  if (!tensor.is_cuda() || !this_thread().has_op_lock || !is_plain(*tensor.unsafeGetTensorImpl()) ||
      tensor.numel() == 0 || tensor.is_conj() || tensor.is_neg() || tensor.is_quantized())
    return std::nullopt;
  DeviceArena* arena = DeviceArena::find(tensor.device());
  if (arena == nullptr || !only_with_state_lock([&] { return arena->engine().is_streaming(); })) return std::nullopt;

  const at::Tensor pinned = at::empty({}, tensor.options().device(c10::kCPU).pinned_memory(true));
  const auto bytes_on_gpu = [&](const at::Tensor& each) {
    return at::for_blob(const_cast<void*>(each.const_data_ptr()), {tensor.element_size()})
        .options(tensor.options().dtype(c10::kByte))
        .target_device(tensor.device())
        .make_tensor();
  };
  const at::Tensor from = bytes_on_gpu(tensor);
  at::Tensor to = bytes_on_gpu(pinned);
  at::bitwise_or_out(to, from, from);  // copy_ would be a copy again
  c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStream(tensor.device()).synchronize();
  return pinned.item();
}

}  // namespace remat::internal
