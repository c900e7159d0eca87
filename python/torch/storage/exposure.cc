#include <remat/python/torch/storage/exposure.h>

#include <remat/python/torch/arena/device_arena.h>
#include <remat/python/torch/arena/turn.h>
#include <remat/python/torch/storage/managed_storage.h>

namespace remat::internal {
namespace {

void let_loose(ManagedStorage& storage, const char* reason) {
  DeviceArena& arena = storage.arena();
  Value* const value = storage.value();
  arena.engine().make_writable({&value, 1});
  if (arena.engine().residency().uses_host()) arena.engine().locate_for_writing(value);
  arena.engine().residency().move_to_lasting(value);
  Label& label = arena.labels()[*value];
  if (label.kind >= MemoryKind::kActivations) label.name = reason;
  arena.make_loose(value).is_weights = label.kind == MemoryKind::kWeights;
  storage.let_loose();
}

}  // namespace

c10::StorageImpl* storage_near_arena(const c10::TensorImpl& tensor) {
  c10::StorageImpl* storage = tensor.unsafe_storage().unsafeGetStorageImpl();
  if (storage == nullptr || DeviceArena::find(storage->device()) == nullptr) return nullptr;
  return storage->sym_nbytes().maybe_as_int().value_or(0) > 0 && storage->_mutable_data_ptr_no_checks() ? storage
                                                                                                        : nullptr;
}

void expose(const c10::TensorImpl& tensor, Taker taker, const char* reason) {
  if (c10::StorageImpl* storage = storage_near_arena(tensor)) expose(*storage, taker, reason);
}

void expose(c10::StorageImpl& storage, Taker taker, const char* reason) {
  DeviceArena* arena = DeviceArena::find(storage.device());
  if (arena == nullptr || is_within_remat()) return;
  arena->with_turn([&] {
    if (ManagedStorage* managed = ManagedStorage::of(&storage)) {
      let_loose(*managed, reason);
    } else if (Value* value = arena->unmanaged_value(storage); value != nullptr && value->readers != nullptr) {
      arena->engine().make_writable({&value, 1});
    }
    const c10::Stream stream = arena->current_stream();
    arena->catch_up(stream);
    arena->note_stream(storage._mutable_data_ptr_no_checks().get(), stream);
    if (taker == Taker::kStranger) arena->finish_own_work();
  });
}

void mark_lasting(const c10::TensorImpl& tensor, MemoryKind kind, const char* name, ModuleId owner) {
  c10::StorageImpl* storage = storage_near_arena(tensor);
  if (storage == nullptr) return;
  DeviceArena& arena = *DeviceArena::find(storage->device());
  if (!arena.is_active()) return;
  const ManagedStorage* managed = ManagedStorage::of(storage);
  LooseBlock* loose = managed != nullptr ? nullptr : arena.find_loose(storage->_mutable_data_ptr_no_checks().get());
  if (kind == MemoryKind::kWeights && managed == nullptr) {
    loose != nullptr ? void(loose->is_weights = true) : arena.mark_as_weights(tensor.unsafe_storage());
  }
  Value* value = managed != nullptr ? managed->value() : nullptr;
  if (loose != nullptr) value = loose->value;
  if (value == nullptr) return;
  if (value->has_lineage) arena.engine().end_lineage(value);
  Label& label = arena.labels()[*value];
  if (label.name == name && (owner == kNoModule || label.origin.module != kNoModule)) return;
  label.name = name;
  label.kind = kind;
  if (owner != kNoModule) label.origin.module = owner;
  // Gradients come anew in each step, and a plan has a place for them.
  if (kind != MemoryKind::kGradients) arena.engine().residency().move_to_lasting(value);
}

}  // namespace remat::internal
