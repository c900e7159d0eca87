#include <remat/python/torch/storage/managed_storage.h>

#include <remat/python/torch/arena/device_arena.h>
#include <remat/python/torch/storage/exposure.h>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <c10/core/impl/COWDeleter.h>

#include <bit>
#include <cstring>
#include <deque>

namespace remat::internal {
namespace {

template <class Storage>
constexpr bool kHasMaterializer = requires(Storage& storage) {
  storage.set_materializer(nullptr);
};

// Before PyTorch 2.13 the only trap is copy-on-write. All storages pose as sharers of this one context, and give it up
// without counting. PyTorch counts one down when it springs a trap, and the trap counts it up again.
c10::impl::cow::COWDeleterContext* shared_context() {
  static auto* const context = [] {
    auto* made = new c10::impl::cow::COWDeleterContext({nullptr, [](void* /*nothing*/) {}});
    for (int thread = 0; thread < 4096; ++thread) made->increment_refcount();
    return made;
  }();
  return context;
}

void expose_to_unknown_code(c10::StorageImpl* storage) { expose(*storage, Taker::kUnknownCode, kBehindPointer); }

template <class Storage>
void set_trap_in(Storage& storage, std::byte* address) {
  if constexpr (kHasMaterializer<Storage>) {
    storage.set_data_ptr_noswap({address, storage.device()});
    storage.set_materializer(expose_to_unknown_code);
  } else {
    storage._mutable_data_ptr_no_checks().release_context();
    storage.set_data_ptr_noswap({address, shared_context(), c10::impl::cow::cow_deleter, storage.device()});
  }
}

// These are used again and never destroyed, so of() is safe while another thread lets the storage go.
std::deque<ManagedStorage*>& idle() {
  static auto* const all = new std::deque<ManagedStorage*>;
  return *all;
}

}  // namespace

// Nothing else tells when a storage with a trap in it is destroyed. Tensors, Python objects and torch.load's tables all
// point to a storage, so it cannot be swapped for another. Instead it changes its class where it stands: this one adds
// no data, so under the Itanium ABI the two differ only in their first word, the pointer to the virtual table.
class ManagedStorage::Tracked final : public c10::StorageImpl {
 public:
  static void convert(c10::StorageImpl& storage) {
    static_assert(sizeof(Tracked) == sizeof(c10::StorageImpl));
    static const auto* const model = new Tracked;
    std::memcpy(static_cast<void*>(&storage), static_cast<const void*>(model), sizeof(void*));
  }

  Tracked(const Tracked&) = delete;
  Tracked& operator=(const Tracked&) = delete;
  ~Tracked() override { Tracked::release_resources(); }

  void release_resources() override {
    if (ManagedStorage* managed = of(this)) {
      with_state_lock([&](bool has_op_lock) {
        if (!managed->is_open()) managed->clear_trap();
        DeviceArena& arena = managed->arena();
        arena.release(managed->detach(), has_op_lock);
      });
    }
    StorageImpl::release_resources();
  }

