#include <remat/python/torch/arena/device_arena.h>

#include <remat/base/check.h>
#include <remat/python/torch/arena/locks.h>
#include <remat/python/torch/ops/custom_op.h>
#include <remat/python/torch/ops/origins.h>
#include <remat/python/torch/storage/managed_storage.h>

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace remat::internal {
namespace {

// The CPU's, then each GPU's. They are never destroyed, since tensors are freed until the process ends.
constexpr size_t kMostArenas = 65;
std::array<std::atomic<DeviceArena*>, kMostArenas> arenas{};
std::atomic<size_t> arenas_end = 0;

size_t position_of(c10::Device device) { return device.is_cpu() ? 0 : static_cast<size_t>(device.index()) + 1; }

c10::Stream stream_on(c10::Device device) {
  if (device.is_cpu()) return c10::Stream(c10::Stream::DEFAULT, device);
  return c10::impl::getDeviceGuardImpl(device.type())->getStream(device);
}

std::unique_ptr<Backend> backend_for(c10::Device device, size_t first_budget) {
  if (device.is_cpu()) return make_cpu_backend(first_budget);
  if constexpr (REMAT_TORCH_CUDA) return make_torch_cuda_backend(device.index());
  fail("this PyTorch has no CUDA; give device=\"cpu\"");
}

void make_wait(c10::Stream waiting, c10::Stream awaited) {
  c10::Event event(awaited.device_type());
  event.record(awaited);
  event.block(waiting);
}

}  // namespace

c10::Allocator& allocator_for(c10::Device device) {
  if constexpr (REMAT_TORCH_CUDA) {
    if (device.is_cuda()) return cuda_allocator();
  }
  return cpu_allocator();
}

c10::DataPtr owning_pointer(void* address, c10::Device device) {
  return {address, address, allocator_for(device).raw_deleter(), device};
}

ExternalValue::ExternalValue(DeviceArena& home, c10::Storage bytes)
    : arena(home), storage(std::move(bytes)), value(home.engine().add_external("parameters")) {
  arena.labels()[*value].kind = MemoryKind::kWeights;
}

ExternalValue::~ExternalValue() {
  with_state_lock([&](bool has_op_lock) { arena.release(value, has_op_lock); });
}

DeviceArena::DeviceArena(c10::Device device, size_t first_budget)
    : Driver(backend_for(device, first_budget), {.is_cuda = device.is_cuda(), .has_lineage = true}, 0),
      device_(device),
      main_stream_(stream_on(device)) {
  note_addresses();
}

void DeviceArena::note_addresses() {
  base_ = backend().base();
  if constexpr (REMAT_TORCH_CUDA) {
    if (device_.is_cuda()) return address_count_.store(cuda_address_count(backend()));
  }
  address_count_ = backend().default_capacity();
}

// A card with no virtual memory management gets its addresses with its memory.
void DeviceArena::commit(size_t offset, size_t bytes) {
  Driver::commit(offset, bytes);
  if (base_.load(std::memory_order_relaxed) == nullptr) note_addresses();
}

DeviceArena* DeviceArena::find(c10::Device device) {
  if (!device.is_cpu() && !device.is_cuda()) return nullptr;
  const size_t position = position_of(device);
  return position < kMostArenas ? arenas[position].load(std::memory_order_acquire) : nullptr;
}

DeviceArena& DeviceArena::of(c10::Device device, size_t first_budget) {
  if (DeviceArena* known = find(device)) return *known;
  const size_t position = position_of(device);
  require((device.is_cpu() || (device.is_cuda() && device.has_index())) && position < kMostArenas,
          "remat works on cpu and cuda, not on ", device);
  auto* arena = new DeviceArena(device.is_cpu() ? c10::Device(c10::kCPU) : device, first_budget);
  if (arenas_end == 0) {
    lock_around_fork([] {
      for (DeviceArena* each : arenas) {
        if (each != nullptr) each->stop_in_child();
      }
    });
  }
  arenas[position] = arena;
  arenas_end = std::max(arenas_end.load(), position + 1);
  allocator_for(device);
  if constexpr (REMAT_TORCH_CUDA) {
    if (device.is_cuda()) add_to_cuda_snapshots(*arena);
  }
  return *arena;
}

DeviceArena* DeviceArena::containing(const void* address) {
  for (size_t position = 0; position < arenas_end.load(std::memory_order_acquire); ++position) {
    DeviceArena* arena = arenas[position].load(std::memory_order_acquire);
    if (arena == nullptr) continue;
    const uintptr_t offset = reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(arena->address(0));
    if (offset < arena->address_count_.load(std::memory_order_relaxed)) return arena;
  }
  const Substitute* substitute = this_thread().substitute;
  return substitute != nullptr ? substitute->owner_of(address) : nullptr;
}

void* DeviceArena::allocate(size_t bytes, std::optional<c10::Stream> stream) {
  if (Substitute* substitute = this_thread().substitute) {
    if (void* address = substitute->allocate(bytes)) return address;
  }
  if (!stream) stream = current_stream();
  const bool is_outside_kernels = !is_within_remat();
  bool is_for_pytorch = !this_thread().has_op_lock;  // otherwise the op lock's holder translates the error
  try {
    return with_state_lock([&](bool has_op_lock) {
      Allocations* own = has_op_lock ? nullptr : Allocations::of_this_thread(*this);
      if (own == nullptr || *stream != main_stream_)
        return place_escaped(bytes, has_op_lock, *stream, is_outside_kernels);
      is_for_pytorch = own->when_full == WhenFull::kLetLibraryChoose;
      return own->allocate(bytes);
    });
  } catch (const OutOfMemory& error) {
    if (!is_for_pytorch) throw;
    throw_for_pytorch(error);
  }
}

void* DeviceArena::place_escaped(size_t bytes, bool has_op_lock, c10::Stream stream, bool is_outside_kernels) {
  if (has_op_lock) current_origin() = origin_of_next_op();
  if (has_op_lock && bytes > engine().room()) take_over_freed_memory();
  if (has_op_lock) fuser().settle({}, {}, block_bytes(bytes));  // while this block does not yet split the free room
  Value* value = has_op_lock ? engine().allocate(bytes, kAllocatedDirectly)
                             : engine().allocate_inside(bytes, kAllocatedDirectly, PlacementHint::kWithLasting);
  EscapedBlock& block = add_escaped(value);
  block.is_unread = !has_op_lock;
  if (is_outside_kernels) block.context = this_thread().context;
  if (stream != main_stream_) {
    catch_up(stream);  // the block's last owner may still be at work
    block.side_streams.push_back(stream);
  }
  return address_of(*value);
}

void DeviceArena::free(void* address) {
  with_state_lock([&](bool has_op_lock) {
    Allocations* running = Allocations::of_any_thread(*this);
    if (running == nullptr || !running->free(address)) free_escaped(address, has_op_lock);
  });
}

void DeviceArena::free_escaped(void* address, bool has_op_lock) {
  const auto entry = escaped_.extract(address);
  if (entry.empty()) return;
  const EscapedBlock& block = entry.mapped();
  if (block.shadow != nullptr) block.shadow->give_back();
  for (const c10::Stream stream : block.side_streams) {
    try {
      make_wait(main_stream_, stream);
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): this is a destructor, and CUDA may have shut down
    }
  }
  if (block.value == nullptr) {
    bytes_above_capacity_ -= block.bytes;
    has_stale_capacity_ = true;
    return;
  }
  if (block.is_unread && KernelPhase::is_on_any_thread()) return engine().release_inside(block.value);
  engine().unanchor(block.value);  // recipes may still read it
  release(block.value, has_op_lock);
}

