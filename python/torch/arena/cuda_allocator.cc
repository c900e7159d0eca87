// PyTorch's allocator for GPUs: the arena on one that has a budget, and its own otherwise.
#include <remat/python/torch/arena/device_arena.h>

#include <remat/python/torch/arena/cuda_history.h>
#include <remat/python/torch/arena/locks.h>

#include <c10/cuda/CUDACachingAllocator.h>

namespace remat::internal {
namespace {

namespace caching = c10::cuda::CUDACachingAllocator;

DeviceArena* active_arena(c10::DeviceIndex index) {
  DeviceArena* arena = DeviceArena::find({c10::kCUDA, index});
  return arena != nullptr && arena->is_active() ? arena : nullptr;
}

class CudaAllocator final : public caching::CUDAAllocator {
 public:
  CudaAllocator() : original_(*caching::get()) {
    caching::allocator.store(this);
    c10::SetAllocator(c10::kCUDA, this, UINT8_MAX);
  }

  CUDAAllocator& original() { return original_; }
  CudaHistory& history() { return history_; }

  c10::DataPtr allocate(size_t bytes) override {
    DeviceArena* arena = active_arena(c10::cuda::current_device());
    if (arena == nullptr) return original_.allocate(bytes);
    return bytes == 0 ? c10::DataPtr(nullptr, arena->device())
                      : owning_pointer(arena->allocate(bytes), arena->device());
  }
  void* raw_alloc(size_t bytes) override { return raw_alloc_with_stream(bytes, c10::cuda::getCurrentCUDAStream()); }
  void* raw_alloc_with_stream(size_t bytes, cudaStream_t stream) override {
    const c10::DeviceIndex index = c10::cuda::current_device();
    DeviceArena* arena = active_arena(index);
    if (arena == nullptr || bytes == 0) return original_.raw_alloc_with_stream(bytes, stream);
    const bool is_current = stream == c10::cuda::getCurrentCUDAStream(index).stream();
    if (is_current) return arena->allocate(bytes);
    return arena->allocate(bytes, c10::cuda::getStreamFromExternal(stream, index).unwrap());
  }
  void raw_delete(void* address) override {
    DeviceArena* arena = DeviceArena::containing(address);
    arena != nullptr ? arena->free(address) : original_.raw_delete(address);
  }
  c10::DeleterFnPtr raw_deleter() const override { return caching::raw_delete; }
  void copy_data(void* to, const void* from, size_t bytes) const override { original_.copy_data(to, from, bytes); }

  void recordStream(const c10::DataPtr& pointer, c10::cuda::CUDAStream stream) override {
    DeviceArena* arena = DeviceArena::containing(pointer.get());
    arena != nullptr ? arena->note_stream(pointer.get(), stream.unwrap()) : original_.recordStream(pointer, stream);
  }

  void emptyCache(c10::MempoolId_t pool) override {
    DeviceArena* arena = DeviceArena::find({c10::kCUDA, c10::cuda::current_device()});
    if (arena != nullptr && this_thread().has_op_lock) {
      // cuDNN's callers do this after they have timed its kernels.
      return only_with_state_lock([&] {
        if (Allocations* running = Allocations::of_this_thread(*arena)) running->is_unusual = true;
      });
    }
    original_.emptyCache(pool);
    if (arena != nullptr) arena->with_op_lock([&] { arena->release_unclaimed_pages(); });
  }

  // cudnn.benchmark asks this for the most workspace to try its kernels with. The fastest will ask for its own at every
  // step, so it should not take much that must be evicted. But the tensor cores' kernels may need to transpose all
  // their operands, and the others are several times slower. The trials make do with what they get.
  void cacheInfo(c10::DeviceIndex index, size_t* largest) override {
    DeviceArena* arena = active_arena(index);
    if (arena == nullptr) return original_.cacheInfo(index, largest);
    only_with_state_lock([&] {
      Engine& engine = arena->engine();
      size_t anchored_bytes = 0;
      for (const Value* value : engine.placed_values()) anchored_bytes += value->block->anchors > 0 ? value->bytes : 0;
      const size_t free_bytes = engine.is_over_budget() ? 0 : engine.arena().joinable_bytes();
      const size_t room =
          engine.is_over_budget() ? engine.room() - std::min(engine.room(), anchored_bytes) : free_bytes;
      *largest = std::max({engine.room() / 8, free_bytes / 2, std::min(2 * anchored_bytes, room)});
      if (Allocations* running = Allocations::of_this_thread(*arena)) {
        running->when_full = WhenFull::kLetLibraryChoose;
        running->is_unusual = true;
      }
    });
  }