 private:
  Tracked() : StorageImpl({}, 0, c10::DataPtr(), nullptr, false) {}
};

const std::type_info& ManagedStorage::kTrackedType = typeid(Tracked);

std::string shape_text(c10::ScalarType dtype, c10::IntArrayRef sizes) {
  return absl::StrCat(std::string(c10::getDtypeNames(dtype).first), "[", absl::StrJoin(sizes, ", "), "]");
}

bool ManagedStorage::can_adopt(const c10::StorageImpl& storage) {
  const c10::DataPtr& pointer = storage.data_ptr();
  return (typeid(storage) == typeid(c10::StorageImpl) || typeid(storage) == typeid(Tracked)) &&
         pointer.get_context() == pointer.get() &&
         pointer.get_deleter() == allocator_for(pointer.device()).raw_deleter();
}

ManagedStorage& ManagedStorage::adopt(DeviceArena& arena, Value* value, c10::StorageImpl& storage,
                                      const c10::TensorImpl* tensor) {
  if (idle().empty()) idle().push_back(new ManagedStorage);
  ManagedStorage& managed = *idle().back();
  idle().pop_back();
  managed.arena_ = &arena;
  managed.storage_ = &storage;
  managed.set_value(value);
  managed.is_blank = false;
  managed.loop_mark = {};
  managed.dtype_ = tensor != nullptr ? tensor->dtype().toScalarType() : c10::kByte;
  const auto bytes = static_cast<int64_t>(storage.nbytes());
  const c10::IntArrayRef sizes = tensor != nullptr ? tensor->sizes() : c10::IntArrayRef(bytes);
  managed.sizes_.assign(sizes.begin(), sizes.end());

  Tracked::convert(storage);
  storage._mutable_data_ptr_no_checks().release_context();
  storage.set_allocator(&managed);
  managed.set_trap(arena.address_of(*value));
  return managed;
}

std::byte* ManagedStorage::nowhere() { return std::bit_cast<std::byte*>(uintptr_t{1} << 60U); }

Value* ManagedStorage::set_value(Value* value) {
  if (value_ != nullptr) arena_->labels()[*value_].holder = nullptr;
  if (value != nullptr) arena_->labels()[*value].holder = this;
  is_in_parts_.store(value != nullptr && value->is_deferred && Term::of(*value) == nullptr, std::memory_order_relaxed);
  return std::exchange(value_, value);
}

void ManagedStorage::hold(Value* next) { arena_->fuser().release(set_value(next)); }

Value* ManagedStorage::computed_value(bool for_writing) {
  if (Value* const deferred = value_; is_in_parts()) arena_->splitter().compute({&deferred, 1});
  if (arena_->fuser().has_terms()) arena_->fuser().settle_one(*value_, for_writing);
  return value_;
}

Shadow* ManagedStorage::shadow() {
  if (shadow_ == nullptr) shadow_ = Shadow::take(*this);
  return shadow_;
}

void ManagedStorage::follow(std::byte* address) {
  if (!is_open() && (shadow_ == nullptr || !arena_->device().is_cpu())) set_trap(address);
}

void ManagedStorage::note_late_write() {
  if (shadow_ != nullptr) shadow_->drop_copy();
  follow(arena_->address_of(*value_));
}

void ManagedStorage::set_trap(std::byte* address) {
  if (arena_->engine().has_pending_write(*value_)) address = nullptr;  // the bytes there are out of date
  if (arena_->device().is_cpu() && shadow() != nullptr) address = shadow_->address();
  set_trap_in<c10::StorageImpl>(*storage_, address != nullptr ? address : nowhere());
}

void ManagedStorage::clear_trap() {
  storage_->_mutable_data_ptr_no_checks().release_context();
  storage_->set_data_ptr_noswap({open_at_, arena_->device()});
}

void ManagedStorage::open(std::byte* address) {
  if (opened_++ > 0) return;
  open_at_ = address;
  clear_trap();
  if (shadow_ != nullptr) shadow_->drop_copy();
}

bool ManagedStorage::was_replaced() const {
  const c10::DataPtr& pointer = storage_->_mutable_data_ptr_no_checks();
  return pointer.get() != open_at_ || pointer.get_context() != nullptr;
}

bool ManagedStorage::close() {
  if (was_replaced()) {
    DeviceArena& arena = *arena_;
    arena.release(detach(), false);
    return false;
  }
  if (--opened_ == 0) set_trap(arena_->address_of(*value_));
  return true;
}

void ManagedStorage::lend(bool for_writing) {
  ++loans_;
  ++arena_->loans;
  writing_loans_ += for_writing ? 1 : 0;
  is_blank = false;
  arena_->engine().anchor(value_);
  open(arena_->address_of(*value_));
}

void ManagedStorage::take_back(bool for_writing) {
  --loans_;
  --arena_->loans;
  writing_loans_ -= for_writing ? 1 : 0;
  arena_->engine().unanchor(value_);
  close();
}

void ManagedStorage::mark_escaped() {
  storage_->_mutable_data_ptr_no_checks().release_context();
  storage_->set_data_ptr_noswap(owning_pointer(arena_->address_of(*value_), arena_->device()));
  // A const pointer from before may still be in use.
  if (shadow_ != nullptr) shadow_->mirror(arena_->address_of(*value_));
  arena_->add_escaped(value_).shadow = std::exchange(shadow_, nullptr);
  detach();
  // Another thread may be on its way into this trap, so it is the last to be used again.
  idle().push_front(idle().back());
  idle().pop_back();
}

Value* ManagedStorage::detach() {
  for (; loans_ > 0; --loans_, --arena_->loans) arena_->engine().unanchor(value_);
  opened_ = writing_loans_ = 0;
  if (storage_->allocator() == this) storage_->set_allocator(&allocator_for(arena_->device()));
  if (shadow_ != nullptr) std::exchange(shadow_, nullptr)->give_back();
  loop_mark.note_replaced();
  idle().push_back(this);
  return set_value(nullptr);
}

c10::DataPtr ManagedStorage::allocate(size_t bytes) {
  c10::StorageImpl& storage = *storage_;
  if (is_open()) return allocator_for(storage.device()).allocate(bytes);
  const bool is_copy_on_write = !kHasMaterializer<c10::StorageImpl> && bytes == storage.nbytes();
  if (is_copy_on_write) shared_context()->increment_refcount();
  expose_to_unknown_code(&storage);
  if (!is_copy_on_write) return allocator_for(storage.device()).allocate(bytes);
  // PyTorch puts this in place of the storage's pointer, and drops that one without freeing it.
  return owning_pointer(storage.data_ptr().get(), storage.device());
}

}  // namespace remat::internal
