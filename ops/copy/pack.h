// Copies many dense tensors into one and back, byte for byte and in few launches.
#pragma once

#include <remat/runtime/tensor/executor.h>

namespace remat::internal {

// Where tensors of these sizes lie in a pack, in bytes; and last, where it ends. Each is aligned for vector loads.
std::vector<size_t> offsets_in_pack(const std::vector<size_t>& bytes);

// A vector of this dtype, with no lineage. The gaps hold zeros, as do the places of undefined tensors. At least one
// must be defined.
Tensor pack(TensorList tensors, const std::vector<size_t>& offsets, DType dtype);
void unpack(const Tensor& packed, const std::vector<size_t>& offsets, TensorList tensors);

}  // namespace remat::internal