void DeviceArena::release(Value* value, bool has_op_lock) {
  has_op_lock ? fuser().release(value) : release_later(*this, value);
}

void DeviceArena::note_stream(const void* address, c10::Stream stream) {
  if (stream == main_stream_) return;
  only_with_state_lock([&] {
    EscapedBlock* block = find_escaped(address);
    if (block == nullptr) return note_stream_in_custom_op(address, stream);
    std::vector<c10::Stream>& streams = block->side_streams;
    if (std::find(streams.begin(), streams.end(), stream) == streams.end()) streams.push_back(stream);
  });
}

EscapedBlock& DeviceArena::add_escaped(Value* value) {
  engine().anchor(value);
  labels()[*value].holder = nullptr;
  return escaped_[address_of(*value)] = {value, value->bytes};
}

EscapedBlock* DeviceArena::find_escaped(const void* address) {
  const auto found = escaped_.find(address);
  return found == escaped_.end() ? nullptr : &found->second;
}

Value* DeviceArena::take_escaped(const void* address) {
  const auto entry = escaped_.extract(address);
  if (entry.mapped().shadow != nullptr) entry.mapped().shadow->give_back();
  engine().unanchor(entry.mapped().value);
  return entry.mapped().value;
}

Value* DeviceArena::unmanaged_value(c10::StorageImpl& storage) {
  if (EscapedBlock* block = find_escaped(storage._mutable_data_ptr_no_checks().get());
      block != nullptr && block->value != nullptr) {
    block->is_unread = false;
    return block->value;
  }
  const auto found = external_weights_.find(&storage);
  const std::shared_ptr<ExternalValue> external_value =
      found == external_weights_.end() ? nullptr : found->second.external_value.lock();
  if (!external_value) return nullptr;
  destroy_later(external_value);  // so that its value lasts until the op lock is released
  return external_value->value;
}