  caching::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    caching::DeviceStats stats = original_.getDeviceStats(index);
    DeviceArena* arena = active_arena(index);
    if (arena == nullptr) return stats;
    return only_with_state_lock([&] {
      const auto set = [](c10::CachingAllocator::StatArray& by_pool, size_t now, size_t peak) {
        auto& all = by_pool[static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE)];
        all.current = static_cast<int64_t>(now);
        all.peak = static_cast<int64_t>(peak);
      };
      for (auto* bytes : {&stats.allocated_bytes, &stats.active_bytes, &stats.requested_bytes}) {
        set(*bytes, arena->used_bytes(), arena->peak_since_reset());
      }
      set(stats.reserved_bytes, arena->reserved_bytes(), std::max(arena->reserved_bytes(), arena->peak_since_reset()));
      return stats;
    });
  }
  void resetPeakStats(c10::DeviceIndex index) override {
    original_.resetPeakStats(index);
    if (DeviceArena* arena = active_arena(index)) arena->with_op_lock([&] { arena->reset_peak(); });
  }

  void beginAllocateToPool(c10::DeviceIndex index, c10::MempoolId_t pool,
                           std::function<bool(cudaStream_t)> filter) override {
    TORCH_CHECK(active_arena(index) == nullptr,
                "remat: memory pools cannot be used under a budget, since tensors move. Leave out "
                "mode=\"reduce-overhead\" or torch.cuda.use_mem_pool, or call remat.clear_budget() first.");
    original_.beginAllocateToPool(index, pool, std::move(filter));
  }
  caching::ShareableHandle shareIpcHandle(void* address) override {
    TORCH_CHECK(DeviceArena::containing(address) == nullptr,
                "remat: a GPU tensor that was made under a budget cannot be shared with another process. Send a copy "
                "on the CPU.");
    return original_.shareIpcHandle(address);
  }
  void enablePeerAccess(c10::DeviceIndex index, c10::DeviceIndex peer) override {
    original_.enablePeerAccess(index, peer);
    if (DeviceArena* arena = DeviceArena::find({c10::kCUDA, peer}))
      only_with_state_lock([&] { share_with_cuda_peer(arena->backend(), index); });
  }
  // CUDA's plain copy between GPUs knows only the memory of cudaMalloc.
  cudaError_t memcpyAsync(void* to, int to_index, const void* from, int from_index, size_t bytes, cudaStream_t stream,
                          bool has_peer_access) override {
    if (to_index != from_index && (DeviceArena::containing(to) != nullptr || DeviceArena::containing(from) != nullptr))
      return cudaMemcpyPeerAsync(to, to_index, from, from_index, bytes, stream);
    return original_.memcpyAsync(to, to_index, from, from_index, bytes, stream, has_peer_access);
  }

  void setMemoryFraction(double share, c10::DeviceIndex index) override {
    original_.setMemoryFraction(share, index);
    if (DeviceArena* arena = active_arena(index)) arena->with_op_lock([&] { arena->refit(); });
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    DeviceArena* arena = active_arena(index);
    const std::pair<size_t, size_t> of_card = original_.getMemoryInfo(index);
    return arena == nullptr ? of_card
                            : only_with_state_lock([&] { return arena->free_and_total_bytes(of_card.second); });
  }
  caching::SnapshotInfo snapshot(c10::MempoolId_t pool, bool with_traces) override {
    caching::SnapshotInfo snapshot = original_.snapshot(pool, with_traces);
    if (pool == c10::MempoolId_t{0, 0}) only_with_state_lock([&] { history_.add_to(snapshot, with_traces); });
    return snapshot;
  }
  void recordHistory(bool is_enabled, caching::CreateContextFn recorder, size_t most_entries,
                     caching::RecordContext when, bool clears, const std::vector<std::string>& skipped) override {
    original_.recordHistory(is_enabled, recorder, most_entries, when, clears, skipped);
    only_with_state_lock([&] {
      if (clears) history_.clear();
      is_enabled ? history_.start(when == caching::RecordContext::NEVER ? nullptr : recorder, most_entries)
                 : history_.stop();
    });
  }
  void* getBaseAllocation(void* address, size_t* bytes) override {
    TORCH_CHECK(DeviceArena::containing(address) == nullptr, "remat: memory under a budget has no base allocation");
    return original_.getBaseAllocation(address, bytes);
  }

