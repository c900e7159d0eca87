// An arena's part in torch.cuda.memory._snapshot(), and in the history that _record_memory_history() starts.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <c10/cuda/CUDACachingAllocator.h>

#include <deque>

namespace remat::internal {

class DeviceArena;

// Each call needs the state lock.
class CudaHistory {
 public:
  // With a null `make_context` there are no tracebacks.
  void start(c10::CachingDeviceAllocator::CreateContextFn make_context, size_t most_entries);
  void stop();
  void clear() { entries_.clear(); }
  // It follows the arena from now on, whenever it is started.
  void follow(DeviceArena& arena);
  void add_to(c10::cuda::CUDACachingAllocator::SnapshotInfo& snapshot, bool with_traces) const;

 private:
  using TraceEntry = c10::CachingDeviceAllocator::TraceEntry;

  void connect(DeviceArena& arena);
  void record(DeviceArena& arena, std::byte* address, int64_t bytes);

  std::vector<DeviceArena*> arenas_;
  bool is_on_ = false;
  c10::CachingDeviceAllocator::CreateContextFn make_context_ = nullptr;
  size_t most_entries_ = 0;
  std::deque<TraceEntry> entries_;
  absl::flat_hash_map<const std::byte*, std::shared_ptr<c10::GatheredContext>> contexts_;  // of the blocks
};

}  // namespace remat::internal