void DeviceArena::mark_as_weights(const c10::Storage& external) {
  if (external_weights_.size() >= sweep_at_) {
    absl::erase_if(external_weights_, [](const auto& entry) { return entry.second.storage.expired(); });
    sweep_at_ = 2 * external_weights_.size() + 64;
  }
  if (is_weights(*external.unsafeGetStorageImpl())) return;
  external_weights_.emplace(external.unsafeGetStorageImpl(), ExternalWeights{external.getWeakStorageImpl()});
}

std::shared_ptr<ExternalValue> DeviceArena::external_value_for(const c10::Storage& external) {
  const auto found = external_weights_.find(external.unsafeGetStorageImpl());
  if (found == external_weights_.end()) return nullptr;
  std::shared_ptr<ExternalValue> external_value = found->second.external_value.lock();
  if (!external_value) found->second.external_value = external_value = std::make_shared<ExternalValue>(*this, external);
  return external_value;
}

void DeviceArena::end_checked_lineage() {
  if (!has_checked_lineage) return;
  std::vector<Value*> weights;
  for (const auto& [address, block] : escaped_) {
    if (block.value != nullptr && block.value->readers != nullptr) weights.push_back(block.value);
  }
  for (const auto& [storage, external] : external_weights_) {
    if (const std::shared_ptr<ExternalValue> external_value = external.external_value.lock())
      weights.push_back(external_value->value);
  }
  has_checked_lineage = !engine().try_to_end_lineage_from(weights, engine().arena().capacity() / 4);
}

void DeviceArena::end_checked_lineage_with_backward() {
  if (has_checked_lineage && current_origin().pass == Pass::kBackward)
    when_backward_ends(this, [this] { with_op_lock([&] { end_checked_lineage(); }); });
}

c10::Stream DeviceArena::current_stream() const { return device_.is_cpu() ? main_stream_ : stream_on(device_); }

void DeviceArena::catch_up(c10::Stream stream) {
  // With no budget a CUDA graph may be under capture, and nothing in the arena moves by itself.
  if (stream != main_stream_ && is_active()) make_wait(stream, main_stream_);
}

void DeviceArena::finish_own_work() {
  const Counters& counters = engine().counters();
  const uint64_t work = counters.recomputations + counters.moves + counters.reloaded_bytes + counters.late_writes;
  if (std::exchange(finished_work_, work) != work) backend().wait();
}

void DeviceArena::evict_if_stressed() {
  if (!is_stressed) return;
  engine().evict_all();
  engine().restart_guard();  // this work says nothing of the budget
}

void DeviceArena::discard(size_t offset, size_t bytes) {
  if (is_stressed) poison(offset, bytes);
}

void DeviceArena::on_hand_over(const Value& from, const Value& to) {
  point_holder(from, nullptr);
  point_holder(to, address_of(to));
}

ManagedStorage* DeviceArena::holder_of(const Value& value) {
  const Shaped* holder = value.live ? labels()[value].holder : nullptr;
  return const_cast<ManagedStorage*>(static_cast<const ManagedStorage*>(holder));
}

void DeviceArena::point_holder(const Value& value, std::byte* address) {
  if (ManagedStorage* holder = holder_of(value)) holder->follow(address);
}

}  // namespace remat::internal
