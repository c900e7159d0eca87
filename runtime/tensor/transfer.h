// Byte-for-byte copies between the host and devices. The tensors are dense, and nothing here records gradients.
#pragma once

#include <remat/runtime/tensor/executor.h>

namespace remat::internal {

// The tensor's context is locked, and the address holds until its next call that can allocate. A tensor to be written
// is new, or has been made writable.
std::byte* first_element(const Tensor& tensor, Access access);

// The result has no lineage. `host` holds spec.bytes(), in the spec's memory order.
Tensor upload(Device device, const Spec& spec, const void* host);
// The same from pieces of equal size, which are laid end to end.
Tensor upload_pieces(Device device, const Spec& spec, std::span<const void* const> pieces);
void download(const Tensor& tensor, void* host);

// A copy on another device, with the same strides and no lineage.
Tensor transfer(const Tensor& source, Device device);

// Overwrites each target with its source, which is a CPU tensor of the same dtype and layout. If memory runs out, no
// target has changed.
void overwrite_all(TensorList targets, TensorList sources);
// Takes whatever memory overwriting the targets needs, so that they can then be overwritten one by one.
void make_overwritable(TensorList targets);

}  // namespace remat::internal