  // The rest concerns PyTorch's own memory alone.
  void init(int count) override { original_.init(count); }
  bool initialized() override { return original_.initialized(); }
  std::string name() override { return original_.name(); }
  double getMemoryFraction(c10::DeviceIndex index) override { return original_.getMemoryFraction(index); }
  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(c10::DeviceIndex index) override {
    return original_.getExpandableSegmentSizes(index);
  }
  void enable(bool is_enabled) override { original_.enable(is_enabled); }
  bool isEnabled() const override { return original_.isEnabled(); }
  void resetAccumulatedStats(c10::DeviceIndex index) override { original_.resetAccumulatedStats(index); }
  void endAllocateToPool(c10::DeviceIndex index, c10::MempoolId_t pool) override {
    original_.endAllocateToPool(index, pool);
  }
  void releasePool(c10::DeviceIndex index, c10::MempoolId_t pool) override { original_.releasePool(index, pool); }
  int getPoolUseCount(c10::DeviceIndex index, c10::MempoolId_t pool) override {
    return original_.getPoolUseCount(index, pool);
  }
  void createOrIncrefPool(c10::DeviceIndex index, c10::MempoolId_t pool,
                          std::shared_ptr<CUDAAllocator> source) override {
    original_.createOrIncrefPool(index, pool, std::move(source));
  }
  void setUseOnOOM(c10::DeviceIndex index, c10::MempoolId_t pool, bool use) override {
    original_.setUseOnOOM(index, pool, use);
  }
  void setNoSplit(c10::DeviceIndex index, c10::MempoolId_t pool) override { original_.setNoSplit(index, pool); }
  bool checkPoolLiveAllocations(c10::DeviceIndex index, c10::MempoolId_t pool,
                                const std::unordered_set<void*>& expected) override {
    return original_.checkPoolLiveAllocations(index, pool, expected);
  }
  std::shared_ptr<void> getIpcDevPtr(std::string handle) override { return original_.getIpcDevPtr(std::move(handle)); }
  bool isHistoryEnabled() override { return original_.isHistoryEnabled(); }
  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
    original_.attachOutOfMemoryObserver(std::move(observer));
  }
  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override {
    original_.attachAllocatorTraceTracker(std::move(tracker));
  }
  std::shared_ptr<caching::AllocatorState> getCheckpointState(c10::DeviceIndex index, c10::MempoolId_t pool) override {
    return original_.getCheckpointState(index, pool);
  }
  caching::CheckpointDelta setCheckpointPoolState(c10::DeviceIndex index,
                                                  std::shared_ptr<caching::AllocatorState> state) override {
    return original_.setCheckpointPoolState(index, std::move(state));
  }
#ifdef REMAT_TORCH_HAS_OOM_REJECTION
  void attachOomRejectionObserver(caching::OomRejectionObserver observer) override {
    original_.attachOomRejectionObserver(std::move(observer));
  }
#endif
#ifdef REMAT_TORCH_MARKS_CAPTURES
  void markCaptureBegin(c10::DeviceIndex index) override { original_.markCaptureBegin(index); }
  void markCaptureEnd(c10::DeviceIndex index) override { original_.markCaptureEnd(index); }
#endif

 private:
  CUDAAllocator& original_;
  CudaHistory history_;
};

CudaAllocator& installed_cuda_allocator() {
  static auto* const instance = new CudaAllocator;
  return *instance;
}

}  // namespace

c10::Allocator& cuda_allocator() { return installed_cuda_allocator(); }

size_t external_cuda_bytes(c10::DeviceIndex index, bool reserved) {
  const caching::DeviceStats stats = installed_cuda_allocator().original().getDeviceStats(index);
  const auto all = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
  return static_cast<size_t>((reserved ? stats.reserved_bytes : stats.allocated_bytes)[all].current);
}

std::optional<size_t> cuda_memory_cap(c10::DeviceIndex index) {
  const double share = installed_cuda_allocator().original().getMemoryFraction(index);
  if (share >= 1) return std::nullopt;
  return static_cast<size_t>(share *
                             static_cast<double>(installed_cuda_allocator().original().getMemoryInfo(index).second));
}

void add_to_cuda_snapshots(DeviceArena& arena) { installed_cuda_allocator().history().follow(arena); }

void empty_external_cuda_cache() { installed_cuda_allocator().original().emptyCache(); }

}  // namespace remat::internal
