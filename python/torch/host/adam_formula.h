// Adam on the host's cores, with the bits of PyTorch's CUDA kernel for aten::_fused_adamw_, as its machine code for
// Hopper computes them. With no weight decay, those are the bits of aten::_fused_adam_ too.
#pragma once

#include <c10/core/ScalarType.h>

#include <cstddef>
#include <cstdint>
#include <span>

namespace remat::internal {

struct AdamSettings {
  c10::ScalarType dtype;  // of all four operands: Float, BFloat16 or Half
  float lr, beta1, beta2, weight_decay, eps;
  bool maximizes;
};

// No operands may overlap.
struct AdamItem {
  std::byte* parameter;
  const std::byte* grad;
  std::byte* mean;
  std::byte* square;
  int64_t count;
  // at::pow(beta, steps) on the GPU, whose powf rounds differently from the host's.
  float beta1_power, beta2_power;
};

// Makes no CUDA call and takes no lock of PyTorch's or Python's, so a CUDA host function may call it.
void update_on_host(const AdamSettings& settings, std::span<const AdamItem> items, int threads) noexcept;

}  // namespace remat::internal
