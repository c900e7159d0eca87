// Tensor.item(), and `if tensor:`, beside sends to the host.
//
// PyTorch reads the element by a copy, and a GPU does not start that before all the sends that it has been given. Those
// can take a tenth of a second, in which the program launches nothing. So a kernel writes the element to pinned memory.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace remat::internal {

// For use within the op's own run. Nothing if PyTorch's way is as good.
std::optional<c10::Scalar> read_item_beside_sends(const at::Tensor& tensor);

}  // namespace remat::internal
