// PyTorch's allocator for the CPU: the arena while there is a budget, and its own otherwise.
#include <remat/python/torch/arena/device_arena.h>

#include <remat/python/torch/arena/locks.h>

#include <c10/core/CPUAllocator.h>

namespace remat::internal {
namespace {

// PyTorch wraps each Python number in a tensor. A block for each would cost more than most ops.
constexpr size_t kLargestScalar = 16;

class CpuAllocator final : public c10::Allocator {
 public:
  CpuAllocator() {
    original = c10::GetCPUAllocator();
    c10::SetCPUAllocator(this, UINT8_MAX);
  }

  c10::DataPtr allocate(size_t bytes) override {
    DeviceArena* arena = DeviceArena::find(c10::kCPU);
    if (bytes <= kLargestScalar || !arena->is_active() || this_thread().has_state_lock)
      return original->allocate(bytes);
    return owning_pointer(arena->allocate(bytes), c10::kCPU);
  }

  // oneDNN frees by address alone.
  c10::DeleterFnPtr raw_deleter() const override {
    return [](void* address) {
      DeviceArena* arena = DeviceArena::containing(address);
      arena != nullptr ? arena->free(address) : original->raw_deallocate(address);
    };
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

 private:
  static inline c10::Allocator* original = nullptr;
};

}  // namespace

c10::Allocator& cpu_allocator() {
  static auto* const instance = new CpuAllocator;
  return *instance;
}

}  // namespace remat::internal
