// What differs from one GPU to the next, and what follows from it.
#pragma once

#include <string>

namespace remat::internal {

struct Card {
  std::string name;
  int major = 0;  // of the compute capability
  int minor = 0;
  bool has_virtual_memory = false;  // some virtual GPUs do not

  // For products and convolutions. The library's own kernels convert in software where they must.
  bool has_bf16() const { return major >= 8; }
  void require_bf16(const char* op) const;
  // Throws if that major version of CUDA, or the library's kernels, cannot run here.
  void require_usable_with(int cuda_major) const;
};

// What the driver says, asked once and without making a CUDA context. A test may put an invented card in its place.
Card& card_at(int index);

}  // namespace remat::internal
