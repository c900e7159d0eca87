#include <remat/device/cuda/staging.h>

#include <remat/allocator/arena.h>

#include <algorithm>
#include <cstring>

namespace remat::internal {

void Staging::upload(std::byte* to, const std::byte* host, size_t bytes, cudaStream_t stream) {
  for (size_t done = 0; done < bytes;) {
    Slot& slot = slots_[current_];
    if (!slot.memory) {
      slot.drained = make_event(cudaEventDisableTiming);
      slot.memory = create_owned<PinnedMemory>("cudaHostAlloc", cudaHostAlloc, kSlotBytes, 0U);
    }
    if (slot.used == 0) check(cudaEventSynchronize(slot.drained.get()), "waiting for an upload");
    const size_t part = std::min(bytes - done, kSlotBytes - slot.used);
    std::byte* pinned = static_cast<std::byte*>(slot.memory.get()) + slot.used;
    std::memcpy(pinned, host + done, part);
    check(cudaMemcpyAsync(to + done, pinned, part, cudaMemcpyHostToDevice, stream), "copying to the GPU");
    done += part;
    slot.used += align_up(part);
    if (slot.used == kSlotBytes) {
      check(cudaEventRecord(slot.drained.get(), stream), "cudaEventRecord");
      slot.used = 0;
      current_ = (current_ + 1) % slots_.size();
    }
  }
}

}  // namespace remat::internal
