#include <remat/python/torch/arena/cuda_history.h>

#include <remat/python/torch/arena/device_arena.h>

namespace remat::internal {

void CudaHistory::start(c10::CachingDeviceAllocator::CreateContextFn make_context, size_t most_entries) {
  is_on_ = true;
  make_context_ = make_context;
  most_entries_ = most_entries;
  for (DeviceArena* arena : arenas_) connect(*arena);
}

void CudaHistory::stop() {
  is_on_ = false;
  entries_.clear();
  contexts_.clear();
  for (DeviceArena* arena : arenas_) connect(*arena);
}

void CudaHistory::follow(DeviceArena& arena) { connect(*arenas_.emplace_back(&arena)); }

void CudaHistory::connect(DeviceArena& arena) {
  arena.events().listener = nullptr;
  if (is_on_) arena.events().listener = [this, &arena](std::byte* at, int64_t bytes) { record(arena, at, bytes); };
}

void CudaHistory::record(DeviceArena& arena, std::byte* address, int64_t bytes) {
  const std::shared_ptr<c10::GatheredContext> context = make_context_ != nullptr ? make_context_() : nullptr;
  bytes > 0 ? void(contexts_[address] = context) : void(contexts_.erase(address));
  const auto add = [&](TraceEntry::Action action) {
    TraceEntry& entry = entries_.emplace_back(action, arena.device().index(), reinterpret_cast<size_t>(address),
                                              static_cast<size_t>(std::abs(bytes)), arena.backend().native_stream(),
                                              c10::MempoolId_t{0, 0}, 0, context);
    entry.time_.t_ = c10::getTime() / 1000;
    if (entries_.size() > most_entries_) entries_.pop_front();
  };
  add(bytes > 0 ? TraceEntry::ALLOC : TraceEntry::FREE_REQUESTED);
  if (bytes < 0) add(TraceEntry::FREE_COMPLETED);
}

void CudaHistory::add_to(c10::cuda::CUDACachingAllocator::SnapshotInfo& snapshot, bool with_traces) const {
  for (DeviceArena* arena : arenas_) {
    const Arena& blocks = arena->engine().arena();
    if (!arena->is_active() && blocks.used_bytes() == 0) continue;
    c10::CachingDeviceAllocator::SegmentInfo& segment = snapshot.segments.emplace_back();
    segment.device = arena->device().index();
    segment.address = reinterpret_cast<size_t>(arena->address(0));
    segment.total_size = blocks.capacity();
    segment.requested_size = segment.allocated_size = segment.active_size = blocks.used_bytes();
    segment.stream = arena->backend().native_stream();
    segment.is_large = segment.is_expandable = true;
    for (const Block* block = blocks.lowest(); block != nullptr; block = block->above) {
      c10::CachingDeviceAllocator::BlockInfo& info = segment.blocks.emplace_back();
      info.size = block->bytes;
      if (block->is_hole()) continue;
      info.requested_size = block->bytes;
      info.allocated = info.active = true;
      const auto context = contexts_.find(arena->address(block->offset));
      if (context != contexts_.end()) info.context_when_allocated = context->second;
    }
  }
  if (!with_traces) return;
  for (const TraceEntry& entry : entries_) {
    const auto gpu = static_cast<size_t>(static_cast<uint8_t>(entry.device_));
    if (gpu < snapshot.device_traces.size()) snapshot.device_traces[gpu].push_back(entry);
  }
  for (std::vector<TraceEntry>& trace : snapshot.device_traces)
    std::ranges::stable_sort(trace, {}, [](const TraceEntry& entry) { return entry.time_.t_; });
}

}  // namespace remat::internal
