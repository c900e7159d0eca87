#include <remat/python/torch/storage/managed_storage.h>

#include <remat/python/torch/arena/device_arena.h>
#include <remat/python/torch/storage/exposure.h>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <c10/core/impl/COWDeleter.h>

#include <bit>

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

void expose_to_stranger(c10::StorageImpl* storage) { expose(*storage, Taker::kStranger, kBehindPointer); }

template <class Storage>
void set_trap(Storage& storage, std::byte* address) {
  if constexpr (kHasMaterializer<Storage>) {
    storage.set_data_ptr_noswap({address, storage.device()});
    storage.set_materializer(expose_to_stranger);
  } else {
    storage._mutable_data_ptr_no_checks().release_context();
    storage.set_data_ptr_noswap({address, shared_context(), c10::impl::cow::cow_deleter, storage.device()});
  }
}

}  // namespace

std::string shape_text(c10::ScalarType dtype, c10::IntArrayRef sizes) {
  return absl::StrCat(std::string(c10::getDtypeNames(dtype).first), "[", absl::StrJoin(sizes, ", "), "]");
}

ManagedStorage::ManagedStorage(DeviceArena& arena, Value* value, const c10::TensorImpl& tensor)
    : StorageImpl({}, tensor.unsafe_storage().sym_nbytes(), c10::DataPtr(nullptr, arena.device()), &trap_, true),
      arena_(arena),
      value_(value),
      dtype_(tensor.dtype().toScalarType()),
      sizes_(tensor.sizes()) {
  arena.labels()[*value].holder = this;
  follow(arena.address_of(*value));
}

std::byte* ManagedStorage::nowhere() { return std::bit_cast<std::byte*>(uintptr_t{1} << 60U); }

void ManagedStorage::hold(Value* next) {
  Value* const previous = std::exchange(value_, next);
  arena_.labels()[*next].holder = this;
  arena_.engine().release(previous);
}

void ManagedStorage::follow(std::byte* address) {
  if (!is_open_) set_trap<c10::StorageImpl>(*this, address != nullptr ? address : nowhere());
}

void ManagedStorage::point_to(c10::DataPtr pointer) {
  _mutable_data_ptr_no_checks().release_context();
  set_data_ptr_noswap(std::move(pointer));
  set_allocator(&allocator_for(device()));
}

void ManagedStorage::open(std::byte* address) {
  is_open_ = true;
  point_to({address, device()});
}

void ManagedStorage::close() {
  if (!std::exchange(is_open_, false)) return;
  if (was_replaced()) {
    arena_.labels()[*value_].holder = nullptr;
    return arena_.release(std::exchange(value_, nullptr));
  }
  set_allocator(&trap_);
  follow(arena_.address_of(*value_));
}

void ManagedStorage::let_loose() {
  point_to(owning_pointer(arena_.address_of(*std::exchange(value_, nullptr)), device()));
}

void ManagedStorage::release_resources() {
  if (value_ != nullptr) {
    arena_.release(std::exchange(value_, nullptr));
    _mutable_data_ptr_no_checks().release_context();
  }
  StorageImpl::release_resources();
}

c10::DataPtr ManagedStorage::Trap::allocate(size_t bytes) {
  const bool is_copy_on_write = !kHasMaterializer<c10::StorageImpl> && bytes == storage.nbytes();
  if (is_copy_on_write) shared_context()->increment_refcount();
  expose_to_stranger(&storage);
  if (!is_copy_on_write) return allocator_for(storage.device()).allocate(bytes);
  // PyTorch puts this in place of the storage's pointer, and drops that one without freeing it.
  return owning_pointer(storage.data_ptr().get(), storage.device());
}

}  // namespace remat::internal
