#include <remat/python/torch/arena/checksum.h>

#include <remat/python/torch/arena/device_arena.h>

#include <absl/hash/hash.h>

#include <string_view>

namespace remat::internal {

Checksum::Checksum(DeviceArena& arena, const void* address, size_t bytes) : arena_(arena), bytes_(bytes) {
  if constexpr (REMAT_TORCH_CUDA) {
    if (arena.device().is_cuda()) on_gpu_ = start_cuda_checksum(arena, address, bytes);
  }
  if (on_gpu_ == nullptr) value_ = absl::Hash<std::string_view>()({static_cast<const char*>(address), bytes});
}

Checksum::~Checksum() {
  if constexpr (REMAT_TORCH_CUDA) {
    if (on_gpu_ != nullptr) give_back_cuda_checksum(arena_, on_gpu_);
  }
}

uint64_t Checksum::value() {
  if (on_gpu_ != nullptr) {
    arena_.backend().download(reinterpret_cast<std::byte*>(&value_), reinterpret_cast<const std::byte*>(on_gpu_),
                              sizeof(value_));
  }
  return value_;
}

bool Checksum::still_holds_for(const void* address) { return Checksum(arena_, address, bytes_).value() == value(); }

}  // namespace remat::internal
