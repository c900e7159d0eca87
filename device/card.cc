#include <remat/device/card.h>

#include <remat/base/check.h>

namespace remat::internal {

void Card::require_bf16(const char* op) const {
  require(has_bf16(), op, ": bfloat16 needs a GPU of compute capability 8.0 or later, and the ", name, " has ", major,
          ".", minor,
          "; use AutocastGuard(kFloat16) with a GradScaler, or float32 (cuda::is_bf16_supported() tells which)");
}

void Card::require_usable_with(int cuda_major) const {
  const std::string subject = concat("cannot use the ", name, ", of compute capability ", major, ".", minor, ": ");
  require(major >= 7, subject, "remat needs 7.0 or later; cpu+remat needs no GPU");
  require(major > 7 || minor >= 5 || cuda_major < 13, subject, "this build is for CUDA ", cuda_major,
          ", which needs 7.5 or later; rebuild with CUDA 12 and a cuDNN from 9.0 to 9.10, or use cpu+remat");
}

}  // namespace remat::internal
